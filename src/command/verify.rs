use std::io::{Write, stdout};

use anyhow::{Result, bail, ensure};
use clap::Args;
use shardwright::testing::relative_error;
use shardwright::{Checkpoint, Denoiser, Device, Dtype, Engine, Options, Summary};
use shardwright_runtime::LayerOutput;

use super::load::{Load, is_dense, room_for};
use super::resolution::Resolution;

const TOKENS: usize = 19;
const PIXELS: usize = 96;

#[derive(Args)]
pub struct Verify {
    /// Where the single rank runs, if not on the mapping's device: cpu or cuda
    #[arg(long, value_name = "DEVICE")]
    against: Option<Device>,
    /// The relative L2 error that a layer may have [default: 1e-4 in f32, 1e-2 in f16, 8e-2 in bf16]
    #[arg(long, value_name = "ERROR", value_parser = tolerance)]
    tolerance: Option<f64>,
    #[command(flatten)]
    pub load: Load,
    #[command(flatten)]
    resolution: Resolution,
}

impl Verify {
    pub fn run(self) -> Result<()> {
        let checkpoint = self.load.checkpoint()?;
        // In a narrow type, rounding hides small mistakes.
        let mut options = room_for(1, TOKENS);
        options.dtype = Some(Dtype::F32);
        let (summary, [found, expected]) = match is_dense(&checkpoint)? {
            true => self.trace_sample(&checkpoint, options)?,
            false => self.trace_tokens(&checkpoint, options)?,
        };
        let tolerance = self.tolerance.unwrap_or(match summary.dtype {
            Dtype::F32 => 1e-4,
            Dtype::F16 => 1e-2,
            _ => 8e-2,
        });
        let (error, name) = worst(&found, &expected, tolerance)?;
        Ok(writeln!(
            stdout(),
            "same as one rank, {} {}: {} outputs, of which `{name}` differs most, by {error:.1e} (limit {tolerance:.0e})",
            summary.device,
            summary.dtype,
            found.len(),
        )?)
    }

    /// The traces of the mapping and of one rank.
    fn trace_tokens(
        &self,
        checkpoint: &Checkpoint,
        options: Options,
    ) -> Result<(Summary, [Vec<LayerOutput>; 2])> {
        self.resolution.refuse_for_language()?;
        let split = self.load.engine(checkpoint, options.clone())?;
        let summary = split.summary().clone();
        let tokens =
            (1..=TOKENS.min(summary.context)).map(|at| (at * 7919 % summary.vocabulary) as u32);
        let tokens = Vec::from_iter(tokens);
        let found = split.trace(&tokens)?;
        let alone = Engine::load(
            checkpoint,
            super::architectures(),
            &self.alone(&summary, options),
        )?;
        Ok((summary, [found, alone.trace(&tokens)?]))
    }

    fn trace_sample(
        &self,
        checkpoint: &Checkpoint,
        options: Options,
    ) -> Result<(Summary, [Vec<LayerOutput>; 2])> {
        let trace = |mut denoiser: Denoiser| {
            let trial = denoiser.trial(&self.resolution.denoising(PIXELS), 1, TOKENS)?;
            denoiser.trace_trial(trial)
        };
        let split = self.load.denoiser(checkpoint, options.clone())?;
        let summary = split.summary().clone();
        let found = trace(split)?;
        let alone = Denoiser::load(
            checkpoint,
            super::architectures(),
            &self.alone(&summary, options),
        )?;
        Ok((summary, [found, trace(alone)?]))
    }

    fn alone(&self, split: &Summary, options: Options) -> Options {
        let mut options = self.load.types.apply(options);
        (options.device, options.dtype) = (self.against.or(Some(split.device)), Some(split.dtype));
        (options.adapters, options.progress) = (self.load.lora.clone(), true);
        options
    }
}

/// The largest error and its layer, or the first layer that exceeds the tolerance.
fn worst<'a>(
    found: &'a [LayerOutput],
    expected: &[LayerOutput],
    tolerance: f64,
) -> Result<(f64, &'a str)> {
    let mut worst = (-1.0, "");
    for (found, expected) in found.iter().zip(expected) {
        let name = found.name.as_str();
        ensure!(
            name == expected.name && found.values.len() == expected.values.len(),
            "the mapping runs `{name}` where one rank runs `{}`, or gives it another size",
            expected.name
        );
        ensure!(
            expected.values.iter().all(|value| value.is_finite()),
            "`{name}` is not finite even on one rank"
        );
        let error = relative_error(&found.values, &expected.values);
        if error.is_nan() || error > tolerance {
            bail!(
                "`{name}` is the first to differ from one rank: its error is {error:.1e} (limit {tolerance:.0e})"
            );
        }
        if error > worst.0 {
            worst = (error, name);
        }
    }
    Ok(worst)
}

fn tolerance(text: &str) -> Result<f64, &'static str> {
    let number = text
        .parse()
        .ok()
        .filter(|number| (0.0..1.0).contains(number));
    number.ok_or("expected a number from 0 up to 1")
}

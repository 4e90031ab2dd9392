use std::io::{Write, stdout};
use std::num::NonZero;
use std::time::Instant;

use anyhow::{Result, ensure};
use clap::Args;
use comfy_table::{CellAlignment, Table, presets};
use itertools::Itertools;
use shardwright::{Device, Options, Strategy, Tuned, Tuning};

use super::load::{Load, is_dense};
use super::resolution::{Resolution, prompt_tokens};

#[derive(Args)]
pub struct Tune {
    /// How ranks divide the work: independent, broadcast, merge or parallel
    #[arg(long, value_name = "NAME", default_value = "independent")]
    strategy: Strategy,
    /// Measure even what the cache has
    #[arg(long)]
    again: bool,
    /// The largest batch to tune decoding for [default: 64]
    #[arg(long, value_name = "N")]
    max_batch: Option<NonZero<u16>>,
    /// Tokens in a diffusion model's prompt [default: 512]
    #[arg(long, value_name = "N")]
    context: Option<NonZero<u32>>,
    #[command(flatten)]
    pub load: Load,
    #[command(flatten)]
    resolution: Resolution,
}

impl Tune {
    pub fn run(self) -> Result<()> {
        ensure!(
            !self.load.no_tuning,
            "`tune` takes no --no-tuning; did you mean --again?"
        );
        let checkpoint = self.load.checkpoint()?;
        let (mut options, mut tuning) = (Options::default(), Tuning::default());
        (tuning.strategy, tuning.again) = (self.strategy, self.again);
        let (device, started, tuned) = if is_dense(&checkpoint)? {
            ensure!(
                self.max_batch.is_none(),
                "--max-batch is for language models"
            );
            let denoising = self.resolution.denoising(Resolution::USUAL_SIDE);
            let mut denoiser = self.load.denoiser(&checkpoint, options)?;
            let context = prompt_tokens(self.context, denoiser.summary());
            let (device, started) = (denoiser.summary().device, Instant::now());
            (device, started, denoiser.tune(&denoising, context, tuning)?)
        } else {
            self.resolution.refuse_for_language()?;
            ensure!(
                self.context.is_none(),
                "--context is for diffusion models and encoders"
            );
            options.max_batch = self
                .max_batch
                .map_or(options.max_batch, |it| it.get().into());
            options.warm_up = false;
            options.max_length = Some(Tuning::length_for(options.max_batch));
            let mut engine = self.load.engine(&checkpoint, options)?;
            (
                engine.summary().device,
                Instant::now(),
                engine.tune(tuning)?,
            )
        };
        if device == Device::Cpu {
            note!("nothing to tune: only a GPU has tactics");
            return Ok(());
        }

        for it in &tuned {
            for warning in &it.warnings {
                note!("warning: {} of {}: {warning}", it.operation, it.shape);
            }
        }
        let cached = tuned.iter().filter(|it| it.was_cached).count();
        let (measured, time) = (tuned.len() - cached, started.elapsed().as_secs_f64());
        writeln!(stdout(), "{}", table(&tuned).trim_fmt())?;
        note!("measured {measured} operations in {time:.1} s; the cache had {cached} more");
        Ok(())
    }
}

fn table(tuned: &[Tuned]) -> Table {
    let mut table = Table::new();
    table.load_style(presets::NOTHING);
    table.set_header([
        "Operation",
        "Shape",
        "Ranks",
        "Tactic",
        "Default, us",
        "us",
        "Gain",
    ]);
    for it in tuned {
        table.add_row([
            it.operation.clone(),
            it.shape.clone(),
            it.ranks.iter().join(","),
            it.tactic.clone(),
            format!("{:.1}", it.default_microseconds),
            format!("{:.1}", it.microseconds),
            format!("{:.2}x", it.default_microseconds / it.microseconds),
        ]);
    }
    for column in table.column_iter_mut().skip(4) {
        column.set_cell_alignment(CellAlignment::Right);
    }
    table
}

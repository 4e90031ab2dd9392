//! A step on made-up inputs, for tuning, `bench`, `verify` and `plan`.

use itertools::Itertools;

use super::denoise::{Denoising, noise};
use super::{DECODE, Denoiser, VELOCITY};
use crate::core::{Device, Error, Result, Tuned, Tuning};
use crate::exec::tune::TuningRun;
use crate::exec::{Step, Timing};
use crate::front::dense::{Array, Inputs, Signature, joined, named};
use crate::front::layer_outputs::LayerOutput;
use crate::graph::Program;
use crate::graph::model::Tokens;
use crate::graph::ops::Port;

/// What one step of the sampling loop runs, without classifier-free guidance.
pub struct Trial {
    steps: Vec<Step>,
    result: Port,
    tokens: Tokens,
    /// Of matmuls and attention, over all samples.
    pub flops: f64,
}

impl Trial {
    /// Whether it is an encoder's, and so has no resolution.
    pub fn is_of_text(&self) -> bool {
        self.tokens.ragged().is_some()
    }
}

/// The entry that a pipeline would run, or else `forward`. Any token axis that `denoising` does not size
/// gets the length `context`.
pub(crate) fn sample_like(
    whole: &Program,
    mut tokens: Tokens,
    denoising: &Denoising,
    context: usize,
) -> Result<(Signature, Tokens)> {
    let decodes = whole.entries.contains(&DECODE);
    let signature = match Signature::of(whole, if decodes { DECODE } else { VELOCITY }, None) {
        Err(Error::Model(_)) => Signature::of(whole, "forward", None),
        outcome => outcome,
    }?;
    denoising.schedule(whole, &mut tokens)?;
    if decodes {
        // The picture that one token gives tells how many there must be.
        let (sides, mut least) = (
            signature.inputs.iter().take(1).flat_map(Port::token_axes),
            tokens,
        );
        sides.clone().try_for_each(|side| least.set(side, 1))?;
        let pixels = signature
            .result()
            .token_axes()
            .zip([denoising.height, denoising.width]);
        for (side, (axis, length)) in sides.zip(pixels) {
            tokens.set(side, length / least.length(axis).max(1))?;
        }
    }
    for axis in signature.inputs.iter().flat_map(Port::token_axes) {
        if tokens.length(axis) == 0 {
            tokens.set(axis, context)?;
        }
    }
    Ok((signature, tokens))
}

impl Denoiser {
    /// As [`crate::Engine::tune`], for samples of this size and prompts of `context` tokens.
    pub fn tune(
        &mut self,
        denoising: &Denoising,
        context: usize,
        tuning: Tuning,
    ) -> Result<Vec<Tuned>> {
        let steps = self.trial(denoising, 1, context)?.steps;
        if self.summary().device == Device::Cpu {
            return Ok(Vec::new());
        }
        let mut run = TuningRun::new(
            &mut *self.runner.executor,
            tuning,
            steps.len(),
            self.shows_progress,
        );
        for step in steps {
            run.visit("a step".into(), step)?;
        }
        Ok(run.finish())
    }

    #[doc(hidden)]
    pub fn trial(&self, denoising: &Denoising, batch: usize, context: usize) -> Result<Trial> {
        let (signature, tokens) =
            sample_like(&self.runner.whole, self.runner.tokens, denoising, context)?;
        let mut inputs = Inputs::new();
        for (seed, port) in (0..).zip(&signature.inputs) {
            let shape = port.shape(batch, &tokens)?;
            let mut values = noise(&shape, seed)?;
            if let Some(count) = port.ids_below {
                values
                    .iter_mut()
                    .for_each(|it| *it = (it.to_bits() as usize % count) as f32);
            }
            inputs.insert(port.name.to_owned(), Array { shape, values });
        }
        let inputs = named(&inputs);
        let steps = self
            .runner
            .steps_of(&signature, &inputs, (batch, None), &tokens, false)?;
        let flops = steps
            .iter()
            .dedup_by_with_count(|a, b| a.bucket() == b.bucket())
            .map(|(count, step)| {
                let record = self.runner.whole.record(step.bucket())?;
                Ok(count as f64
                    * record
                        .ops
                        .iter()
                        .map(|op| op.fixed_cost(&record).flops)
                        .sum::<f64>())
            });
        Ok(Trial {
            flops: flops.sum::<Result<_>>()?,
            steps,
            result: signature.result().clone(),
            tokens,
        })
    }

    #[doc(hidden)]
    pub fn run_trial(&mut self, trial: &Trial) -> Result<Vec<f32>> {
        self.runner
            .run_steps(&trial.steps, &trial.result, &trial.tokens)
            .map(joined)
    }

    /// The time of each launch, for every sample.
    #[doc(hidden)]
    pub fn profile_trial(&mut self, trial: &mut Trial) -> Result<Vec<Timing>> {
        let mut timings = Vec::new();
        for step in &mut trial.steps {
            step.profiled = true;
            self.runner.executor.start(step)?;
            timings.extend(
                self.runner
                    .executor
                    .finish(step)?
                    .into_iter()
                    .flat_map(|it| it.timings),
            );
        }
        Ok(timings)
    }

    /// Each layer's output for the first sample, and then the result of a step that is not traced.
    #[doc(hidden)]
    pub fn trace_trial(&mut self, mut trial: Trial) -> Result<Vec<LayerOutput>> {
        let values = self.run_trial(&trial)?;
        let mut outputs = self
            .runner
            .trace(trial.steps.swap_remove(0), &trial.tokens)?;
        outputs.push(LayerOutput {
            name: trial.result.name.into(),
            width: values.len(),
            values,
        });
        Ok(outputs)
    }
}

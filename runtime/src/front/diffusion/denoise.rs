//! The sampling loop: from noise to latents, by the model's `entry velocity`.

use std::f32::consts::TAU;

use rayon::prelude::*;

use super::scheduler::Scheduler;
use super::{Denoiser, VELOCITY};
use crate::core::{Error, Result, uniform};
use crate::exec::{Floats, Step};
use crate::front::dense::{Array, Inputs, Named, Signature, joined, one_sample, reorder};
use crate::graph::model::Tokens;
use crate::graph::{Arguments, Program, Schedule};

const MAX_STEPS: usize = 10_000;
pub(super) const LATENTS: &str = "latents";
const TIMESTEP: &str = "timestep";
pub(super) const GUIDANCE: &str = "guidance";
pub(super) const NEGATIVE: &str = "negative_";

/// What to sample, in the terms of diffusers' pipelines.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Denoising {
    pub steps: usize,
    /// In pixels. The model rounds them down to whole patches.
    pub height: usize,
    pub width: usize,
    /// Of the video.
    pub frames: usize,
    /// An input of a model that takes `guidance`. For any other, the scale of classifier-free guidance.
    pub guidance: f32,
    /// The scale of classifier-free guidance for a model that takes `guidance`.
    pub true_cfg: Option<f32>,
    /// Of the noise, where no `latents` are given.
    pub seed: u64,
}

impl Denoising {
    /// One image, without guidance.
    pub fn new(steps: usize, height: usize, width: usize) -> Self {
        Self {
            steps,
            height,
            width,
            frames: 1,
            guidance: 1.0,
            true_cfg: None,
            seed: 0,
        }
    }

    /// What the model makes of these sizes. The lengths go into `tokens`.
    pub(crate) fn schedule(&self, whole: &Program, tokens: &mut Tokens) -> Result<Schedule> {
        let Self {
            steps,
            height,
            width,
            frames,
            ..
        } = *self;
        let [steps, height, width, frames] =
            [steps, height, width, frames].map(|count| count.try_into().unwrap_or(i64::MAX));
        if !(1..=MAX_STEPS).contains(&self.steps) || [height, width, frames].contains(&0) {
            return Err(Error::Request(format!(
                "there are 1 to {MAX_STEPS} steps, and the height, width and frames are at least 1"
            )));
        }
        let for_frames = |frames| {
            whole.model.schedule(Arguments {
                steps,
                height,
                width,
                frames,
            })
        };
        let schedule = for_frames(frames)?;
        if frames > 1 && schedule == for_frames(1)? && schedule == for_frames(1 << 16)? {
            return Err(Error::Request(format!(
                "the model makes images, so it cannot make {frames} frames"
            )));
        }
        for &(axis, length) in &schedule.lengths {
            tokens.set(axis, length.max(0) as usize).map_err(|cause| {
                Error::Request(format!("at height {height} and width {width}, {cause}"))
            })?;
        }
        Ok(schedule)
    }

    /// The scale of classifier-free guidance, if there is to be any.
    pub(super) fn classifier_free(&self, signature: &Signature) -> Result<Option<f32>> {
        let scale = match self.true_cfg {
            _ if !(self.guidance + self.true_cfg.unwrap_or(0.0)).is_finite() => {
                return Err(Error::Request("the guidance must be finite".into()));
            }
            scale if takes_guidance(signature) => scale,
            None => Some(self.guidance),
            Some(_) => {
                return Err(Error::Request(
                    "this model's guidance is classifier-free already, so it takes no true-cfg"
                        .into(),
                ));
            }
        };
        Ok(scale.filter(|&scale| scale > 1.0))
    }
}

impl Denoiser {
    /// Runs the pipeline's scheduler from `latents`, or from noise if there are none.
    ///
    /// Classifier-free guidance runs the model a second time, with each input `negative_x` in place of `x`.
    pub fn denoise(&mut self, inputs: &Inputs, denoising: &Denoising) -> Result<Array> {
        self.denoise_while(inputs, denoising, &|| true)
    }

    pub(super) fn denoise_while(
        &mut self,
        inputs: &Inputs,
        denoising: &Denoising,
        is_wanted: &dyn Fn() -> bool,
    ) -> Result<Array> {
        let (signature, mut tokens) = (self.runner.signature(VELOCITY, None)?, self.runner.tokens);
        let schedule = denoising.schedule(&self.runner.whole, &mut tokens)?;
        let scale = denoising.classifier_free(&signature)?;
        let passes = passes(inputs, scale)?;
        let (mut batch, mut lengths) = (1, Vec::new());
        for pass in &passes {
            let mut own = tokens;
            let samples = signature.measure(pass, &[LATENTS, TIMESTEP, GUIDANCE], &mut own)?;
            if samples != batch && samples.min(batch) > 1 {
                return Err(Error::Request(format!(
                    "the negative inputs have {samples} samples, but the others have {batch}"
                )));
            }
            batch = batch.max(samples);
            lengths.push(own);
        }
        let (tokens, result) = (lengths[0], signature.result());
        let shape = result.shape(batch, &tokens)?;
        let count = result
            .token_axes()
            .map(|axis| tokens.length(axis))
            .product();
        let mut scheduler =
            Scheduler::open(&self.runner.checkpoint, denoising.steps, &schedule, count)?;

        let mut latents = start(
            &signature,
            inputs.get(LATENTS),
            &shape,
            &tokens,
            denoising.seed,
        )?;
        let mut steps = Vec::new();
        for sample in 0..batch {
            for (pass, own) in passes.iter().zip(&lengths) {
                steps.push(signature.step(pass, sample, own)?);
            }
        }
        let progress = crate::core::progress::bar(
            "denoising {wide_bar} {pos}/{len}, {eta} left",
            denoising.steps,
            self.shows_progress,
        );
        for index in 0..denoising.steps {
            if !is_wanted() {
                return Err(Error::Request("the picture is no longer wanted".into()));
            }
            let samples = latents.chunks(latents.len() / batch);
            for (steps, latents) in steps.chunks_mut(passes.len()).zip(samples) {
                let port = signature.input(LATENTS);
                let latents = port.map_or(Vec::new(), |port| {
                    reorder(latents.into(), &result.stored.concat(), &port.axes, &tokens)
                });
                for step in steps {
                    give(step, LATENTS, latents.clone());
                    give(step, TIMESTEP, vec![scheduler.timestep(index)]);
                    give(step, GUIDANCE, vec![denoising.guidance]);
                }
            }
            let velocities = self.runner.run_steps(&steps, result, &tokens)?;
            scheduler.step(index, &mut latents, &guided(velocities, scale));
            progress.inc(1);
        }
        Ok(Array {
            shape,
            values: latents,
        })
    }
}

/// Whether the model has such an input, under any config.
pub(super) fn takes_guidance(signature: &Signature) -> bool {
    signature.input(GUIDANCE).is_some() || signature.unused.contains(&GUIDANCE)
}

/// The inputs of each run of the model in a step.
fn passes(inputs: &Inputs, scale: Option<f32>) -> Result<Vec<Named<'_>>> {
    let (mut positive, mut negative) = (Named::new(), Named::new());
    for (name, input) in inputs {
        match name
            .strip_prefix(NEGATIVE)
            .filter(|name| inputs.contains_key(*name))
        {
            _ if [TIMESTEP, GUIDANCE].contains(&name.as_str()) => {
                return Err(Error::Request(format!(
                    "the sampling loop gives `{name}`, so it cannot be an input"
                )));
            }
            Some(name) if name != LATENTS => negative.insert(name, input),
            _ => positive.insert(name, input),
        };
    }
    match scale {
        None => Ok(vec![positive]),
        Some(scale) if negative.is_empty() => Err(Error::Request(format!(
            "classifier-free guidance of {scale} needs an input such as `{NEGATIVE}prompt_embeds`; at 1 it is off"
        ))),
        Some(_) => {
            let second = positive.clone().into_iter().chain(negative).collect();
            Ok(vec![positive, second])
        }
    }
}

/// The first latents, laid out as the result is.
fn start(
    signature: &Signature,
    given: Option<&Array>,
    shape: &[usize],
    tokens: &Tokens,
    seed: u64,
) -> Result<Vec<f32>> {
    let Some((given, port)) = given.zip(signature.input(LATENTS)) else {
        return noise(shape, seed);
    };
    let [from, to] = [port, signature.result()].map(|port| port.stored.concat());
    Ok((0..shape[0])
        .flat_map(|sample| reorder(one_sample(port, given, sample).into(), &from, &to, tokens))
        .collect())
}

/// Normally distributed, by the Box-Muller transform.
pub(super) fn noise(shape: &[usize], seed: u64) -> Result<Vec<f32>> {
    let len = shape.iter().copied().fold(1, usize::saturating_mul);
    let refuse = |()| {
        Error::Device(format!(
            "a tensor of shape {shape:?} does not fit in memory"
        ))
    };
    let mut values = bytemuck::allocation::try_zeroed_vec::<f32>(len).map_err(refuse)?;
    values
        .par_iter_mut()
        .enumerate()
        .for_each(|(index, value)| {
            let [radius, angle] = [0, 1].map(|half| uniform(seed, (2 * index + half) as _));
            *value = (-2.0 * radius.ln()).sqrt() * (TAU * angle).cos();
        });
    Ok(values)
}

fn give(step: &mut Step, name: &str, values: Vec<f32>) {
    if let Some(sample) = &mut step.sample {
        sample.inputs.insert(name.to_owned(), Floats(values).into());
    }
}

/// With a `scale`, each sample has a positive and then a negative velocity.
fn guided(velocities: Vec<Vec<f32>>, scale: Option<f32>) -> Vec<f32> {
    let Some(scale) = scale else {
        return joined(velocities);
    };
    let pairs = velocities
        .as_chunks()
        .0
        .iter()
        .flat_map(|[positive, negative]| positive.iter().zip(negative));
    pairs
        .map(|(positive, negative)| negative + scale * (positive - negative))
        .collect()
}

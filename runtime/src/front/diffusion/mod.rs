//! Diffusion on top of the runner for dense batches: the sampling loop, its schedulers, and whole pipelines.

mod denoise;
mod parts;
mod picture;
mod pipeline;
mod pipeline_config;
mod scheduler;
mod trial;
mod unipc;

use crate::checkpoint::Checkpoint;
use crate::core::{Options, Result};
use crate::front::dense::{Array, Inputs, Runner};
use crate::front::layer_outputs::LayerOutput;
use crate::front::summary::Summary;
use crate::graph::Architecture;

pub use self::denoise::Denoising;
pub use self::picture::Picture;
pub use self::pipeline::Pipeline;
pub use self::pipeline_config::PipelineConfig;
pub use self::trial::Trial;
pub(crate) use self::trial::sample_like;

/// The entry that the sampling loop calls.
const VELOCITY: &str = "velocity";
/// The VAE's entry that turns its result into a picture.
const DECODE: &str = "decode";

/// A loaded diffusion model.
pub struct Denoiser {
    runner: Runner,
    shows_progress: bool,
}

impl Denoiser {
    /// Loads a checkpoint with whichever of `architectures` serves it, as [`crate::Engine::load`] does.
    pub fn load(
        checkpoint: &Checkpoint,
        architectures: &[&Architecture],
        options: &Options,
    ) -> Result<Self> {
        Ok(Self {
            runner: Runner::load(checkpoint, architectures, options)?,
            shows_progress: options.progress,
        })
    }

    /// What was loaded.
    pub fn summary(&self) -> &Summary {
        self.runner.summary()
    }

    /// Runs the model's `entry forward` once for each sample of the batch.
    pub fn forward(&mut self, inputs: &Inputs) -> Result<Array> {
        let name = self.runner.signature("forward", None)?.result().name;
        let result = self.runner.run("forward", inputs)?.remove(name);
        Ok(result.expect("the signature lists it"))
    }

    /// For each sample of [`Self::forward`], the output of every layer.
    #[doc(hidden)]
    pub fn trace_layers(&mut self, inputs: &Inputs) -> Result<Vec<Vec<LayerOutput>>> {
        self.runner.trace_layers("forward", inputs)
    }
}

use std::num::NonZero;
use std::path::PathBuf;

use anyhow::Result;
use clap::Args;
use shardwright::{Denoising, Options};

use super::arrays;
use super::load::Load;

#[derive(Args)]
pub struct Denoise {
    /// A safetensors file with the prompt's embeddings, and `latents` if they are not to be drawn
    #[arg(long, value_name = "FILE")]
    inputs: PathBuf,
    /// Where to write `latents`, in F32
    #[arg(long, value_name = "FILE")]
    output: PathBuf,
    /// Steps of the pipeline's scheduler
    #[arg(long, value_name = "N")]
    steps: NonZero<usize>,
    /// The pipeline's guidance_scale: an input of Flux, and classifier-free for Wan
    #[arg(long, value_name = "G")]
    guidance: f32,
    /// Also guide a model such as Flux away from the negative_ inputs, by this scale
    #[arg(long, value_name = "SCALE")]
    true_cfg: Option<f32>,
    /// In pixels
    #[arg(long, value_name = "H")]
    height: NonZero<usize>,
    /// In pixels
    #[arg(long, value_name = "W")]
    width: NonZero<usize>,
    /// Of a video
    #[arg(long, value_name = "F", default_value = "1")]
    frames: NonZero<usize>,
    /// Of the noise, where the inputs have no `latents`
    #[arg(long, value_name = "N", default_value_t = 0)]
    seed: u64,
    #[command(flatten)]
    pub load: Load,
}

impl Denoise {
    pub fn run(self) -> Result<()> {
        let inputs = arrays::read(&self.inputs)?;
        let mut denoising = Denoising::new(self.steps.get(), self.height.get(), self.width.get());
        (denoising.frames, denoising.seed) = (self.frames.get(), self.seed);
        (denoising.guidance, denoising.true_cfg) = (self.guidance, self.true_cfg);
        let checkpoint = self.load.trained_checkpoint(|_| Ok(()))?;
        self.load
            .check_outputs(&[&self.output], &checkpoint, [self.inputs.clone()])?;
        let mut denoiser = self.load.denoiser(&checkpoint, Options::default())?;
        let latents = arrays::blame(&self.inputs, denoiser.denoise(&inputs, &denoising))?;
        arrays::write(&self.output, &[("latents".into(), latents)].into())
    }
}

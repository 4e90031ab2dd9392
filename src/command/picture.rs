//! `generate`, for a diffusion pipeline.

use std::num::NonZero;
use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use clap::Args;
use shardwright::{Checkpoint, Denoising, Error, Pipeline, PipelineConfig};

use super::load::{Load, room_for};
use super::{arrays, output};

#[derive(Args, Default, PartialEq)]
#[command(next_help_heading = "Pictures")]
pub struct PictureFlags {
    /// Where a pipeline's picture goes, as a PNG
    #[arg(long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// Steps of the scheduler [default: the pipeline's]
    #[arg(long, value_name = "N")]
    steps: Option<NonZero<usize>>,
    /// The pipeline's guidance_scale [default: the pipeline's]
    #[arg(long, value_name = "G")]
    guidance: Option<f32>,
    /// In pixels [default: the pipeline's]
    #[arg(long, value_name = "H")]
    height: Option<NonZero<usize>>,
    /// In pixels [default: the pipeline's]
    #[arg(long, value_name = "W")]
    width: Option<NonZero<usize>>,
    /// A safetensors file with `latents`, to start from in place of noise
    #[arg(long, value_name = "FILE")]
    inputs: Option<PathBuf>,
}

impl PictureFlags {
    /// Refuses what it can without a weight.
    pub fn check(
        &self,
        checkpoint: &Checkpoint,
        prompt: &str,
    ) -> shardwright::Result<(PipelineConfig, &Path, Denoising)> {
        let config = PipelineConfig::open(checkpoint, &super::with_built_in())?;
        let is_other_format = |path: &&Path| {
            path.extension()
                .is_some_and(|it| !it.eq_ignore_ascii_case("png"))
        };
        let Some(path) = self.output.as_deref().filter(|path| !is_other_format(path)) else {
            return Err(Error::Request(
                "a pipeline makes a picture, so it needs --output FILE.png".into(),
            ));
        };
        let (mut denoising, or) = (config.defaults(), |given: Option<NonZero<usize>>, usual| {
            given.map_or(usual, NonZero::get)
        });
        (denoising.steps, denoising.guidance) = (
            or(self.steps, denoising.steps),
            self.guidance.unwrap_or(denoising.guidance),
        );
        (denoising.height, denoising.width) = (
            or(self.height, denoising.height),
            or(self.width, denoising.width),
        );
        config.check(prompt, &denoising)?;
        Ok((config, path, denoising))
    }

    /// `prompt_file` is where the prompt has come from.
    pub fn run(
        &self,
        load: &Load,
        checkpoint: &Checkpoint,
        (prompt, prompt_file): (&str, Option<&Path>),
        seed: u64,
    ) -> Result<()> {
        let started = Instant::now();
        let (config, path, mut denoising) = self.check(checkpoint, prompt)?;
        denoising.seed = seed;
        let read = |file: &Path| {
            let mut inputs = arrays::read(file)?;
            let latents = inputs.remove("latents").filter(|_| inputs.is_empty());
            latents.with_context(|| format!("{}: expected one tensor, `latents`", file.display()))
        };
        let latents = self.inputs.as_deref().map(read).transpose()?;
        let options = load.options(room_for(1, usize::MAX))?;
        let mut pipeline =
            Pipeline::with_config(config, checkpoint, &super::with_built_in(), &options)?;
        let inputs = pipeline
            .files()
            .into_iter()
            .chain(self.inputs.clone())
            .chain(prompt_file.map(Path::to_owned));
        load.check_outputs(&[path], checkpoint, inputs)?;
        let picture = pipeline.generate(prompt, &denoising, latents.as_ref())?;
        output::write(path, picture.to_png()?)?;
        note!(
            "{} x {} pixels in {} steps from seed {seed}, in {:.2?}",
            picture.width,
            picture.height,
            denoising.steps,
            started.elapsed()
        );
        Ok(())
    }

    pub fn refuse_for_language(&self) -> Result<()> {
        ensure!(
            *self == Self::default(),
            "--output, --steps, --guidance, --height, --width and --inputs are for diffusion pipelines"
        );
        Ok(())
    }
}

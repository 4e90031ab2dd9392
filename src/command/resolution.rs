//! The size of the sample that `bench`, `plan` and `verify` give a diffusion model.

use std::num::NonZero;

use anyhow::{Result, ensure};
use clap::Args;
use shardwright::{Denoising, Summary};
use shardwright_runtime::plan::USUAL_PROMPT_TOKENS;

/// The tokens of a dense model's text.
pub fn prompt_tokens(given: Option<NonZero<u32>>, summary: &Summary) -> usize {
    given.map_or(USUAL_PROMPT_TOKENS.min(summary.context), |it| {
        it.get() as usize
    })
}

#[derive(Args, Default, PartialEq)]
#[command(next_help_heading = "Diffusion")]
pub struct Resolution {
    /// In pixels [default: 1024, or 96 for verify]
    #[arg(long, value_name = "H")]
    height: Option<NonZero<usize>>,
    /// In pixels [default: as the height]
    #[arg(long, value_name = "W")]
    width: Option<NonZero<usize>>,
    /// Of a video [default: 1]
    #[arg(long, value_name = "F")]
    frames: Option<NonZero<usize>>,
}

impl Resolution {
    pub const USUAL_SIDE: usize = 1024;

    pub fn denoising(&self, usual_side: usize) -> Denoising {
        let height = self.height.map_or(usual_side, NonZero::get);
        let mut denoising = Denoising::new(1, height, self.width.map_or(height, NonZero::get));
        denoising.frames = self.frames.map_or(1, NonZero::get);
        denoising
    }

    pub fn refuse_for_language(&self) -> Result<()> {
        ensure!(
            *self == Self::default(),
            "--height, --width and --frames are for diffusion models"
        );
        Ok(())
    }
}

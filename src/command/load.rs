//! The flags of every command that loads a model.

use std::num::NonZero;

use clap::Args;
use shardwright::{Checkpoint, Device, Dtype, Engine, Options, Result};

#[derive(Args)]
#[command(next_help_heading = "Model")]
pub struct Load {
    /// A checkpoint folder or a Hugging Face id
    #[arg(value_name = "CKPT", help_heading = None)]
    checkpoint: String,
    /// cpu or cuda [default: cuda when there is a GPU]
    #[arg(long)]
    device: Option<Device>,
    /// f32, bf16 or f16 [default: the checkpoint's]
    #[arg(long)]
    dtype: Option<Dtype>,
    /// Ranks that share each layer
    #[arg(long, value_name = "N", default_value = "1")]
    tp: NonZero<usize>,
    /// Pipeline stages
    #[arg(long, value_name = "N", default_value = "1")]
    pp: NonZero<usize>,
}

impl Load {
    pub fn checkpoint(&self) -> Result<Checkpoint> {
        Checkpoint::open(&self.checkpoint)
    }

    /// The checkpoint, for commands whose results would mean nothing on random weights.
    pub fn trained_checkpoint(&self) -> anyhow::Result<Checkpoint> {
        let checkpoint = self.checkpoint()?;
        anyhow::ensure!(
            !checkpoint.is_bare_config(),
            "{}: a config has no weights; give the folder that holds them",
            self.checkpoint
        );
        Ok(checkpoint)
    }

    pub fn engine(&self, checkpoint: &Checkpoint, mut options: Options) -> Result<Engine> {
        (options.device, options.dtype) = (self.device, self.dtype);
        (options.mapping.tp, options.mapping.pp) = (self.tp.get(), self.pp.get());
        options.progress = true;
        Engine::load(checkpoint, shardwright::models::ALL, &options)
    }
}

/// Options with room for just this many sequences of this length.
pub fn room_for(sequences: usize, length: usize) -> Options {
    let mut options = Options::default();
    (options.max_batch, options.max_length) = (sequences, Some(length));
    options
}

//! The flags of every command that loads a model.

use clap::Args;
use shardwright::{Checkpoint, Device, Dtype, Engine, Options, Result};

use super::mapping::MappingFlags;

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
    #[command(flatten)]
    mapping: MappingFlags,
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
        options.mapping = self.mapping.0.clone();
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

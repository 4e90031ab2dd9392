//! The flags of every command that loads a model.

use std::fmt::Display;

use clap::Args;
use shardwright::{AllReduce, Checkpoint, Device, Dtype, Engine, Mapping, Options, Result};

use super::build::ModelFlag;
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
    /// Draft N tokens with the model's prediction module, and verify them in the next step
    #[arg(long, value_name = "N", default_value_t = 0)]
    pub draft: usize,
    /// Keep independent branches on one GPU stream
    #[arg(long)]
    no_overlap: bool,
    #[command(flatten)]
    pub model: ModelFlag,
    #[command(flatten)]
    mapping: MappingFlags,
    /// The GPU of each rank, as in 0,1,2. Repeat one to put several ranks on it, for testing
    #[arg(long, value_name = "N,..", value_delimiter = ',', action = clap::ArgAction::Set, help_heading = "Mapping")]
    devices: Vec<usize>,
    /// What carries collectives between GPUs: auto, nccl, peer, or streams for testing
    #[arg(
        long,
        value_name = "KIND",
        default_value = "auto",
        help_heading = "Mapping"
    )]
    all_reduce: AllReduce,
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

    pub fn mapping(&self) -> &Mapping {
        &self.mapping.0
    }

    pub fn engine(&self, checkpoint: &Checkpoint, mut options: Options) -> Result<Engine> {
        (options.device, options.dtype) = (self.device, self.dtype.or(options.dtype));
        options.mapping = self.mapping.0.clone();
        (options.devices, options.all_reduce) = (self.devices.clone(), self.all_reduce);
        (options.drafts, options.overlap) = (self.draft, !self.no_overlap);
        options.progress = true;
        // Otherwise each of a launcher's processes would do the whole job by itself.
        shardwright_runtime::check_launcher(&options.mapping)?;
        let engine = Engine::load(checkpoint, super::architectures(), &options)?;
        note_quantization(checkpoint, engine.summary().dtype);
        // Published checkpoints have harmless extras, but for a new model one may be a forgotten bias.
        if self.model.file.is_some() && options.only_rank.is_none() {
            for tensor in &engine.summary().unread_tensors {
                eprintln!("warning: the model does not read {tensor}");
            }
        }
        Ok(engine)
    }
}

/// Options with room for just this many sequences of this length.
pub fn room_for(sequences: usize, length: usize) -> Options {
    let mut options = Options::default();
    (options.max_batch, options.max_length) = (sequences, Some(length));
    options
}

/// A config stands for its sizes alone, so figures that come from one are not those of its weights.
pub fn note_quantization(checkpoint: &Checkpoint, dtype: impl Display) {
    if checkpoint.is_quantized() {
        eprintln!("note: the config is of quantised weights, but these figures are for {dtype}");
    }
}

//! The flags of every command that loads a model.

use std::convert::Infallible;
use std::path::{Path, PathBuf};

use clap::Args;
use shardwright::{
    AllReduce, Architecture, Checkpoint, Denoiser, Device, Embedder, Engine, Mapping, Options,
    Result, Runner, Summary,
};
use shardwright_runtime::{check_launcher, launched_rank};

use super::build::ModelFlag;
use super::mapping::MappingFlags;
use super::output;
use super::types::TypeFlags;

#[derive(Args)]
#[command(next_help_heading = "Model")]
pub struct Load {
    /// A checkpoint folder or a Hugging Face id
    #[arg(value_name = "CKPT", help_heading = None)]
    pub checkpoint: String,
    /// cpu or cuda [default: cuda when there is a GPU]
    #[arg(long)]
    device: Option<Device>,
    #[command(flatten)]
    pub types: TypeFlags,
    /// Merge a LoRA adapter into the weights: a safetensors file or PEFT's folder. May be repeated
    #[arg(long, value_name = "FILE[:SCALE]", value_parser = adapter)]
    pub lora: Vec<(PathBuf, f32)>,
    /// Draft N tokens with the model's prediction module, and verify them in the next step
    #[arg(long, value_name = "N", default_value_t = 0)]
    pub draft: usize,
    /// Keep independent branches on one GPU stream
    #[arg(long)]
    no_overlap: bool,
    /// Run on the defaults, whatever `tune` has found
    #[arg(long)]
    pub no_tuning: bool,
    /// Pad prompts and mixed batches to these token counts, so that a GPU needs fewer graphs
    #[arg(long, value_name = "N,..", value_delimiter = ',', action = clap::ArgAction::Set)]
    graph_tokens: Vec<usize>,
    /// The most tokens in a step [default: 8192, or 2048 on the CPU or with several stages]
    #[arg(long, value_name = "N")]
    token_budget: Option<usize>,
    /// Run every prompt in full, even where its start is cached
    #[arg(long)]
    no_prefix_caching: bool,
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
        self.open(|_| Ok(()))
    }

    /// `check` may refuse it before any weight is downloaded.
    fn open(&self, check: impl Fn(&Checkpoint) -> Result<()>) -> Result<Checkpoint> {
        Checkpoint::open_checked(&self.checkpoint, |checkpoint| {
            Architecture::check_config(checkpoint, super::architectures())?;
            check(checkpoint)
        })
    }

    /// The checkpoint, for commands whose results would mean nothing on random weights.
    pub fn trained_checkpoint(
        &self,
        check: impl Fn(&Checkpoint) -> Result<()>,
    ) -> anyhow::Result<Checkpoint> {
        let checkpoint = self.open(check)?;
        anyhow::ensure!(
            !checkpoint.is_bare_config(),
            "{}: a config has no weights; give the folder that holds them",
            self.checkpoint
        );
        Ok(checkpoint)
    }

    /// Refuses `outputs` that cannot be written, or that the run reads, as it does those `given`.
    pub fn check_outputs(
        &self,
        outputs: &[&Path],
        checkpoint: &Checkpoint,
        given: impl IntoIterator<Item = PathBuf>,
    ) -> anyhow::Result<()> {
        if is_later_rank()? {
            return Ok(());
        }
        let mut inputs = checkpoint.files(self.lora.iter().map(|(path, _)| path.as_path()));
        inputs.extend(self.model.files()?.into_iter().chain(given));
        output::check(outputs, &inputs)
    }

    pub fn mapping(&self) -> &Mapping {
        &self.mapping.0
    }

    pub fn engine(&self, checkpoint: &Checkpoint, options: Options) -> Result<Engine> {
        let options = self.options(options)?;
        let engine = Engine::load(checkpoint, super::architectures(), &options)?;
        self.comment(engine.summary(), &options);
        Ok(engine)
    }

    pub fn denoiser(&self, checkpoint: &Checkpoint, options: Options) -> Result<Denoiser> {
        let options = self.options(options)?;
        let denoiser = Denoiser::load(checkpoint, super::architectures(), &options)?;
        self.comment(denoiser.summary(), &options);
        Ok(denoiser)
    }

    pub fn runner(&self, checkpoint: &Checkpoint, options: Options) -> Result<Runner> {
        let options = self.options(options)?;
        let runner = Runner::load(checkpoint, super::architectures(), &options)?;
        self.comment(runner.summary(), &options);
        Ok(runner)
    }

    pub fn embedder(&self, checkpoint: &Checkpoint, options: Options) -> Result<Embedder> {
        let options = self.options(options)?;
        let embedder = Embedder::load(checkpoint, super::architectures(), &options)?;
        self.comment(embedder.summary(), &options);
        Ok(embedder)
    }

    pub fn options(&self, options: Options) -> Result<Options> {
        let mut options = self.types.apply(options);
        options.device = self.device;
        options.mapping = self.mapping.0.clone();
        (options.devices, options.all_reduce) = (self.devices.clone(), self.all_reduce);
        (options.drafts, options.overlap) = (self.draft, !self.no_overlap);
        (options.adapters, options.progress) = (self.lora.clone(), true);
        (options.tuned, options.graph_tokens) = (!self.no_tuning, self.graph_tokens.clone());
        (options.token_budget, options.prefix_caching) =
            (self.token_budget, !self.no_prefix_caching);
        // Otherwise each of a launcher's processes would do the whole job by itself.
        check_launcher(&options.mapping)?;
        Ok(options)
    }

    fn comment(&self, summary: &Summary, options: &Options) {
        // Published checkpoints have harmless extras, but for a new model one may be a forgotten bias.
        if self.model.file.is_some() && options.only_rank.is_none() {
            for tensor in &summary.unread_tensors {
                note!("warning: the model does not read {tensor}");
            }
            if !summary.unread_keys.is_empty() {
                note!(
                    "warning: the model does not read the config's `{}`",
                    summary.unread_keys.join("`, `")
                );
            }
        }
    }
}

pub fn is_dense(checkpoint: &Checkpoint) -> Result<bool> {
    Ok(Architecture::serving(checkpoint.config(), super::architectures())?.is_dense())
}

pub fn is_diffusion(checkpoint: &Checkpoint) -> Result<bool> {
    Ok(Architecture::serving(checkpoint.config(), super::architectures())?.is_diffusion())
}

/// A colon that no number follows is part of the file's name.
fn adapter(text: &str) -> Result<(PathBuf, f32), Infallible> {
    let scaled = text
        .rsplit_once(':')
        .and_then(|(file, scale)| Some((file.into(), scale.parse().ok()?)));
    Ok(scaled.unwrap_or((text.into(), 1.0)))
}

/// Options with room for just this many sequences of this length. A short job starts sooner without warm-up.
pub fn room_for(sequences: usize, length: usize) -> Options {
    let mut options = Options::default();
    (options.max_batch, options.max_length) = (sequences, Some(length));
    options.warm_up = false;
    options
}

/// Whether a launcher has started this process as any rank but the first.
pub fn is_later_rank() -> shardwright::Result<bool> {
    Ok(launched_rank()?.is_some_and(|rank| rank > 0))
}

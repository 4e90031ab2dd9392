//! The choices that a caller has when loading a model.

use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use super::dtype::Dtype;
use super::error::{Error, Result};
use super::limits::{LEAST_STEP_TOKENS, MAX_LOGIT_ROWS, MAX_STEP_TOKENS, StepLimits, step_tokens};
use crate::core::mapping::Mapping;

/// Each draft is a run of the prediction module, and few are right beyond the first several.
const MAX_DRAFTS: usize = 16;
/// A CPU gains nothing from longer steps, and stages overlap better on short ones.
const SHORT_BUDGET: usize = 2048;

/// Where a model runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Device {
    Cpu,
    Cuda,
}

/// What carries the collectives among the GPUs of a stage.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum AllReduce {
    /// [`Self::Peer`] where the GPUs are distinct and can read each other's memory, else NCCL.
    #[default]
    Auto,
    Nccl,
    /// Our own kernels for small messages, and NCCL for large ones.
    Peer,
    /// For testing: our own kernels alone, between streams of one process on one GPU.
    Streams,
}

/// How to load and run a model.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Options {
    /// By default CUDA, when there is a GPU.
    pub device: Option<Device>,
    /// By default the checkpoint's own.
    pub dtype: Option<Dtype>,
    /// Converts the linear layers of the model's body as they are read.
    pub quantize: Option<Quantize>,
    pub quantize_activations: QuantizeActivations,
    /// The type of cached keys, values and latents. By default `dtype`.
    pub kv_dtype: Option<Quantize>,
    /// LoRA files, each with a scale. They are merged into the weights as those are read.
    pub adapters: Vec<(PathBuf, f32)>,
    pub mapping: Mapping,
    /// The GPU of each rank. By default, a rank takes the GPU with its number on its machine.
    pub devices: Vec<usize>,
    pub all_reduce: AllReduce,
    /// Loads this rank alone and leaves out communication, so that only the timing means anything.
    #[doc(hidden)]
    pub only_rank: Option<usize>,
    /// The most sequences that run at once.
    pub max_batch: usize,
    /// The most tokens in one step, up to 8,192. By default that many, or 2,048 on the CPU or with
    /// several stages. Micro-batches and groups of ranks share it.
    pub token_budget: Option<usize>,
    /// The most tokens of one sequence in one step.
    pub chunk: usize,
    /// The most positions that a sequence will need. It spares memory that could not be used.
    pub max_length: Option<usize>,
    /// Positions in the cache, over all sequences of a group. By default, as many as fit and could be used.
    pub cache_tokens: Option<usize>,
    /// The share of a GPU's memory that weights, activations and the cache may take, if so much is free.
    pub gpu_memory_utilization: f64,
    /// Whether prompts reuse the cached pages of earlier sequences that start with the same tokens.
    pub prefix_caching: bool,
    /// Whether a GPU compiles and captures every shape of step while it loads. If not, the first step of
    /// each shape waits for that.
    pub warm_up: bool,
    /// How many tokens the model's `entry draft` proposes after each step, for the next to verify.
    /// The tokens that are sampled stay the same.
    pub drafts: usize,
    /// Whether independent branches may run side by side on a GPU.
    pub overlap: bool,
    /// Whether a GPU goes by the tuning cache.
    pub tuned: bool,
    /// The token counts of the GPU's graphs for prompts and mixed batches, each a multiple of 8. A
    /// step of more than 8 tokens is padded to the next. Without one, padding adds at most an eighth.
    pub graph_tokens: Vec<usize>,
    /// Whether to show a progress bar, where standard error is a terminal.
    pub progress: bool,
    pub(crate) role: Role,
}

/// What a model is for, where it is part of something larger.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Role {
    /// A language model then lacks its head, and its logits are the hidden states that the head would read.
    pub is_headless: bool,
    /// If any are listed, a traced step keeps only the layers whose paths end thus.
    pub traced_layers: Vec<String>,
    pub adapted: AdaptedPart,
}

/// Which of the tensors in a pipeline's adapter a model takes.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) enum AdaptedPart {
    /// The transformer's, or all of a language model's.
    #[default]
    Main,
    /// The same, while a text encoder takes those with these prefixes.
    Beside(Vec<String>),
    /// Those with these prefixes.
    Under(Vec<String>),
}

impl Default for Options {
    fn default() -> Self {
        Self {
            device: None,
            dtype: None,
            quantize: None,
            quantize_activations: QuantizeActivations::default(),
            kv_dtype: None,
            adapters: Vec::new(),
            mapping: Mapping::default(),
            devices: Vec::new(),
            all_reduce: AllReduce::default(),
            only_rank: None,
            max_batch: 64,
            token_budget: None,
            chunk: MAX_STEP_TOKENS,
            max_length: None,
            cache_tokens: None,
            gpu_memory_utilization: 1.0,
            prefix_caching: true,
            warm_up: true,
            drafts: 0,
            overlap: true,
            tuned: true,
            graph_tokens: Vec::new(),
            progress: false,
            role: Role::default(),
        }
    }
}

impl Options {
    /// How many steps run at once: one for each stage.
    pub(crate) fn micro_batches(&self) -> usize {
        self.only_rank.map_or(self.mapping.pp, |_| 1)
    }

    pub(crate) fn step_limits(&self, device: Device) -> StepLimits {
        let budget = self
            .token_budget
            .unwrap_or(match (device, self.mapping.pp) {
                (Device::Cuda, 1) => MAX_STEP_TOKENS,
                _ => SHORT_BUDGET,
            });
        let usable = self
            .max_length
            .unwrap_or(usize::MAX)
            .saturating_mul(self.max_batch);
        let tokens = step_tokens(budget, self.micro_batches() * self.mapping.attention_dp)
            .min(usable.max(LEAST_STEP_TOKENS));
        let sequences = self.max_batch.div_ceil(self.micro_batches());
        StepLimits {
            tokens,
            sequences: sequences.min(tokens).min(MAX_LOGIT_ROWS),
        }
    }

    /// The most tokens of one group in the steps that run and the one that is scheduled behind them.
    pub(crate) fn tokens_under_way(&self, device: Device) -> usize {
        (self.micro_batches() + 1) * self.step_limits(device).tokens
    }

    /// Checks what needs no model, and settles the device.
    pub(crate) fn check(&self, has_gpu: impl FnOnce() -> bool) -> Result<Device> {
        let refuse = |cause: String| Err(Error::Request(cause));
        let (world, degrees) = (self.mapping.world(), self.mapping.degrees());
        let named = self.devices.len();
        let needs_gpus = named > 0 || self.all_reduce != AllReduce::Auto;
        if self.max_batch == 0 || self.chunk == 0 || self.cache_tokens == Some(0) {
            return refuse("max_batch, chunk and cache_tokens must be at least 1".into());
        }
        if let Some(budget) = self
            .token_budget
            .filter(|budget| !(1..=MAX_STEP_TOKENS).contains(budget))
        {
            return refuse(format!(
                "the token budget is 1 to {MAX_STEP_TOKENS}, not {budget}"
            ));
        }
        if !(self.gpu_memory_utilization > 0.0 && self.gpu_memory_utilization <= 1.0) {
            return refuse(format!(
                "the GPU memory utilization must be above 0 and at most 1, not {}",
                self.gpu_memory_utilization
            ));
        }
        if self.drafts > MAX_DRAFTS {
            return refuse(format!(
                "at most {MAX_DRAFTS} tokens can be drafted, not {}",
                self.drafts
            ));
        }
        let is_odd = |&&count: &&usize| !(8..=MAX_STEP_TOKENS).contains(&count) || count % 8 != 0;
        if let Some(count) = self.graph_tokens.iter().find(is_odd) {
            return refuse(format!(
                "a graph takes a multiple of 8 tokens from 8 to {MAX_STEP_TOKENS}, not {count}"
            ));
        }
        if named > 0 && named != world {
            return refuse(format!(
                "{degrees} needs a device for each of {world} ranks, but {named} are named"
            ));
        }
        if let Some(rank) = self.only_rank.filter(|&rank| rank >= world) {
            return refuse(format!(
                "there is no rank {rank}: {degrees} has {world}, counted from 0"
            ));
        }
        if self.all_reduce == AllReduce::Streams
            && (world > self.mapping.tp
                || self.mapping.attention_dp > 1
                || self.devices.iter().any(|&device| device != self.devices[0]))
        {
            return refuse(
                "ranks on streams must be one stage on one GPU, without attention DP or sp".into(),
            );
        }
        match self.device {
            Some(Device::Cpu) if needs_gpus => refuse(
                "a list of devices and a choice of all-reduce are for GPUs, not the CPU".into(),
            ),
            Some(device) => Ok(device),
            None if needs_gpus || has_gpu() => Ok(Device::Cuda),
            None => Ok(Device::Cpu),
        }
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Cpu => "cpu",
            Self::Cuda => "cuda",
        })
    }
}

impl FromStr for Device {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        match name {
            "cpu" => Ok(Self::Cpu),
            "cuda" => Ok(Self::Cuda),
            _ => Err("expected cpu or cuda".into()),
        }
    }
}

impl FromStr for AllReduce {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        match name {
            "auto" => Ok(Self::Auto),
            "nccl" => Ok(Self::Nccl),
            "peer" => Ok(Self::Peer),
            "streams" => Ok(Self::Streams),
            _ => Err("expected auto, nccl, peer or streams".into()),
        }
    }
}

/// An 8-bit type for weights or for the cache.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Quantize {
    /// E4M3.
    Fp8,
}

/// When the inputs of quantised layers are quantised too. With f32, they never are.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum QuantizeActivations {
    /// Where that is quicker: for many tokens, in FP8, on Hopper. The CPU does as Hopper does.
    #[default]
    Auto,
    /// Wherever the checkpoint's format says how. This is for checking, and slow for few tokens.
    Always,
    Never,
}

impl FromStr for Quantize {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        match name {
            "fp8" => Ok(Self::Fp8),
            _ => Err("expected fp8".into()),
        }
    }
}

impl FromStr for QuantizeActivations {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        match name {
            "auto" => Ok(Self::Auto),
            "always" => Ok(Self::Always),
            "never" => Ok(Self::Never),
            _ => Err("expected auto, always or never".into()),
        }
    }
}

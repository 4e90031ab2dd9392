//! From a checkpoint and options to a running back end.

use std::fmt;
use std::str::FromStr;

use super::Engine;
use crate::backend::{Backend, Capacity, MAX_STEP_TOKENS, PAGE_TOKENS};
use crate::checkpoint::{Checkpoint, ConfigFile};
use crate::cpu::Cpu;
use crate::cuda::{self, Cuda};
use crate::model::Architecture;
use crate::program::Program;
use crate::record::{Op, Record};
use crate::weights::{Slab, WeightSource};
use crate::{Dtype, Error, Mapping, Result};

/// The context of a model whose config states none, and the longest of any.
const MAX_CONTEXT: usize = 1 << 24;

/// Where a model runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Device {
    Cpu,
    Cuda,
}

/// How to load and run a model.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Options {
    /// By default CUDA, when there is a GPU.
    pub device: Option<Device>,
    /// By default the checkpoint's own.
    pub dtype: Option<Dtype>,
    pub mapping: Mapping,
    /// The most sequences in one step.
    pub max_batch: usize,
    /// The most tokens of one sequence in one step.
    pub chunk: usize,
    /// The most positions that a sequence will need. It spares memory that could not be used.
    pub max_length: Option<usize>,
    /// Positions in the cache, over all sequences. By default, as many as fit and could be used.
    pub cache_tokens: Option<usize>,
    /// Whether to show a progress bar, where standard error is a terminal.
    pub progress: bool,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            device: None,
            dtype: None,
            mapping: Mapping::default(),
            max_batch: 64,
            chunk: MAX_STEP_TOKENS,
            max_length: None,
            cache_tokens: None,
            progress: false,
        }
    }
}

/// Facts about a loaded model. Sizes are sums over its ranks.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Summary {
    pub device: Device,
    pub dtype: Dtype,
    pub vocabulary: usize,
    /// The most positions in a sequence.
    pub context: usize,
    pub weight_bytes: usize,
    /// The positions that the cache has room for, over all sequences.
    pub cache_positions: usize,
    /// Bytes of cache for one position.
    pub position_bytes: usize,
    /// Weights in the products that every token passes through.
    pub body_weights: usize,
    /// Weights in the product that gives the logits.
    pub head_weights: usize,
    /// Query elements of one token, over all attentions.
    pub query_width: usize,
}

impl Engine {
    /// Loads a checkpoint with whichever of `architectures` serves its `model_type`.
    pub fn load(
        checkpoint: &Checkpoint,
        architectures: &[&Architecture],
        options: &Options,
    ) -> Result<Self> {
        if options.max_batch == 0 || options.chunk == 0 || options.cache_tokens == Some(0) {
            return Err(Error::Request(
                "max_batch, chunk and cache_tokens must be at least 1".into(),
            ));
        }
        let config = checkpoint.config();
        let dtype = options.dtype.map_or_else(|| stored_dtype(config), Ok)?;
        let programs = Program::for_ranks(config, architectures, &options.mapping, dtype)?;
        let outlines = programs
            .iter()
            .map(Program::outline)
            .collect::<Result<Vec<_>>>();
        let outlines = outlines.map_err(|error| error.sized_by(config.path()))?;
        let slabs: Vec<&Slab> = outlines.iter().flat_map(|outline| &outline.slabs).collect();
        let weights = WeightSource::new(checkpoint, &slabs, options.progress)?;

        let device = options.device.unwrap_or_else(Device::best);
        let context = checkpoint
            .context_limit()?
            .unwrap_or(MAX_CONTEXT)
            .min(MAX_CONTEXT);
        let summary = Summary::new(&outlines, device, dtype, context);
        let usable = context
            .min(options.max_length.unwrap_or(context))
            .max(1)
            .div_ceil(PAGE_TOKENS)
            .saturating_mul(options.max_batch);
        let asked = options
            .cache_tokens
            .map(|tokens| tokens.div_ceil(PAGE_TOKENS).min(usable));
        let capacity = Capacity {
            least: asked.unwrap_or(1),
            most: asked.unwrap_or(usable),
        };
        let backend: Box<dyn Backend> = match device {
            Device::Cpu => Box::new(Cpu::new(programs, &weights, capacity)?),
            Device::Cuda => Box::new(Cuda::new(programs, &weights, capacity)?),
        };
        Ok(Self::new(backend, summary, options))
    }
}

fn stored_dtype(config: &ConfigFile) -> Result<Dtype> {
    for key in ["dtype", "torch_dtype"] {
        if let Some(name) = config.get::<String>(key)? {
            let refuse =
                |cause| Error::file(config.path(), format!("`{key}` is {name:?}: {cause}"));
            return name.parse().map_err(refuse);
        }
    }
    Ok(Dtype::F32)
}

impl Summary {
    fn new(outlines: &[Record], device: Device, dtype: Dtype, context: usize) -> Self {
        let mut summary = Self {
            device,
            dtype,
            vocabulary: outlines
                .iter()
                .filter_map(|outline| outline.vocabulary)
                .min()
                .unwrap_or(0),
            context,
            weight_bytes: 0,
            cache_positions: 0,
            position_bytes: 0,
            body_weights: 0,
            head_weights: 0,
            query_width: 0,
        };
        for outline in outlines {
            summary.weight_bytes += outline.slabs.iter().map(Slab::bytes).sum::<usize>();
            for cache in &outline.caches {
                summary.position_bytes += 2 * cache.heads * cache.head_width * dtype.size();
            }
            let mut head = outline.logits.is_some();
            for op in outline.ops.iter().rev() {
                match op {
                    Op::Product(product) if std::mem::take(&mut head) => {
                        summary.head_weights +=
                            product.x.width / product.batches * product.out.width;
                    }
                    Op::Product(product) => {
                        summary.body_weights +=
                            product.x.width / product.batches * product.out.width
                    }
                    Op::Attend(attend) => summary.query_width += attend.q.width,
                    _ => {}
                }
            }
        }
        summary
    }
}

impl Device {
    fn best() -> Self {
        if cuda::is_present() {
            Self::Cuda
        } else {
            Self::Cpu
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

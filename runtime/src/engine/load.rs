//! From a checkpoint and options to a running back end.

use super::{Device, Engine, Options};
use crate::backend::{Capacity, PAGE_TOKENS};
use crate::checkpoint::Checkpoint;
use crate::model::Architecture;
use crate::program::Program;
use crate::ranks::{self, Job};
use crate::record::{Op, Record};
use crate::weights::{Slab, WeightSource};
use crate::{Dtype, Result};

/// The context of a model whose config states none, and the longest of any.
const MAX_CONTEXT: usize = 1 << 24;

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
    /// A line for each kind of tensor that the checkpoint has and the model does not read.
    pub unread_tensors: Vec<String>,
}

impl Engine {
    /// Loads a checkpoint with whichever of `architectures` serves its `model_type`.
    ///
    /// Under a launcher, every process calls this with the same mapping. It returns on rank 0, and
    /// on the others it serves that rank's engine and then ends the process.
    pub fn load(
        checkpoint: &Checkpoint,
        architectures: &[&Architecture],
        options: &Options,
    ) -> Result<Self> {
        let (job, programs) = Job::new(checkpoint, architectures, options)?;
        let outlines = programs
            .iter()
            .map(Program::outline)
            .collect::<Result<Vec<_>>>();
        let outlines = outlines.map_err(|error| error.sized_by(checkpoint.config().path()))?;
        let slabs: Vec<&Slab> = outlines.iter().flat_map(|outline| &outline.slabs).collect();
        // This checks every rank's tensors before any rank starts.
        let unread = WeightSource::new(checkpoint, &slabs, false)?.unread.clone();
        let mut summary = Summary::new(
            &outlines,
            job.device,
            programs[0].dtype,
            context(checkpoint)?,
        );
        summary.unread_tensors = unread;
        Ok(Self::new(ranks::start(job, programs)?, summary, options))
    }
}

impl Job {
    /// The job, and the programs of its ranks.
    pub fn new(
        checkpoint: &Checkpoint,
        architectures: &[&Architecture],
        options: &Options,
    ) -> Result<(Self, Vec<Program>)> {
        let (device, config) = (options.check()?, checkpoint.config());
        let dtype = options.dtype.map_or_else(|| checkpoint.dtype(), Ok)?;
        let mut programs = Program::for_ranks(config, architectures, &options.mapping, dtype)?;
        if let Some(rank) = options.only_rank {
            programs = vec![programs.swap_remove(rank)];
        }
        let usable = context(checkpoint)?
            .min(options.max_length.unwrap_or(usize::MAX))
            .max(1)
            .div_ceil(PAGE_TOKENS)
            .saturating_mul(options.max_batch);
        let asked = options
            .cache_tokens
            .map(|tokens| tokens.div_ceil(PAGE_TOKENS).min(usable));
        let job = Self {
            checkpoint: checkpoint.clone(),
            options: options.clone(),
            device,
            capacity: Capacity {
                least: asked.unwrap_or(1),
                most: asked.unwrap_or(usable),
            },
        };
        Ok((job, programs))
    }
}

fn context(checkpoint: &Checkpoint) -> Result<usize> {
    Ok(checkpoint
        .context_limit()?
        .map_or(MAX_CONTEXT, |limit| limit.min(MAX_CONTEXT)))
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
                // A later stage by itself reads no token id.
                .unwrap_or(1),
            context: outlines
                .iter()
                .filter_map(|outline| outline.context)
                .fold(context, usize::min),
            weight_bytes: 0,
            cache_positions: 0,
            position_bytes: 0,
            body_weights: 0,
            head_weights: 0,
            query_width: 0,
            unread_tensors: Vec::new(),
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

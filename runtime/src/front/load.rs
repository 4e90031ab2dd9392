//! Starts the ranks of a model of any kind.

use super::ranks;
use super::summary::Summary;
use crate::checkpoint::Checkpoint;
use crate::core::{Error, Options, PAGE_TOKENS, Result};
use crate::exec::weights::WeightSource;
use crate::exec::{CacheCosts, CacheGroups, Executor, Job};
use crate::graph::{Architecture, Program, Record};

/// A model whose config, mapping and tensors agree, and of which nothing has been loaded.
pub(crate) struct Checked {
    job: Job,
    programs: Vec<Program>,
    pub outlines: Vec<Record>,
    unread_tensors: Vec<String>,
}

impl Checked {
    pub fn new(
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
        let weight_buffers =
            Vec::from_iter(outlines.iter().flat_map(|outline| &outline.weight_buffers));
        let unread_tensors = WeightSource::new(&job.checkpoint, &weight_buffers, false)?
            .unread
            .clone();
        Ok(Self {
            job,
            programs,
            outlines,
            unread_tensors,
        })
    }
}

/// Loads every rank of a model of any kind.
pub(crate) fn start_ranks(
    checkpoint: &Checkpoint,
    architectures: &[&Architecture],
    options: &Options,
) -> Result<(Box<dyn Executor>, Summary, CacheGroups)> {
    let Checked {
        job,
        programs,
        outlines,
        unread_tensors,
    } = Checked::new(checkpoint, architectures, options)?;
    for warning in &job.checkpoint.changes().warnings {
        tracing::warn!("{warning}");
    }
    let mut summary = Summary::new(&programs, &outlines, job.device, job.context);
    summary.unread_tensors = unread_tensors;
    (summary.unread_keys, summary.short_context) =
        (checkpoint.config().unread_keys()?, job.short_context);
    if options.drafts > 0 && job.short_context.is_some() {
        return Err(Error::Request(
            "cannot draft: with LongRoPE, a draft token could change all before it".into(),
        ));
    }
    if options.drafts > 0 && summary.state_bytes > 0 {
        return Err(Error::Request(
            "cannot draft: a convolution or a scan could not forget a rejected draft token".into(),
        ));
    }
    let (groups, dtype) = (job.cache_groups.clone(), summary.dtype);
    let costs = |outline| {
        groups.costs(outline, |cache| {
            cache.elements() * cache.element_bytes(dtype)
        })
    };
    let costs = outlines
        .iter()
        .map(costs)
        .fold(CacheCosts::default(), CacheCosts::and);
    let executor = ranks::start(job, programs)?;
    let capacity = executor.capacity();
    (summary.cache_positions, summary.state_sequences) = (
        capacity.pages * PAGE_TOKENS,
        capacity.slots.min(options.max_batch),
    );
    summary.cache_bytes = costs.bytes(capacity);
    Ok((executor, summary, groups))
}

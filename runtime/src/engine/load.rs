//! From a checkpoint and options to a running back end.

use super::{Engine, Options, Summary};
use crate::backend::{Capacity, PAGE_TOKENS, Places, Ranks};
use crate::checkpoint::Checkpoint;
use crate::model::Architecture;
use crate::program::Program;
use crate::ranks::{self, Job};
use crate::weights::{self, Slab, WeightSource};
use crate::{Error, Result};

/// The context of a model whose config states none, and the longest of any.
const MAX_CONTEXT: usize = 1 << 24;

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
        let architecture = Architecture::serving(checkpoint.config(), architectures)?;
        if architecture.is_diffusion() {
            let cause = format!(
                "{} is a diffusion model, which takes no token ids",
                architecture.name
            );
            return Err(Error::file(checkpoint.config().path(), cause));
        }
        let (ranks, summary) = start(checkpoint, architectures, options)?;
        let generation = checkpoint.generation_config();
        Ok(Self {
            processors: generation
                .map(|it| it.processors)
                .map_err(|error| error.to_string()),
            ..Self::new(ranks, summary, options)
        })
    }
}

/// Loads every rank of a model of either kind.
pub(crate) fn start(
    checkpoint: &Checkpoint,
    architectures: &[&Architecture],
    options: &Options,
) -> Result<(Box<dyn Ranks>, Summary)> {
    let (job, programs) = Job::new(checkpoint, architectures, options)?;
    let outlines = programs
        .iter()
        .map(Program::outline)
        .collect::<Result<Vec<_>>>();
    let outlines = outlines.map_err(|error| error.sized_by(checkpoint.config().path()))?;
    let slabs: Vec<&Slab> = outlines.iter().flat_map(|outline| &outline.slabs).collect();
    // This checks every rank's tensors before any rank starts.
    let source = WeightSource::new(&job.checkpoint, &slabs, false)?;
    for warning in &job.checkpoint.changes().warnings {
        tracing::warn!("{warning}");
    }
    let mut summary = Summary::new(&programs, &outlines, job.device, context(checkpoint)?);
    summary.unread_tensors.clone_from(&source.unread);
    drop(source);
    if options.drafts > 0 && summary.state_bytes > 0 {
        return Err(Error::Request(
            "cannot draft: a convolution or a scan could not forget a wrong guess".into(),
        ));
    }
    Ok((ranks::start(job, programs)?, summary))
}

impl Job {
    /// The job, and the programs of its ranks.
    pub fn new(
        checkpoint: &Checkpoint,
        architectures: &[&Architecture],
        options: &Options,
    ) -> Result<(Self, Vec<Program>)> {
        let device = options.check()?;
        let whole = Program::whole(checkpoint, architectures, options)?;
        let checkpoint = &weights::bind(checkpoint, &whole, &options.adapters)?;
        let mut programs = Program::for_ranks(checkpoint, architectures, options)?;
        if let Some(rank) = options.only_rank {
            programs = vec![programs.swap_remove(rank)];
        }
        for program in &mut programs {
            program.drafts = options.drafts > 0 && program.rank.is_in_last_stage();
        }
        // A step holds guesses, and the drafts after them.
        let length = options.max_length.unwrap_or(usize::MAX);
        let usable = context(checkpoint)?
            .min(length.saturating_add(2 * options.drafts))
            .max(1)
            .div_ceil(PAGE_TOKENS)
            .saturating_mul(options.max_batch);
        let asked = options
            .cache_tokens
            .map(|tokens| tokens.div_ceil(PAGE_TOKENS).min(usable));
        let mut outlines = programs.iter().map(Program::outline);
        let has_cache = outlines.any(|outline| outline.is_ok_and(|it| !it.caches.is_empty()));
        let places = |pages, slots| Places {
            pages: if has_cache { pages } else { 0 },
            slots,
        };
        let job = Self {
            checkpoint: checkpoint.clone(),
            options: options.clone(),
            device,
            capacity: Capacity {
                least: places(asked.unwrap_or(1), 1),
                most: places(asked.unwrap_or(usable), options.max_batch),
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

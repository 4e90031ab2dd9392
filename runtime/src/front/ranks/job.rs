//! From a checkpoint and options to what each rank loads.

use crate::checkpoint::Checkpoint;
use crate::core::{Options, PAGE_TOKENS, Result};
use crate::cuda::has_gpu;
use crate::exec::weights::bind;
use crate::exec::{CacheCapacity, CacheGroups, CapacityBounds, Job};
use crate::graph::{Architecture, Program, context_limit};

/// The context of a model whose config states none, and the longest of any.
const MAX_CONTEXT: usize = 1 << 24;

/// Beside one for each sequence: a sequence may start from one snapshot and save two.
const SPARE_SNAPSHOTS: usize = 2;

impl Job {
    /// The job, and the programs of its ranks.
    pub fn new(
        checkpoint: &Checkpoint,
        architectures: &[&Architecture],
        options: &Options,
    ) -> Result<(Self, Vec<Program>)> {
        let device = options.check(has_gpu)?;
        let whole = Program::whole(checkpoint, architectures, options)?;
        let checkpoint = &bind(checkpoint, &whole, options)?;
        let mut programs = Program::for_ranks(checkpoint, architectures, options)?;
        if let Some(rank) = options.only_rank {
            programs = vec![programs.swap_remove(rank)];
        }
        for program in &mut programs {
            program.drafts = options.drafts > 0 && program.rank.is_in_last_stage();
        }
        // A step holds the draft tokens to verify and the next drafts, after any that are being verified.
        let length = options.max_length.unwrap_or(usize::MAX);
        let context = context(checkpoint)?;
        let usable = context
            .min(length.saturating_add(3 * options.drafts))
            .max(1)
            .div_ceil(PAGE_TOKENS)
            .saturating_mul(options.max_batch);
        let asked = options
            .cache_tokens
            .map(|tokens| tokens.div_ceil(PAGE_TOKENS).min(usable));
        let under_way = options.tokens_under_way(device);
        let cache_groups = CacheGroups::new(&whole.caches, context, options.max_batch, under_way);
        let has_cache = !whole.caches.is_empty();
        let capacity = |pages, slots| CacheCapacity {
            pages: if has_cache { pages } else { 0 },
            slots,
        };
        let keeps_snapshots = options.prefix_caching && !whole.states.is_empty();
        let snapshots = if keeps_snapshots {
            options.max_batch + SPARE_SNAPSHOTS
        } else {
            0
        };
        let job = Self {
            checkpoint: checkpoint.clone(),
            options: options.clone(),
            device,
            cache_groups,
            context,
            short_context: whole.short_context,
            bounds: CapacityBounds {
                least: capacity(asked.unwrap_or(1), 1),
                most: capacity(asked.unwrap_or(usable), options.max_batch + snapshots),
            },
        };
        Ok((job, programs))
    }
}

fn context(checkpoint: &Checkpoint) -> Result<usize> {
    Ok(context_limit(checkpoint.config())?.map_or(MAX_CONTEXT, |limit| limit.min(MAX_CONTEXT)))
}

//! What fits in the machine's memory.

use indicatif::HumanBytes;

use crate::core::{Error, PAGE_TOKENS, Result};
use crate::exec::{CacheCapacity, CacheCosts, CacheGroups, CapacityBounds, Job};
use crate::graph::{Program, Record, WeightBuffer};

/// The prefix cache fills whatever it is given, and a CPU shares its memory with other programs.
const USUAL_CACHE_BYTES: usize = 4 << 30;

/// How far the cache and the states may grow beside the weights.
///
/// The system hands out more memory than it has and later kills the process, so this asks first.
pub(crate) fn capacity_that_fits(programs: &[Program], job: &Job) -> Result<CacheCapacity> {
    let outlines = programs
        .iter()
        .map(Program::outline)
        .collect::<Result<Vec<_>>>()?;
    let mut bounds = job.bounds;
    let caches = outlines.iter().flat_map(|outline| &outline.caches);
    let position_bytes: usize = caches
        .map(|shape| shape.elements() * size_of::<f32>())
        .sum();
    let usual = USUAL_CACHE_BYTES / (PAGE_TOKENS * position_bytes).max(1);
    let one_sequence = bounds.most.pages / job.options.max_batch;
    bounds.most.pages = usual
        .max(one_sequence)
        .clamp(bounds.least.pages, bounds.most.pages);
    let state_bytes: usize = outlines.iter().map(Record::state_bytes).sum();
    let usual_slots = (USUAL_CACHE_BYTES / state_bytes.max(1)).max(job.options.max_batch);
    bounds.most.slots = bounds.most.slots.min(usual_slots);
    capacity_within(&outlines, &job.cache_groups, bounds, available_memory())
}

pub(super) fn capacity_within(
    outlines: &[Record],
    groups: &CacheGroups,
    bounds: CapacityBounds,
    available: usize,
) -> Result<CacheCapacity> {
    let weight_buffers = outlines.iter().flat_map(|record| &record.weight_buffers);
    let weights = weight_buffers
        .map(WeightBuffer::bytes)
        .fold(0, usize::saturating_add);
    let costs = |outline| groups.costs(outline, |shape| shape.elements() * size_of::<f32>());
    let costs = outlines
        .iter()
        .map(costs)
        .fold(CacheCosts::default(), CacheCosts::and);
    // A fifth of what is left stays free for activations and for other programs.
    let capacity = available
        .checked_sub(weights)
        .and_then(|left| bounds.within(left / 5 * 4, &costs));
    capacity.ok_or_else(|| {
        Error::Device(format!(
            "the model does not fit in memory: its weights take {} and its least cache {}, \
             but {} is available",
            HumanBytes(weights as u64),
            HumanBytes(costs.bytes(bounds.least) as u64),
            HumanBytes(available as u64),
        ))
    })
}

/// Unlimited where the system does not say.
fn available_memory() -> usize {
    let Ok(mut system) = sysinfo::System::new() else {
        return usize::MAX;
    };
    system.refresh_memory();
    // A container's file cache counts as used, but gives way when memory is needed.
    let container = system
        .cgroup_limits()
        .map(|limits| limits.total_memory.saturating_sub(limits.rss));
    let bytes = system.available_memory().min(container.unwrap_or(u64::MAX));
    bytes.try_into().unwrap_or(usize::MAX)
}

pub(super) fn out_of_memory(bytes: usize) -> Error {
    Error::Device(format!(
        "out of memory: {} more are needed",
        HumanBytes(bytes as u64)
    ))
}

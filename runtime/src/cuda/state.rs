//! What stays on the GPU from step to step: weights, the cache, the states, and working memory.

use std::sync::Arc;
use std::time::Instant;

use indicatif::HumanBytes;
use serde::{Deserialize, Serialize};

use super::staging::StepStaging;
use crate::core::mapping::MAX_RANKS;
use crate::core::{Dtype, Error, MAX_LOGIT_ROWS, MAX_STEP_TOKENS, PAGE_TOKENS, Result};
use crate::cuda::lower::{Addresses, COUNTERS, MAX_GATHERED_PAGES, PeerMemory, Shape};
use crate::cuda::ops::attention::partial_results_bytes;
use crate::cuda::ops::sample::TALLY_BYTES;
use crate::cuda::sys::{Gpu, Memory, Pinned};
use crate::exec::weights::WeightSource;
use crate::exec::{CacheCapacity, CapacityBounds};
use crate::graph::ops::CacheShape;
use crate::graph::{Record, WeightBuffer};

/// Left free for graphs, kernels, and what the driver adds to each allocation.
pub(crate) const SPARE_BYTES: usize = 1 << 30;
const STAGING_BYTES: usize = 64 << 20;

/// The bytes that one or more ranks need on a GPU.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(crate) struct Needs {
    weights: usize,
    working: usize,
    page: usize,
    slot: usize,
}

impl Needs {
    pub fn of(outline: &Record, dtype: Dtype, arena_bytes: usize) -> Self {
        Self {
            weights: outline.weight_buffers.iter().map(WeightBuffer::bytes).sum(),
            working: arena_bytes + SPARE_BYTES,
            page: outline
                .caches
                .iter()
                .flat_map(|&shape| page_bytes(shape, dtype))
                .sum(),
            slot: outline.state_bytes(),
        }
    }

    pub fn and(self, other: Self) -> Self {
        Self {
            weights: self.weights + other.weights,
            working: self.working + other.working,
            page: self.page + other.page,
            slot: self.slot.saturating_add(other.slot),
        }
    }

    pub fn capacity_that_fits(self, gpu: &Gpu, bounds: CapacityBounds) -> Result<CacheCapacity> {
        let (weights, working, free) = (self.weights, self.working, gpu.free_bytes()?);
        let each = CacheCapacity {
            pages: self.page,
            slots: self.slot,
        };
        let left = free.checked_sub(weights + working);
        left.and_then(|left| bounds.within(left, each)).ok_or_else(|| {
            let [weights, cache, working, free] =
                [weights, bounds.least.bytes(each), working, free].map(|bytes| HumanBytes(bytes as u64));
            Error::Device(format!(
                "the model does not fit in the memory of the {}: it needs {weights} of weights, \
                 {cache} of cache and {working} to work in, and {free} are free",
                gpu.card.name
            ))
        })
    }
}

/// The keys and the values of one page.
fn page_bytes(shape: CacheShape, dtype: Dtype) -> [usize; 2] {
    shape
        .pitches()
        .map(|pitch| shape.heads * PAGE_TOKENS * pitch * shape.element_bytes(dtype))
}

pub(crate) struct DeviceState {
    pub addresses: Addresses,
    pub capacity: CacheCapacity,
    pub staging: StepStaging,
    pub arena: Memory,
    _owned: Vec<Memory>,
}

impl DeviceState {
    pub fn new(
        gpu: &Arc<Gpu>,
        outline: &Record,
        dtype: Dtype,
        arena_bytes: usize,
        weights: &WeightSource,
        capacity: CacheCapacity,
        peers: PeerMemory,
    ) -> Result<Self> {
        let (CacheCapacity { pages, slots }, mut owned) = (capacity, Vec::new());
        let mut allocate = |bytes| -> Result<_> {
            owned.push(Memory::zeroed(gpu, bytes)?);
            Ok(owned[owned.len() - 1].address)
        };
        // No step has more tokens than that of a lone group, and each group takes one word.
        let step_words = Shape::largest(1).layout().page_lists + MAX_RANKS;
        let step_bytes = (step_words + pages.max(MAX_GATHERED_PAGES)) * size_of::<u32>();
        let kept_bytes = |width| MAX_STEP_TOKENS * width * dtype.size();
        let partial_bytes = partial_results_bytes(gpu.card.target);
        let counter_bytes = gpu.card.target.multiprocessors.max(COUNTERS) * size_of::<u32>();
        let arena = Memory::zeroed(gpu, arena_bytes)?;
        let staging = StepStaging::new(gpu, step_bytes)?;
        let addresses = Addresses {
            weight_buffers: outline
                .weight_buffers
                .iter()
                .map(|weight_buffer| allocate(weight_buffer.bytes()))
                .collect::<Result<_>>()?,
            caches: (outline.caches.iter().map(|shape| page_bytes(*shape, dtype)))
                .map(|[keys, values]| Ok([allocate(pages * keys)?, allocate(pages * values)?]))
                .collect::<Result<_>>()?,
            arena: arena.address,
            step: allocate(step_bytes)?,
            states: (outline.states.iter())
                .map(|len| allocate(slots * len * size_of::<f32>()))
                .collect::<Result<_>>()?,
            hidden: (outline.kept_width.map(kept_bytes)).map_or(Ok(0), &mut allocate)?,
            partials: allocate(partial_bytes)?,
            counters: allocate(counter_bytes)?,
            tallies: allocate(MAX_LOGIT_ROWS * TALLY_BYTES)?,
            sampled_tokens: staging.sampled_tokens(),
            peers,
        };
        let started = Instant::now();
        upload(gpu, &outline.weight_buffers, &addresses, weights)?;
        tracing::info!(seconds = started.elapsed().as_secs_f64(), "weights read");
        Ok(Self {
            addresses,
            capacity,
            staging,
            arena,
            _owned: owned,
        })
    }
}

/// All threads fill one staging buffer while the other is on its way to the GPU.
fn upload(
    gpu: &Arc<Gpu>,
    weight_buffers: &[WeightBuffer],
    addresses: &Addresses,
    weights: &WeightSource,
) -> Result<()> {
    let needed = |weight_buffer: &WeightBuffer| {
        weight_buffer
            .bytes()
            .min(STAGING_BYTES)
            .max(weight_buffer.pieces().1)
    };
    let bytes = weight_buffers.iter().map(needed).max().unwrap_or(0);
    let (mut filling, mut leaving) = (Pinned::zeroed(gpu, bytes)?, Pinned::zeroed(gpu, bytes)?);
    for (weight_buffer, address) in weight_buffers.iter().zip(&addresses.weight_buffers) {
        let (pieces, piece_bytes) = weight_buffer.pieces();
        let at_once = bytes / piece_bytes;
        for first in (0..pieces).step_by(at_once) {
            let len = at_once.min(pieces - first) * piece_bytes;
            weights.read(weight_buffer, first, &mut filling.as_mut()[..len])?;
            gpu.synchronize()?;
            filling.start_upload(0..len, address + (first * piece_bytes) as u64)?;
            std::mem::swap(&mut filling, &mut leaving);
        }
    }
    gpu.synchronize()
}

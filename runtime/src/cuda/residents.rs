//! What stays on the GPU from step to step: weights, the cache, the states, and working memory.

use std::sync::Arc;
use std::time::Instant;

use indicatif::HumanBytes;
use serde::{Deserialize, Serialize};

use super::driver::Gpu;
use super::mailbox::Mailbox;
use super::memory::{Memory, Pinned};
use super::step::{MAX_RECALLED_PAGES, Shape};
use crate::core::mapping::MAX_RANKS;
use crate::core::{Dtype, Error, MAX_STEP_TOKENS, MAX_WANTED_ROWS, PAGE_TOKENS, Result};
use crate::cuda::lower::{Addresses, PeerMemory, TALLY_BYTES, scratch_bytes};
use crate::exec::weights::WeightSource;
use crate::exec::{Capacity, Places};
use crate::graph::{CacheShape, Record, Slab};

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
            weights: outline.slabs.iter().map(Slab::bytes).sum(),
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

    pub fn places_that_fit(self, gpu: &Gpu, capacity: Capacity) -> Result<Places> {
        let (weights, working, free) = (self.weights, self.working, gpu.free_bytes()?);
        let each = Places {
            pages: self.page,
            slots: self.slot,
        };
        let left = free.checked_sub(weights + working);
        left.and_then(|left| capacity.within(left, each)).ok_or_else(|| {
            let [weights, cache, working, free] =
                [weights, capacity.least.bytes(each), working, free].map(|bytes| HumanBytes(bytes as u64));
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

pub(crate) struct Residents {
    pub addresses: Addresses,
    pub places: Places,
    pub mailbox: Mailbox,
    pub arena: Memory,
    _owned: Vec<Memory>,
}

impl Residents {
    pub fn new(
        gpu: &Arc<Gpu>,
        outline: &Record,
        dtype: Dtype,
        arena_bytes: usize,
        weights: &WeightSource,
        places: Places,
        peers: PeerMemory,
    ) -> Result<Self> {
        let (Places { pages, slots }, mut owned) = (places, Vec::new());
        let mut allocate = |bytes| -> Result<_> {
            owned.push(Memory::zeroed(gpu, bytes)?);
            Ok(owned[owned.len() - 1].address)
        };
        // No step has more tokens than that of a lone group, and each group takes one word.
        let step_words = Shape::largest(1).layout().page_lists + MAX_RANKS;
        let step_bytes = (step_words + pages.max(MAX_RECALLED_PAGES)) * size_of::<u32>();
        let kept_bytes = |width| MAX_STEP_TOKENS * width * dtype.size();
        let [partial_bytes, counter_bytes] = scratch_bytes(gpu.card.target);
        let arena = Memory::zeroed(gpu, arena_bytes)?;
        let mailbox = Mailbox::new(gpu, step_bytes)?;
        let addresses = Addresses {
            slabs: outline
                .slabs
                .iter()
                .map(|slab| allocate(slab.bytes()))
                .collect::<Result<_>>()?,
            caches: (outline.caches.iter().map(|shape| page_bytes(*shape, dtype)))
                .map(|[keys, values]| Ok([allocate(pages * keys)?, allocate(pages * values)?]))
                .collect::<Result<_>>()?,
            arena: arena.address,
            step: allocate(step_bytes)?,
            states: (outline.states.iter())
                .map(|len| allocate(slots * len * size_of::<f32>()))
                .collect::<Result<_>>()?,
            kept: (outline.kept_width.map(kept_bytes)).map_or(Ok(0), &mut allocate)?,
            partials: allocate(partial_bytes)?,
            counters: allocate(counter_bytes)?,
            tallies: allocate(MAX_WANTED_ROWS * TALLY_BYTES)?,
            winners: mailbox.winners(),
            peers,
        };
        let started = Instant::now();
        upload(gpu, &outline.slabs, &addresses, weights)?;
        tracing::info!(seconds = started.elapsed().as_secs_f64(), "weights read");
        Ok(Self {
            addresses,
            places,
            mailbox,
            arena,
            _owned: owned,
        })
    }
}

/// All threads fill one staging buffer while the other is on its way to the GPU.
fn upload(
    gpu: &Arc<Gpu>,
    slabs: &[Slab],
    addresses: &Addresses,
    weights: &WeightSource,
) -> Result<()> {
    let needed = |slab: &Slab| slab.bytes().min(STAGING_BYTES).max(slab.pieces().1);
    let bytes = slabs.iter().map(needed).max().unwrap_or(0);
    let (mut filling, mut leaving) = (Pinned::zeroed(gpu, bytes)?, Pinned::zeroed(gpu, bytes)?);
    for (slab, address) in slabs.iter().zip(&addresses.slabs) {
        let (pieces, piece_bytes) = slab.pieces();
        let at_once = bytes / piece_bytes;
        for first in (0..pieces).step_by(at_once) {
            let len = at_once.min(pieces - first) * piece_bytes;
            weights.read(slab, first, &mut filling.as_mut()[..len])?;
            gpu.synchronize()?;
            filling.start_upload(0..len, address + (first * piece_bytes) as u64)?;
            std::mem::swap(&mut filling, &mut leaving);
        }
    }
    gpu.synchronize()
}

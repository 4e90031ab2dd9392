//! What stays on the GPU from step to step: weights, the cache, and working memory.

use std::sync::Arc;

use indicatif::HumanBytes;

use super::driver::{Gpu, Memory, Pinned};
use super::lower::{Addresses, TALLY_BYTES, cache_pitch, scratch_bytes};
use super::step::Shape;
use crate::backend::{Capacity, MAX_WANTED_ROWS, PAGE_TOKENS};
use crate::record::{CacheShape, Record};
use crate::weights::{Slab, WeightSource};
use crate::{Dtype, Error, Result};

/// Left free for graphs, kernels, and what the driver adds to each allocation.
pub(super) const SPARE_BYTES: usize = 1 << 30;
const STAGING_BYTES: usize = 64 << 20;

pub(super) struct Residents {
    pub addresses: Addresses,
    pub pages: usize,
    /// The host's copy of the step's description.
    pub step: Pinned,
    pub tokens: Pinned,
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
        capacity: Capacity,
    ) -> Result<Self> {
        let page_bytes =
            |shape: &CacheShape| shape.heads * PAGE_TOKENS * cache_pitch(*shape) * dtype.size();
        let all_page_bytes = (2 * outline.caches.iter().map(page_bytes).sum::<usize>()).max(1);
        let weight_bytes: usize = outline.slabs.iter().map(Slab::bytes).sum();
        let (free, working) = (gpu.free_bytes()?, arena_bytes + SPARE_BYTES);
        let pages =
            (free.saturating_sub(weight_bytes + working) / all_page_bytes).min(capacity.most);
        if pages < capacity.least {
            let [weights, cache, working, free] = [
                weight_bytes,
                capacity.least.saturating_mul(all_page_bytes),
                working,
                free,
            ]
            .map(|bytes| HumanBytes(bytes as u64));
            return Err(Error::Device(format!(
                "the model does not fit in the memory of the {}: it needs {weights} of {dtype} weights, \
                 {cache} of cache and {working} to work in, and {free} are free",
                gpu.card.name
            )));
        }

        let mut owned = Vec::new();
        let mut allocate = |bytes| -> Result<_> {
            owned.push(Memory::zeroed(gpu, bytes)?);
            Ok(owned[owned.len() - 1].address)
        };
        let step_bytes = (Shape::LARGEST.layout().page_lists + pages) * size_of::<u32>();
        let [partial_bytes, counter_bytes] = scratch_bytes(gpu.card.target);
        let arena = Memory::zeroed(gpu, arena_bytes)?;
        let tokens = Pinned::zeroed(gpu, MAX_WANTED_ROWS * size_of::<i32>())?;
        let addresses = Addresses {
            slabs: outline
                .slabs
                .iter()
                .map(|slab| allocate(slab.bytes()))
                .collect::<Result<_>>()?,
            caches: (outline.caches.iter().map(|shape| pages * page_bytes(shape)))
                .map(|bytes| Ok([allocate(bytes)?, allocate(bytes)?]))
                .collect::<Result<_>>()?,
            arena: arena.address,
            step: allocate(step_bytes)?,
            partials: allocate(partial_bytes)?,
            counters: allocate(counter_bytes)?,
            tallies: allocate(MAX_WANTED_ROWS * TALLY_BYTES)?,
            tokens: tokens.address(),
        };
        upload(gpu, &outline.slabs, &addresses, weights)?;
        Ok(Self {
            addresses,
            pages,
            step: Pinned::zeroed(gpu, step_bytes)?,
            tokens,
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
    let needed = |slab: &Slab| slab.bytes().min(STAGING_BYTES).max(slab.row_bytes());
    let bytes = slabs.iter().map(needed).max().unwrap_or(0);
    let (mut filling, mut leaving) = (Pinned::zeroed(gpu, bytes)?, Pinned::zeroed(gpu, bytes)?);
    for (slab, address) in slabs.iter().zip(&addresses.slabs) {
        let rows = bytes / slab.row_bytes();
        for first in (0..slab.rows()).step_by(rows) {
            let len = rows.min(slab.rows() - first) * slab.row_bytes();
            weights.read(slab, first, &mut filling.as_mut()[..len])?;
            gpu.synchronize()?;
            filling.start_upload(len, address + (first * slab.row_bytes()) as u64)?;
            std::mem::swap(&mut filling, &mut leaving);
        }
    }
    gpu.synchronize()
}

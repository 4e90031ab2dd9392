//! What stays on the GPU from step to step: weights, the cache, the states, and working memory.

use std::sync::Arc;
use std::time::Instant;

use indicatif::HumanBytes;
use serde::{Deserialize, Serialize};

use super::staging::StepStaging;
use crate::core::{Dtype, Error, MAX_STEP_TOKENS, PAGE_TOKENS, Result};
use crate::cuda::lower::{Addresses, COUNTERS, MAX_GATHERED_PAGES, PeerMemory, Shapes};
use crate::cuda::ops::attention::partial_results_bytes;
use crate::cuda::sys::{Address, Gpu, Memory, Pinned};
use crate::exec::weights::WeightSource;
use crate::exec::{CacheCapacity, CacheCosts, CapacityBounds, Job};
use crate::graph::ops::CacheShape;
use crate::graph::{Program, Record, WeightBuffer};

use super::ops::utility::STATE_ALIGNMENT;

/// Left free for kernels, and for graphs that no warm-up has captured.
pub(crate) const SPARE_BYTES: usize = 1 << 30;
/// As the driver aligns an allocation.
const ALIGNMENT: usize = 512;
const STAGING_BYTES: usize = 64 << 20;

/// The bytes that one or more ranks need on a GPU.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Needs {
    weights: usize,
    working: usize,
    cache: CacheCosts,
    /// The share of the GPU that they may take.
    utilization: f64,
}

impl Needs {
    pub fn of(job: &Job, outline: &Record, dtype: Dtype, working_bytes: usize) -> Self {
        Self {
            weights: outline.weight_buffers.iter().map(WeightBuffer::bytes).sum(),
            working: working_bytes + SPARE_BYTES,
            cache: job
                .cache_groups
                .costs(outline, |cache| cache.position_bytes(dtype)),
            utilization: job.options.gpu_memory_utilization,
        }
    }

    pub fn and(self, other: Self) -> Self {
        Self {
            weights: self.weights + other.weights,
            working: self.working + other.working,
            cache: self.cache.and(other.cache),
            utilization: self.utilization.max(other.utilization),
        }
    }

    pub fn capacity_that_fits(self, gpu: &Gpu, bounds: CapacityBounds) -> Result<CacheCapacity> {
        let allowed = (gpu.total_bytes()? as f64 * self.utilization) as usize;
        let (weights, working, free) = (self.weights, self.working, gpu.free_bytes()?.min(allowed));
        let left = free.checked_sub(weights + working);
        left.and_then(|left| bounds.within(left, &self.cache)).ok_or_else(|| {
            let [weights, cache, working, free] =
                [weights, self.cache.bytes(bounds.least), working, free].map(|bytes| HumanBytes(bytes as u64));
            Error::Device(format!(
                "the model does not fit in the memory of the {}: it needs {weights} of weights, \
                 {cache} of cache and {working} to work in, and {free} are free for it",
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

/// Room for the description of any step. Sequences may share pages, so each counts by itself.
fn step_bytes(job: &Job, program: &Program, capacity: CacheCapacity) -> usize {
    let shapes = Shapes {
        cache_groups: job.cache_groups.0.len(),
        ..Shapes::widest(program)
    };
    let (sequences, longest) = (
        job.options.step_limits(job.device).sequences,
        job.context.div_ceil(PAGE_TOKENS),
    );
    let listed = job
        .cache_groups
        .0
        .iter()
        .map(|group| sequences * group.pages(capacity).min(longest));
    (shapes.largest().layout().page_lists + listed.sum::<usize>().max(MAX_GATHERED_PAGES))
        * size_of::<u32>()
}

pub(crate) struct DeviceState {
    pub addresses: Addresses,
    pub capacity: CacheCapacity,
    pub staging: StepStaging,
    pub arena: Memory,
    /// As in [`Record::states`].
    pub state_lens: Vec<usize>,
    _owned: Vec<Memory>,
}

impl DeviceState {
    pub fn new(
        gpu: &Arc<Gpu>,
        (job, program): (&Job, &Program),
        outline: &Record,
        arena_bytes: usize,
        weights: &WeightSource,
        capacity: CacheCapacity,
        peers: PeerMemory,
    ) -> Result<Self> {
        let (dtype, groups, mut owned) = (program.dtype, &job.cache_groups, Vec::new());
        // The driver rounds each large allocation up to 2 MiB, which over a deep model's weights is a GiB.
        let mut allocate = |sizes: &[usize]| -> Result<Vec<Address>> {
            let memory = Memory::zeroed(gpu, sizes.iter().sum())?;
            let starts = sizes.iter().scan(memory.address, |next, &bytes| {
                Some(std::mem::replace(next, *next + bytes as u64))
            });
            owned.push(memory);
            Ok(starts.collect())
        };
        let aligned = |bytes: usize| bytes.next_multiple_of(ALIGNMENT);
        let step_bytes = step_bytes(job, program, capacity);
        let kept_bytes = |width| MAX_STEP_TOKENS * width * dtype.size();
        let partial_bytes = partial_results_bytes(gpu.card.target);
        let counter_bytes = gpu.card.target.multiprocessors.max(COUNTERS) * size_of::<u32>();
        let arena = Memory::zeroed(gpu, arena_bytes)?;
        let staging = StepStaging::new(gpu, step_bytes)?;
        let weight_sizes = outline.weight_buffers.iter().map(|it| aligned(it.bytes()));
        let cache_sizes = outline.caches.iter().flat_map(|&shape| {
            let pages = groups.of(shape).pages(capacity);
            page_bytes(shape, dtype).map(|bytes| aligned(pages * bytes))
        });
        let state_sizes = (outline.states.iter())
            .map(|len| (capacity.slots * len).next_multiple_of(STATE_ALIGNMENT) * size_of::<f32>());
        let addresses = Addresses {
            weight_buffers: allocate(&Vec::from_iter(weight_sizes))?,
            caches: allocate(&Vec::from_iter(cache_sizes))?.as_chunks().0.into(),
            cache_groups: outline
                .caches
                .iter()
                .map(|&shape| groups.index_of(shape))
                .collect(),
            arena: arena.address,
            step: allocate(&[step_bytes])?[0],
            states: allocate(&Vec::from_iter(state_sizes))?,
            hidden: allocate(&[outline.kept_width.map_or(0, kept_bytes)])?[0],
            partials: allocate(&[partial_bytes])?[0],
            counters: allocate(&[counter_bytes])?[0],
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
            state_lens: outline.states.clone(),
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

//! What every operation is lowered with: where things lie, the step's shape, and the chosen tactic.
//!
//! Widths and strides are compiled into a kernel. Nothing here needs a GPU.

mod arena;
mod candidates;
mod entries;
mod launch;
mod matcher;
mod peer_memory;
mod schedule;
mod shapes;
mod step;
mod tactics;

use crate::core::Result;
use crate::cuda::sys::{Address, DeviceSlice, Dimension, Target, TensorMap};
use crate::graph::ops::Op;
use crate::graph::{BufferId, CacheId, Matrix, Record};

pub(crate) use self::entries::{AttentionWork, SamplingParams, SequenceRows, Tile};
pub(crate) use self::launch::Launch;
pub(crate) use self::matcher::{Fusion, Matcher, fused};
pub(crate) use self::peer_memory::{HEAD_BYTES, PeerMemory};
pub(crate) use self::schedule::{Fork, Schedule};
pub(crate) use self::shapes::{MAX_GATHERED_PAGES, Shape, Shapes};
pub(crate) use self::step::{FOLLOWS, PagesLayout, SPARE_TILES, TILE_ROWS};
pub(crate) use self::tactics::{ChosenTactics, Kind, MixedTiling, Tactic, Tiling, TuningCandidate};

pub(super) const THREADS: usize = 256;
/// The threads that start a wgmma together.
pub(super) const WARPGROUP_THREADS: usize = 128;
/// Elements that a thread reads at once, where every row starts on a multiple of them.
pub(crate) const VECTOR_LANES: usize = 8;
/// Kept free of a block's shared memory for the small arrays that kernels declare themselves.
pub(super) const STATIC_SHARED_BYTES: usize = 4096;

/// The most tokens whose matmuls are GEMVs: the width of a tensor-core fragment.
pub(crate) const GEMV_TOKENS: usize = 8;
/// The workspace has at least this many counters, and one for each SM.
pub(crate) const COUNTERS: usize = 4096;

/// How an operation runs on the GPU, or several that are fused. No default could give a wrong result.
pub(crate) trait Lower {
    /// With the tactic that `cx` has.
    fn lower(&self, cx: &Lowering) -> Result<Vec<Launch>>;
    /// Its other tactics, if it has any.
    fn candidate(&self, cx: &Lowering) -> Option<TuningCandidate>;
    fn resource(&self) -> Resource;

    /// Results that never leave the kernel, and so need no place in the arena.
    fn unstored(&self) -> Vec<BufferId> {
        Vec::new()
    }
}

impl<T: Lower> Lower for &T {
    fn lower(&self, cx: &Lowering) -> Result<Vec<Launch>> {
        T::lower(self, cx)
    }

    fn candidate(&self, cx: &Lowering) -> Option<TuningCandidate> {
        T::candidate(self, cx)
    }

    fn resource(&self) -> Resource {
        T::resource(self)
    }

    fn unstored(&self) -> Vec<BufferId> {
        T::unstored(self)
    }
}

/// What kernels use beside their operations' buffers and effects. It decides what may run beside them.
#[derive(Clone, Copy)]
pub(crate) enum Resource {
    None,
    /// The one set of counters and partial results.
    Workspace,
    /// The arena or an upload puts the result in place, so there is usually no launch.
    Placement,
    PeerSlot(PeerSlot),
}

/// One of the two slots of [`PeerMemory`], which one-shot collectives use in turn.
#[derive(Clone, Copy)]
pub(crate) struct PeerSlot {
    pub index: usize,
    /// The collective's input, if what gives it writes straight into the slot. If not, it is copied there.
    pub input: Option<Matrix>,
    /// A sum that is never stored, since its reader adds up the ranks' slots.
    pub sum: Option<BufferId>,
}

/// Neighbouring operations that run as one.
pub(crate) struct Group<'a> {
    pub ops: &'a [Op],
    pub kernels: Box<dyn Lower + 'a>,
}

/// Where the back end keeps things.
#[derive(Default)]
pub(crate) struct Addresses {
    pub weight_buffers: Vec<Address>,
    /// Keys and values.
    pub caches: Vec<[Address; 2]>,
    /// The cache group of each.
    pub cache_groups: Vec<usize>,
    pub arena: Address,
    pub step: Address,
    /// Of each convolution and scan, slot by slot.
    pub states: Vec<Address>,
    /// What a step keeps for a draft.
    pub hidden: Address,
    /// For merging the splits of attention.
    pub partials: Address,
    pub counters: Address,
    pub peers: PeerMemory,
}

#[derive(Clone, Copy)]
pub(crate) struct Lowering<'a> {
    pub record: &'a Record,
    pub shape: Shape,
    pub target: Target,
    pub schedule: &'a Schedule<'a>,
    pub addresses: &'a Addresses,
    pub tp_rank: usize,
    /// In a step that is profiled, where the times go; see `profile.rs`.
    pub stamps: Option<Address>,
    /// Of the group that is being lowered.
    pub tactic: Tactic,
}

impl Lowering<'_> {
    pub fn slice(&self, matrix: Matrix) -> DeviceSlice {
        DeviceSlice {
            address: self.address(matrix),
            len: matrix.elements(),
            dtype: self.record.dtype(matrix),
        }
    }

    pub fn address(&self, matrix: Matrix) -> Address {
        self.buffer(matrix.buffer) + (matrix.offset * self.record.dtype(matrix).size()) as u64
    }

    /// For copying boxes of so many rows.
    pub fn map(&self, matrix: Matrix, in_box: usize) -> TensorMap {
        let (size, stride) = (matrix.rows, matrix.pitch);
        TensorMap {
            address: self.address(matrix),
            width: matrix.width,
            dimensions: vec![Dimension {
                size,
                stride,
                in_box,
            }],
        }
    }

    pub fn buffer(&self, buffer: BufferId) -> Address {
        match self.schedule.arena.slots[buffer] {
            Some(slot) => self.addresses.peers.slot(slot),
            None => self.addresses.arena + self.schedule.arena.offsets[buffer] as u64,
        }
    }

    /// Where the step's description has the lists for a cache.
    pub fn pages_of(&self, cache: Option<CacheId>) -> PagesLayout {
        self.shape
            .pages_layout(cache.map_or(0, |cache| self.addresses.cache_groups[cache]))
    }

    /// A list in the step's description.
    pub fn step(&self, word: usize) -> Address {
        self.addresses.step + (word * size_of::<u32>()) as u64
    }
}

/// How many elements can be read at once, given every offset, pitch and width involved.
pub(super) fn lanes(counts: impl IntoIterator<Item = usize>) -> usize {
    if counts.into_iter().all(|count| count % VECTOR_LANES == 0) {
        VECTOR_LANES
    } else {
        1
    }
}

/// The rows that a warpgroup multiplies. Up to this many tokens, a GEMM is bound by reading its weights.
pub(crate) const WARPGROUP_ROWS: usize = 64;

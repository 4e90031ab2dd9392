//! One step of one rank, as a list of operations. Generated code writes it; back ends replay it.
//!
//! Every buffer is written once, by one operation, so a back end is free to assign memory and to
//! place a region in a neighbour's launch.

mod attention;
mod collectives;
mod kernel;
mod products;
mod recorder;
mod region;

pub use attention::{Attention, Cache};
pub use collectives::Stage;
pub use kernel::{Kernel, Output, Row};
pub use recorder::{Recorder, Tensor};
pub(crate) use region::{Operand, Region, Storage};

use crate::Dtype;
use crate::weights::Slab;

/// An index into [`Record::buffers`].
pub(crate) type BufferId = usize;
/// An index into [`Record::slabs`]. It is the same in every bucket.
pub(crate) type SlabId = usize;
/// An index into [`Record::caches`]. It is the same in every bucket.
pub(crate) type CacheId = usize;

/// The sizes that a record is made for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Bucket {
    pub tokens: usize,
    /// How many rows reach the head; `None` when all do.
    pub wanted: Option<usize>,
}

#[derive(Debug, Default)]
pub(crate) struct Record {
    /// Operations on no rows are left out.
    pub ops: Vec<Op>,
    pub buffers: Vec<Buffer>,
    pub slabs: Vec<Slab>,
    pub caches: Vec<CacheShape>,
    /// `[wanted rows, vocabulary]`, dense and in f32, on every rank of the last stage.
    pub logits: Option<Matrix>,
    /// Token ids must be below this; `None` on a rank that embeds none.
    pub vocabulary: Option<usize>,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Buffer {
    pub len: usize,
    pub dtype: Dtype,
}

/// Rows in a buffer. All counts are in elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Matrix {
    pub buffer: BufferId,
    pub offset: usize,
    pub rows: usize,
    pub width: usize,
    /// From one row to the next.
    pub pitch: usize,
}

/// The keys, and likewise the values, that one attention keeps for a token.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct CacheShape {
    pub heads: usize,
    pub head_width: usize,
}

/// Turns each pair of a head by the token's position times the pair's frequency.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Rotary {
    /// One for each pair, so half as many as a head is wide.
    pub frequencies: Vec<f32>,
    /// Multiplies cosine and sine.
    pub magnitude: f32,
    /// Pairs are neighbours, instead of half a head apart.
    pub interleaved: bool,
}

/// Every `out` is a whole, dense buffer. The inputs of products and of attention have the run's
/// type; the `out` of a product is f32 where it is the logits.
#[derive(Clone, Debug)]
pub(crate) enum Op {
    /// Row `id - first_id` of the table for each token, or zeros if another rank holds that row.
    Embed {
        table: SlabId,
        first_id: usize,
        out: Matrix,
    },
    Product(Product),
    Fused(Region),
    Rotate(Rotation),
    Store(Store),
    Attend(Attend),
    /// The wanted rows. `out` has the type of `x`.
    Select {
        x: Matrix,
        out: Matrix,
    },
    /// The sum over the stage's ranks. `out` has the type of `x`.
    AllReduce {
        x: Matrix,
        out: Matrix,
    },
    /// The rows of the stage's ranks, side by side. `out` has the type of `x`.
    AllGather {
        x: Matrix,
        out: Matrix,
    },
    /// To the rank with the same share in the next stage.
    Send(Vec<Matrix>),
    Receive(Vec<Matrix>),
}

/// `out = x * weight^T + bias`. Merged layers lie side by side in `out`, as in the slab's parts.
#[derive(Clone, Debug)]
pub(crate) struct Product {
    pub x: Matrix,
    pub weight: SlabId,
    pub bias: Option<SlabId>,
    pub out: Matrix,
}

#[derive(Clone, Debug)]
pub(crate) struct Rotation {
    pub x: Matrix,
    pub rotary: Rotary,
    pub out: Matrix,
}

/// Writes each token's key and value to its place in the cache.
#[derive(Clone, Debug)]
pub(crate) struct Store {
    pub cache: CacheId,
    pub k: Matrix,
    pub v: Matrix,
    /// The queries' rotation. The keys get the same on their way to the cache.
    pub rotation: Option<Rotation>,
}

/// Causal attention over the cache. Runs of consecutive query heads share a key head.
#[derive(Clone, Debug)]
pub(crate) struct Attend {
    pub q: Matrix,
    pub cache: CacheId,
    pub scale: f32,
    /// How many positions a token sees, its own included.
    pub window: Option<usize>,
    /// Scaled scores become `cap * tanh(score / cap)`.
    pub soft_cap: Option<f32>,
    pub out: Matrix,
}

impl Op {
    pub fn reads(&self) -> Vec<BufferId> {
        let matrices = match self {
            Self::Fused(region) => {
                return region.inputs.iter().filter_map(Operand::buffer).collect();
            }
            Self::Embed { .. } | Self::Receive(_) => vec![],
            Self::Product(Product { x, .. })
            | Self::Rotate(Rotation { x, .. })
            | Self::Attend(Attend { q: x, .. })
            | Self::Select { x, .. }
            | Self::AllReduce { x, .. }
            | Self::AllGather { x, .. } => vec![*x],
            Self::Store(Store { k, v, rotation, .. }) => rotation
                .iter()
                .map(|rotation| rotation.x)
                .chain([*k, *v])
                .collect(),
            Self::Send(matrices) => matrices.clone(),
        };
        matrices.iter().map(|matrix| matrix.buffer).collect()
    }

    pub fn writes(&self) -> Vec<BufferId> {
        match self {
            Self::Fused(region) => region.outputs.iter().filter_map(Operand::buffer).collect(),
            Self::Embed { out, .. }
            | Self::Product(Product { out, .. })
            | Self::Rotate(Rotation { out, .. })
            | Self::Attend(Attend { out, .. })
            | Self::Select { out, .. }
            | Self::AllReduce { out, .. }
            | Self::AllGather { out, .. } => vec![out.buffer],
            Self::Store(store) => store.rotation.iter().map(|q| q.out.buffer).collect(),
            Self::Send(_) => vec![],
            Self::Receive(matrices) => matrices.iter().map(|matrix| matrix.buffer).collect(),
        }
    }
}

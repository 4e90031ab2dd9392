//! One step of one rank, as a list of operations. Generated code writes it; back ends replay it.
//!
//! Every buffer is written once, by one operation, so a back end is free to assign memory and to
//! place a region in a neighbour's launch.

mod attention;
mod boundary;
mod by_hand;
mod collectives;
mod custom;
mod kernel;
mod products;
mod recorder;
mod region;
mod terms;
mod trace;

pub use attention::{Attention, Cache};
pub use boundary::Stage;
pub(crate) use custom::Custom;
pub use custom::{CustomCall, CustomKernel, CustomOperands};
pub use kernel::{Kernel, Output, Row};
pub use recorder::{Recorder, Tensor};
pub(crate) use region::{Operand, Region, Storage};
pub(crate) use trace::{Tap, TapPlace};

use std::ops::Range;

use crate::Dtype;
use crate::weights::Slab;

/// An index into [`Record::buffers`].
pub(crate) type BufferId = usize;
/// An index into [`Record::slabs`]. It is the same in every bucket.
pub(crate) type SlabId = usize;
/// An index into [`Record::caches`]. It is the same in every bucket.
pub(crate) type CacheId = usize;

/// The sizes that a record is made for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Bucket {
    pub tokens: usize,
    /// How many rows reach the head; `None` when all do.
    pub wanted: Option<usize>,
    /// Whether a draw needs a whole row of logits on one rank.
    pub gathers: bool,
    /// Whether to keep [`Record::taps`].
    pub traced: bool,
}

#[derive(Debug, Default)]
pub(crate) struct Record {
    /// Operations on no rows are left out.
    pub ops: Vec<Op>,
    pub buffers: Vec<Buffer>,
    pub slabs: Vec<Slab>,
    pub caches: Vec<CacheShape>,
    /// Only the last stage has them.
    pub logits: Option<Logits>,
    pub taps: Vec<Tap>,
    /// The stage's iterations of the `@pipeline` loop, if the model has one.
    pub layers: Option<Range<usize>>,
    /// Token ids must be below this; `None` on a rank that embeds none.
    pub vocabulary: Option<usize>,
    /// Positions must be below this, where they are embedded.
    pub context: Option<usize>,
}

/// A rank's run of the vocabulary, for each wanted row.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Logits {
    /// Dense, and in f32.
    pub rows: Matrix,
    pub first_id: usize,
    /// Whether other ranks hold other runs.
    pub split: bool,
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
    pub head_width: usize,
    /// One for each pair. The pairs fill the start of a head, and the rest of it stays as it is.
    pub frequencies: Vec<f32>,
    /// Multiplies cosine and sine.
    pub magnitude: f32,
    /// Pairs are neighbours, instead of half the turned width apart.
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
        /// If present, a token's position plus this stands for its id.
        position_offset: Option<usize>,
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
    Custom(Custom),
    Arrange(Arrange),
    Exchange(Exchange),
}

/// Lays pieces into the columns of `out`, and fills the rest with zeros.
#[derive(Clone, Debug)]
pub(crate) struct Arrange {
    /// Each with its first column, in order and not overlapping. They have the rows and the type
    /// of `out`.
    pub pieces: Vec<(usize, Matrix)>,
    pub out: Matrix,
}

/// What crosses between ranks. Each matrix counts as one flat run of elements, of the same length
/// and type on every rank that takes part.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Exchange<M = Matrix> {
    /// The sum over the stage's ranks.
    AllReduce {
        x: M,
        out: M,
    },
    /// The runs of the stage's ranks, one after another.
    AllGather {
        x: M,
        out: M,
    },
    /// This rank's one of `tp` equal pieces of the sum.
    ReduceScatter {
        x: M,
        out: M,
    },
    /// To the rank with the same share in the next stage.
    Send(M),
    Receive(M),
}

/// `out = x * weight^T + bias`. Merged layers lie side by side in `out`, as in the slab's parts.
#[derive(Clone, Debug)]
pub(crate) struct Product {
    pub x: Matrix,
    pub weight: SlabId,
    pub bias: Option<SlabId>,
    /// The columns of `x`, the rows of the weight and the columns of `out` each fall into this many
    /// equal runs, which are multiplied separately.
    pub batches: usize,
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
            Self::Custom(custom) => {
                return custom.inputs.iter().filter_map(Storage::buffer).collect();
            }
            Self::Embed { .. } => vec![],
            Self::Product(Product { x, .. })
            | Self::Rotate(Rotation { x, .. })
            | Self::Attend(Attend { q: x, .. })
            | Self::Select { x, .. } => vec![*x],
            Self::Store(Store { k, v, rotation, .. }) => rotation
                .iter()
                .map(|rotation| rotation.x)
                .chain([*k, *v])
                .collect(),
            Self::Arrange(arrange) => arrange.pieces.iter().map(|&(_, piece)| piece).collect(),
            Self::Exchange(exchange) => Vec::from_iter(exchange.input()),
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
            | Self::Arrange(Arrange { out, .. }) => vec![out.buffer],
            Self::Custom(custom) => custom.outputs.iter().map(|out| out.buffer).collect(),
            Self::Store(store) => store.rotation.iter().map(|q| q.out.buffer).collect(),
            Self::Exchange(exchange) => exchange.output().iter().map(|out| out.buffer).collect(),
        }
    }
}

impl Exchange {
    /// The same, with its input and its output in another form.
    pub fn map<M>(
        self,
        input: impl FnOnce(Matrix) -> M,
        output: impl FnOnce(Matrix) -> M,
    ) -> Exchange<M> {
        match self {
            Self::AllReduce { x, out } => Exchange::AllReduce {
                x: input(x),
                out: output(out),
            },
            Self::AllGather { x, out } => Exchange::AllGather {
                x: input(x),
                out: output(out),
            },
            Self::ReduceScatter { x, out } => Exchange::ReduceScatter {
                x: input(x),
                out: output(out),
            },
            Self::Send(x) => Exchange::Send(input(x)),
            Self::Receive(out) => Exchange::Receive(output(out)),
        }
    }

    pub fn input(self) -> Option<Matrix> {
        match self {
            Self::AllReduce { x, .. }
            | Self::AllGather { x, .. }
            | Self::ReduceScatter { x, .. }
            | Self::Send(x) => Some(x),
            Self::Receive(_) => None,
        }
    }

    pub fn output(self) -> Option<Matrix> {
        match self {
            Self::AllReduce { out, .. }
            | Self::AllGather { out, .. }
            | Self::ReduceScatter { out, .. }
            | Self::Receive(out) => Some(out),
            Self::Send(_) => None,
        }
    }
}

impl Logits {
    /// Whether the rank with this share reports them. Of ranks that hold the same, the first does.
    pub fn are_reported_by(&self, share: usize) -> bool {
        self.split || share == 0
    }
}

impl Matrix {
    pub fn elements(self) -> usize {
        self.rows * self.width
    }

    /// The elements of a matrix without gaps, as one row.
    pub fn flat(self) -> Self {
        Self {
            rows: 1,
            width: self.elements(),
            pitch: self.elements(),
            ..self
        }
    }
}

impl Record {
    /// Lets one rank of many run by itself: what it would get from the others is zeros.
    pub fn leave_out_exchanges(&mut self) {
        let stand_in = |op| {
            let Op::Exchange(exchange) = op else {
                return Some(op);
            };
            let out = exchange.output()?.flat();
            let own = exchange.input().map(|x| Matrix {
                width: x.elements().min(out.width),
                ..x.flat()
            });
            let pieces = Vec::from_iter(own.map(|own| (0, own)));
            Some(Op::Arrange(Arrange { pieces, out }))
        };
        self.ops = self.ops.drain(..).filter_map(stand_in).collect();
    }

    /// What the host reads after the step.
    pub fn results(&self) -> impl Iterator<Item = Matrix> {
        let logits = self.logits.iter().map(|logits| logits.rows);
        logits.chain(self.taps.iter().map(|tap| tap.rows))
    }

    /// How many operations read each buffer. The host counts as one more.
    pub fn readers(&self) -> Vec<usize> {
        let mut readers = vec![0; self.buffers.len()];
        for op in &self.ops {
            let mut reads = op.reads();
            reads.sort_unstable();
            reads.dedup();
            reads.into_iter().for_each(|buffer| readers[buffer] += 1);
        }
        self.results()
            .for_each(|result| readers[result.buffer] += 1);
        readers
    }

    /// A new dense buffer.
    pub fn allocate(&mut self, rows: usize, width: usize, dtype: Dtype) -> Matrix {
        let len = rows * width;
        self.buffers.push(Buffer { len, dtype });
        Matrix {
            buffer: self.buffers.len() - 1,
            offset: 0,
            rows,
            width,
            pitch: width,
        }
    }

    pub fn dtype(&self, matrix: Matrix) -> Dtype {
        self.buffers[matrix.buffer].dtype
    }
}

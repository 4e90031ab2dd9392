//! The operations of a record.

mod attention;
mod collective;
mod concat;
mod custom;
mod dense_attention;
mod draft;
mod input;
mod latent_attention;
mod matmul;
mod moe;
mod region;
mod selective_scan;

pub use self::attention::{Attention, Cache};
pub(crate) use self::custom::Custom;
pub use self::custom::{CustomCall, CustomKernel, CustomOperands, CustomTactic};
pub(crate) use self::dense_attention::{AllToAll, AttendAll, Turn, Turns};
pub(crate) use self::input::{Given, Port, hoist};
pub use self::moe::Routed;
pub(crate) use self::moe::Within;
pub(crate) use self::region::{Operand, Region, Storage};
pub(crate) use self::selective_scan::{Convolve, Scan};
use crate::core::mapping::Among;
use crate::graph::passes::{Coded, Quantize};
use crate::graph::record::{BufferId, CacheId, Matrix, SlabId};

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
/// type; the `out` of a product may be f32.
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
    Quantize(Quantize),
    /// Gives each token the experts whose `gates` are largest in magnitude.
    Dispatch {
        gates: Matrix,
        routing: Routing,
    },
    Experts(ExpertProduct),
    Fused(Region),
    Rotate(Rotation),
    Store(Store),
    Attend(Attend),
    /// Copies the step's pages out of a cache of one head, in the order of the step's page lists.
    Recall {
        cache: CacheId,
        keys: Matrix,
        values: Matrix,
    },
    AttendRecalled(AttendRecalled),
    Convolve(Convolve),
    Scan(Scan),
    /// Keeps a row of state for each token, until the next step.
    Keep(Matrix),
    /// The row of the last step's state that each token goes on from.
    Resume(Matrix),
    /// The wanted rows. `out` has the type of `x`.
    Select {
        x: Matrix,
        out: Matrix,
    },
    Custom(Custom),
    Arrange(Arrange),
    Exchange(Exchange),
    /// These come before all other operations.
    Given(Given),
    /// Whole buffers, one after the other. A back end may have had them written there.
    Stack {
        parts: Vec<BufferId>,
        out: BufferId,
    },
    Turn(Turn),
    AttendAll(AttendAll),
    AllToAll(AllToAll),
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
    /// The sum over the group's ranks.
    AllReduce {
        x: M,
        out: M,
    },
    /// The runs of the ranks, one after another.
    AllGather {
        among: Among,
        x: M,
        out: M,
    },
    /// This rank's piece of the sum, which has an equal one for each rank.
    ReduceScatter {
        among: Among,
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
    /// If present, what is read in place of `x`.
    pub coded: Option<Coded>,
    pub weight: SlabId,
    pub bias: Option<SlabId>,
    /// The columns of `x`, the rows of the weight and the columns of `out` each fall into this many
    /// equal runs, which are multiplied separately.
    pub batches: usize,
    pub out: Matrix,
}

/// Which expert has each *slot*. A token has a slot for each of its picks, side by side.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Routing {
    /// The gate of each slot, as `[tokens, picks]` in f32. It is 0 where this rank has nothing to add.
    pub weights: Matrix,
    /// Words for the back end's own lists: [`Self::order_words`] of them.
    pub order: Matrix,
    /// The length of the list, and the run of it that this rank holds.
    pub experts: usize,
    pub first: usize,
    pub held: usize,
}

/// A product whose `out` has a row for each slot, by the weights of that slot's expert. The rows
/// of slots with no weight are left as they are. `x` has a row for each slot or for each token, and
/// its rows start on 16 bytes and are as wide as the weight's pitch.
#[derive(Clone, Debug)]
pub(crate) struct ExpertProduct {
    pub product: Product,
    pub routing: Routing,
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
    /// For latent attention, the queries' other part, which meets the values.
    pub absorbed: Option<Matrix>,
    /// Half of the multiplications that a token needs for each position, with keys expanded.
    pub useful_width: usize,
    pub cache: CacheId,
    pub scale: f32,
    /// How many positions a token sees, its own included.
    pub window: Option<usize>,
    /// Scaled scores become `cap * tanh(score / cap)`.
    pub soft_cap: Option<f32>,
    pub out: Matrix,
}

/// Causal attention over keys and values that have a row for each recalled position. A query and a
/// key each have two parts, and all heads share the second part of the key.
#[derive(Clone, Debug)]
pub(crate) struct AttendRecalled {
    pub heads: usize,
    pub q: [Matrix; 2],
    pub k: [Matrix; 2],
    pub v: Matrix,
    pub scale: f32,
    pub out: Matrix,
}

impl Product {
    pub fn input(&self) -> BufferId {
        self.coded.map_or(self.x.buffer, |coded| coded.buffer)
    }
}

impl Routing {
    /// The fewest slots that a back end lists as one tile, unless they are an expert's last.
    pub const LEAST_TILE: usize = 8;

    /// Four for each tile, and two for each slot.
    pub fn order_words(slots: usize, held: usize) -> usize {
        4 * (held + slots / Self::LEAST_TILE) + 2 * slots
    }

    pub fn slots(self) -> usize {
        self.weights.elements()
    }

    /// Whether experts get more than a least tile each, if tokens pick evenly.
    pub fn is_crowded(self) -> bool {
        self.slots() > Self::LEAST_TILE * self.experts
    }

    /// How many slots fall to this rank, and how many of its experts get any, if tokens pick evenly.
    pub fn expected_load(self) -> (f64, f64) {
        let (tokens, held) = (self.weights.rows as f64, self.held as f64);
        let chance = self.weights.width as f64 / self.experts as f64;
        (
            tokens * chance * held,
            held * (1.0 - (1.0 - chance).powf(tokens)),
        )
    }
}

impl Op {
    pub fn reads(&self) -> Vec<BufferId> {
        let matrices = match self {
            Self::Fused(region) => {
                let mixed = region.mix.iter().flat_map(|mix| mix.reads());
                return region
                    .inputs
                    .iter()
                    .filter_map(Operand::buffer)
                    .chain(mixed)
                    .collect();
            }
            Self::Custom(custom) => {
                return custom.inputs.iter().filter_map(Storage::buffer).collect();
            }
            Self::Scan(op) => {
                let rows = [op.x, op.dt, op.b, op.c].map(|matrix| matrix.buffer);
                let weights = [op.a_log, op.d].map(|stored| stored.buffer());
                return rows
                    .into_iter()
                    .chain(weights.into_iter().flatten())
                    .collect();
            }
            Self::Stack { parts, .. } => return parts.clone(),
            Self::Product(product) => return vec![product.input()],
            Self::Experts(op) => return vec![op.product.input(), op.routing.order.buffer],
            Self::Embed { .. } | Self::Recall { .. } | Self::Resume(_) | Self::Given(_) => vec![],
            Self::Turn(op) => vec![op.x, op.cos, op.sin],
            Self::AttendAll(op) => vec![op.q, op.k, op.v],
            Self::AllToAll(op) => op.sends.clone(),

            Self::Attend(op) => [op.q].into_iter().chain(op.absorbed).collect(),
            Self::AttendRecalled(op) => [&op.q[..], &op.k, &[op.v]].concat(),
            Self::Quantize(Quantize { x, .. })
            | Self::Rotate(Rotation { x, .. })
            | Self::Dispatch { gates: x, .. }
            | Self::Convolve(Convolve { x, .. })
            | Self::Keep(x)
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
            | Self::AttendRecalled(AttendRecalled { out, .. })
            | Self::Convolve(Convolve { out, .. })
            | Self::Scan(Scan { out, .. })
            | Self::Given(Given { out, .. })
            | Self::Turn(Turn { out, .. })
            | Self::AttendAll(AttendAll { out, .. })
            | Self::Resume(out)
            | Self::Select { out, .. }
            | Self::Arrange(Arrange { out, .. }) => vec![out.buffer],
            Self::Dispatch { routing, .. } => vec![routing.weights.buffer, routing.order.buffer],
            Self::Experts(op) => vec![op.product.out.buffer],
            Self::Recall { keys, values, .. } => vec![keys.buffer, values.buffer],
            Self::Keep(_) => vec![],
            Self::Quantize(op) => vec![op.out.buffer],
            Self::Stack { out, .. } => vec![*out],
            Self::AllToAll(op) => {
                let mut buffers = Vec::from_iter(op.receives.iter().map(|run| run.buffer));
                buffers.dedup();
                buffers
            }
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
            Self::AllGather { among, x, out } => Exchange::AllGather {
                among,
                x: input(x),
                out: output(out),
            },
            Self::ReduceScatter { among, x, out } => Exchange::ReduceScatter {
                among,
                x: input(x),
                out: output(out),
            },
            Self::Send(x) => Exchange::Send(input(x)),
            Self::Receive(out) => Exchange::Receive(output(out)),
        }
    }

    /// `None` between stages.
    pub fn among(self) -> Option<Among> {
        match self {
            Self::AllReduce { .. } => Some(Among::Shares),
            Self::AllGather { among, .. } | Self::ReduceScatter { among, .. } => Some(among),
            Self::Send(_) | Self::Receive(_) => None,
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

//! Which expert has each token, and the operations that depend on that.

use super::matmul::Matmul;
use super::{Effect, Operation};
use crate::graph::{BufferId, Call, Cost, Matrix, Packing, Record, StepSize};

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

/// Gives each token the experts whose `gates` are largest in magnitude.
#[derive(Clone, Debug)]
pub(crate) struct Dispatch {
    pub gates: Matrix,
    pub routing: Routing,
}

impl Operation for Dispatch {
    fn reads(&self) -> Vec<BufferId> {
        vec![self.gates.buffer]
    }

    fn writes(&self) -> Vec<BufferId> {
        vec![self.routing.weights.buffer, self.routing.order.buffer]
    }

    fn effect(&self) -> Effect {
        Effect::None
    }

    fn cost(&self, _: &Record, _: StepSize) -> Cost {
        Cost::default()
    }

    fn calls(&self, _: &Record) -> Vec<Call> {
        vec![Call::named("dispatch")]
    }
}

/// A matmul whose `out` has a row for each slot, by the weights of that slot's expert. The rows
/// of slots with no weight are left as they are. `x` has a row for each slot or for each token, and
/// its rows start on 16 bytes and are as wide as the weight's pitch.
#[derive(Clone, Debug)]
pub(crate) struct GroupedMatmul {
    pub matmul: Matmul,
    pub routing: Routing,
}

impl Operation for GroupedMatmul {
    fn reads(&self) -> Vec<BufferId> {
        vec![self.matmul.input(), self.routing.order.buffer]
    }

    fn writes(&self) -> Vec<BufferId> {
        self.matmul.writes()
    }

    fn effect(&self) -> Effect {
        Effect::None
    }

    fn cost(&self, record: &Record, _: StepSize) -> Cost {
        let (slots, experts) = self.routing.expected_load();
        Cost {
            weights: vec![(self.matmul.weight, experts / self.routing.held as f64)],
            cache_bytes: 0.0,
            flops: slots * self.matmul.row_flops(record),
        }
    }

    fn calls(&self, record: &Record) -> Vec<Call> {
        vec![Call::Experts {
            layers: self.matmul.layers(record),
            quantized: Packing::of(&record.weight_buffers[self.matmul.weight]),
        }]
    }
}

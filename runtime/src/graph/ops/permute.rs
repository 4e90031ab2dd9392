//! Puts a matmul's input into the order of its weight's columns, which act-order has changed.

use super::routing::Routing;
use super::{Effect, Operation};
use crate::graph::{BufferId, Call, Cost, Matrix, Record, StepSize, WeightId};

/// With a routing, `out` has a row for each slot, in the order of that slot's expert.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Permute {
    pub x: Matrix,
    /// It is reordered; see [`Tiled`](crate::core::Tiled).
    pub weight: WeightId,
    pub routing: Option<Routing>,
    pub out: Matrix,
}

impl Operation for Permute {
    fn reads(&self) -> Vec<BufferId> {
        let order = self.routing.map(|routing| routing.order.buffer);
        [self.x.buffer].into_iter().chain(order).collect()
    }

    fn writes(&self) -> Vec<BufferId> {
        vec![self.out.buffer]
    }

    fn effect(&self) -> Effect {
        Effect::None
    }

    fn cost(&self, _: &Record, _: StepSize) -> Cost {
        Cost::default()
    }

    fn calls(&self, _: &Record) -> Vec<Call> {
        vec![Call::named("permute")]
    }
}

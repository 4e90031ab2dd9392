//! A matmul's input, in the order of its weight's columns.

use super::routing::ELSEWHERE;
use super::{Replay, Run};
use crate::core::Result;
use crate::cpu::buffers::Buffers;
use crate::graph::ops::Permute;

impl Run for Permute {
    fn run(&self, cx: &mut Replay, buffers: &Buffers, outputs: &mut [Vec<f32>]) -> Result<()> {
        let x = buffers.rows(self.x);
        for (row, out) in outputs[0].chunks_mut(self.out.width).enumerate() {
            let expert = self
                .routing
                .map_or(0.0, |routing| buffers.values(routing.order.buffer)[row]);
            if expert == ELSEWHERE {
                continue;
            }
            let values = x.row(row / (self.out.rows / x.rows));
            for (out, &column) in out
                .iter_mut()
                .zip(cx.weights[self.weight].order(expert as usize))
            {
                *out = usize::try_from(column).map_or(0.0, |column| values[column]);
            }
        }
        Ok(())
    }
}

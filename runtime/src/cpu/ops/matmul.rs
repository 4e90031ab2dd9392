//! Linear layers and batched matmuls.

use super::quantize::with_input;
use super::{Replay, Run};
use crate::core::Result;
use crate::cpu::buffers::Buffers;
use crate::cpu::gemm::matmul;
use crate::graph::ops::Matmul;

impl Run for Matmul {
    fn run(&self, cx: &mut Replay, buffers: &Buffers, outputs: &mut [Vec<f32>]) -> Result<()> {
        let bias = self.bias.map(|bias| cx.weights[bias].as_f32());
        let (weights, dtype) = (&cx.weights[self.weight], cx.record.dtype(self.out));
        with_input(self, buffers, |x, scales| {
            matmul(
                (x, scales),
                (weights, 0..weights.rows()),
                bias,
                self.batches,
                dtype,
                &mut outputs[0],
            )
        });
        Ok(())
    }
}

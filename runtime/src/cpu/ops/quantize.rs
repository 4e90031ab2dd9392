//! The inputs of packed matmuls. A buffer of words holds the same bytes as on a GPU.

use super::{Replay, Run};
use crate::core::{Format, Result, round_to_nvfp4};
use crate::cpu::buffers::{Buffers, Rows};
use crate::cpu::lanes::round;
use crate::graph::ops::{Matmul, QuantizeInput, QuantizedInput};

impl Run for QuantizeInput {
    fn run(&self, cx: &mut Replay, buffers: &Buffers, outputs: &mut [Vec<f32>]) -> Result<()> {
        let x = buffers.rows(self.x);
        let scale = self.scale.and_then(|id| cx.weights[id].input_scale());
        let out = &mut outputs[0];
        for row in 0..x.rows {
            match self.out {
                QuantizedInput::Fp8(rows) => {
                    rows.packed
                        .quantize(x.row(row), scale, row, bytemuck::cast_slice_mut(out))
                }
                QuantizedInput::Nvfp4(_) => {
                    let out = &mut out[row * x.width..][..x.width];
                    out.copy_from_slice(x.row(row));
                    for block in out.chunks_mut(Format::NVFP4.block_columns()) {
                        round_to_nvfp4(block, scale.unwrap_or(1.0));
                    }
                    round(out, cx.dtype);
                }
            }
        }
        Ok(())
    }
}

/// Runs `multiply` on a matmul's rows, and on their scales if they are quantised.
pub(super) fn with_input(matmul: &Matmul, buffers: &Buffers, multiply: impl FnOnce(Rows, &[f32])) {
    let Some(quantized) = matmul.quantized else {
        return multiply(buffers.rows(matmul.x), &[]);
    };
    let (packed, bytes) = (
        quantized.packed,
        bytemuck::cast_slice(buffers.values(quantized.buffer)),
    );
    let (rows, width) = (packed.rows, packed.width);
    let mut values = vec![0.0; rows * width];
    for (row, out) in values.chunks_mut(width).enumerate() {
        packed.widen(bytes, row, out);
    }
    let scales = Vec::from_iter((0..rows).map(|row| packed.row_scale(bytes, row)));
    multiply(
        Rows {
            values: &values,
            rows,
            width,
            pitch: width,
        },
        &scales,
    );
}

//! The inputs of packed products. A buffer of words holds the same bytes as on a GPU.

use super::buffers::{Buffers, Rows};
use super::weights::Weights;
use crate::graph::ops::Product;
use crate::graph::passes::Quantize;

pub(super) fn quantize(op: &Quantize, buffers: &Buffers, weights: &[Weights], out: &mut [f32]) {
    let (x, scale) = (
        buffers.rows(op.x),
        op.scale.and_then(|slab| weights[slab].input_scale()),
    );
    for row in 0..x.rows {
        op.out
            .packed
            .quantize(x.row(row), scale, row, bytemuck::cast_slice_mut(out));
    }
}

/// Runs `multiply` on a product's rows, and on their scales if they are quantised.
pub(super) fn with_input(
    product: &Product,
    buffers: &Buffers,
    multiply: impl FnOnce(Rows, &[f32]),
) {
    let Some(coded) = product.coded else {
        return multiply(buffers.rows(product.x), &[]);
    };
    let (packed, bytes) = (
        coded.packed,
        bytemuck::cast_slice(buffers.values(coded.buffer)),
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

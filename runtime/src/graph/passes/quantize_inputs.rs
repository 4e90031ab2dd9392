//! Quantises the inputs of packed matmuls, each right after what writes it, where a back end can
//! make one launch of the two.

use super::Context;
use crate::checkpoint::InputScale;
use crate::core::{Dtype, Packed};
use crate::graph::Record;
use crate::graph::ops::{GroupedMatmul, Matmul, Op, QuantizeInput, QuantizedRows, Routing};
use crate::graph::quantization::Quantization;

pub(super) fn run(
    record: &mut Record,
    Context {
        dtype,
        quantization,
        ..
    }: &Context,
) {
    if *dtype == Dtype::F32 || quantization.format().is_none() {
        return;
    }
    let mut ops = std::mem::take(&mut record.ops);
    // By the buffer that they read.
    let mut added: Vec<Vec<QuantizeInput>> = vec![Vec::new(); record.buffers.len()];
    for op in &mut ops {
        let (matmul, has_many_rows) = match op {
            Op::Matmul(matmul) => {
                let has_many_rows = matmul.x.rows > Routing::LEAST_TILE;
                (matmul, has_many_rows)
            }
            Op::Experts(GroupedMatmul { matmul, routing }) => (matmul, routing.is_crowded()),
            _ => continue,
        };
        matmul.quantized = input_of(
            matmul,
            has_many_rows,
            quantization,
            record,
            &mut added[matmul.x.buffer],
        );
    }
    let mut due = Vec::new();
    for op in ops {
        // What is given comes before all else.
        if !matches!(op, Op::HostInput(_)) {
            record.ops.append(&mut due);
        }
        due.extend(
            op.writes()
                .into_iter()
                .flat_map(|buffer| &added[buffer])
                .copied()
                .map(Op::Quantize),
        );
        record.ops.push(op);
    }
}

fn input_of(
    matmul: &Matmul,
    has_many_rows: bool,
    quantization: &Quantization,
    record: &mut Record,
    added: &mut Vec<QuantizeInput>,
) -> Option<QuantizedRows> {
    let (x, quantized) = (matmul.x, record.weight_buffers[matmul.weight].quantized?);
    let (format, inputs) = (quantized.packed?.format, quantized.inputs?);
    if !quantization.quantizes_input(format, has_many_rows) {
        return None;
    }
    let scale = (inputs == InputScale::Static).then_some(matmul.weight);
    if let Some(same) = added.iter().find(|op| (op.x, op.scale) == (x, scale)) {
        return Some(same.out);
    }
    let packed = Packed::of_tokens(format, x.rows, x.width);
    let buffer = record
        .allocate(1, packed.bytes() / size_of::<f32>(), Dtype::F32)
        .buffer;
    let out = QuantizedRows { buffer, packed };
    added.push(QuantizeInput { x, scale, out });
    Some(out)
}

//! Quantises the inputs of packed matmuls, each right after what writes it, where a back end can
//! make one launch of the two.

use super::Context;
use crate::checkpoint::InputScale;
use crate::core::{Dtype, Layout, Packed};
use crate::graph::Record;
use crate::graph::ops::{
    GroupedMatmul, Matmul, Op, QuantizeInput, QuantizedInput, QuantizedRows, Routing,
};
use crate::graph::quantization::Quantization;

pub(super) fn run(
    record: &mut Record,
    Context {
        dtype,
        quantization,
        ..
    }: &Context,
) {
    if *dtype == Dtype::F32 || quantization.scheme().is_none() {
        return;
    }
    let mut ops = std::mem::take(&mut record.ops);
    // By the buffer that they read.
    let mut added: Vec<Vec<QuantizeInput>> = vec![Vec::new(); record.buffers.len()];
    for op in &mut ops {
        let (tokens, matmul) = match op {
            Op::Matmul(matmul) => (matmul.x.rows, matmul),
            Op::Experts(GroupedMatmul { matmul, routing }) => (routing.weights.rows, matmul),
            _ => continue,
        };
        let added = &mut added[matmul.x.buffer];
        match input_of(
            matmul,
            tokens > Routing::LEAST_TILE,
            quantization,
            record,
            added,
        ) {
            Some(QuantizedInput::Fp8(rows)) => matmul.quantized = Some(rows),
            Some(QuantizedInput::Nvfp4(rows)) => matmul.x = rows,
            None => {}
        }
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
) -> Option<QuantizedInput> {
    let (x, quantized) = (matmul.x, record.weight_buffers[matmul.weight].quantized?);
    let (layout, format, inputs) = (
        quantized.layout?,
        quantized.scheme.format,
        quantized.scheme.inputs?,
    );
    if !quantization.quantizes_input(format, has_many_rows) {
        return None;
    }
    let scale = (inputs == InputScale::Static).then_some(matmul.weight);
    if let Some(same) = added
        .iter()
        .find(|op| (op.x, op.scale, op.out.format()) == (x, scale, format))
    {
        return Some(same.out);
    }
    let out = match layout {
        Layout::Packed(_) => {
            let packed = Packed::of_tokens(format, x.rows, x.width);
            let buffer = record
                .allocate(1, packed.bytes() / size_of::<f32>(), Dtype::F32)
                .buffer;
            QuantizedInput::Fp8(QuantizedRows { buffer, packed })
        }
        Layout::Tiled(tiled) => {
            QuantizedInput::Nvfp4(record.allocate(x.rows, x.width, tiled.dtype))
        }
    };
    added.push(QuantizeInput { x, scale, out });
    Some(out)
}

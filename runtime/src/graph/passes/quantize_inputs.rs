//! Quantises the inputs of packed products, each right after what writes it, where a back end can
//! make one launch of the two.

use crate::checkpoint::InputScale;
use crate::core::{Dtype, Packed};
use crate::graph::ops::{ExpertProduct, Op, Product, Routing};
use crate::graph::quantization::Quantization;
use crate::graph::record::{BufferId, Matrix, Record, SlabId};

/// Quantised tokens, in a whole buffer of words.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Coded {
    pub buffer: BufferId,
    pub packed: Packed,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Quantize {
    /// It is aligned.
    pub x: Matrix,
    /// The packed slab whose first matrix has the scale, if that is static.
    pub scale: Option<SlabId>,
    pub out: Coded,
}

pub(crate) fn insert(record: &mut Record, quantization: &Quantization) {
    if quantization.format().is_none() {
        return;
    }
    let mut ops = std::mem::take(&mut record.ops);
    // By the buffer that they read.
    let mut added: Vec<Vec<Quantize>> = vec![Vec::new(); record.buffers.len()];
    for op in &mut ops {
        let (product, has_many_rows) = match op {
            Op::Product(product) => {
                let has_many_rows = product.x.rows > Routing::LEAST_TILE;
                (product, has_many_rows)
            }
            Op::Experts(ExpertProduct { product, routing }) => (product, routing.is_crowded()),
            _ => continue,
        };
        product.coded = input_of(
            product,
            has_many_rows,
            quantization,
            record,
            &mut added[product.x.buffer],
        );
    }
    let mut due = Vec::new();
    for op in ops {
        // What is given comes before all else.
        if !matches!(op, Op::Given(_)) {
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
    product: &Product,
    has_many_rows: bool,
    quantization: &Quantization,
    record: &mut Record,
    added: &mut Vec<Quantize>,
) -> Option<Coded> {
    let (x, quantized) = (product.x, record.slabs[product.weight].quantized?);
    let (format, inputs) = (quantized.packed?.format, quantized.inputs?);
    if !quantization.quantizes_input(format, has_many_rows) {
        return None;
    }
    let scale = (inputs == InputScale::Static).then_some(product.weight);
    if let Some(same) = added.iter().find(|op| (op.x, op.scale) == (x, scale)) {
        return Some(same.out);
    }
    let packed = Packed::of_tokens(format, x.rows, x.width);
    let buffer = record
        .allocate(1, packed.bytes() / size_of::<f32>(), Dtype::F32)
        .buffer;
    let out = Coded { buffer, packed };
    added.push(Quantize { x, scale, out });
    Some(out)
}

//! Moves the GEMVs of a dense model, such as adaLN's, up to the attention before them, if they need nothing
//! from there on. A back end can then run them on the SMs that its last wave leaves idle.

use super::Context;
use crate::graph::Record;
use crate::graph::ops::{Keys, Op};

pub(super) fn run(record: &mut Record, _: &Context) {
    let mut ops = Vec::with_capacity(record.ops.len());
    // What comes after the last attention, and stays there.
    let mut later: Option<Vec<Op>> = None;
    let mut is_late = vec![false; record.buffers.len()];
    for op in record.ops.drain(..) {
        let is_attention = matches!(&op, Op::Attend(it) if matches!(it.keys, Keys::Dense(_)));
        if is_attention {
            ops.extend(later.replace(Vec::new()).into_iter().flatten());
            is_late.fill(false);
        }
        let stays = !has_one_row(&op) || op.reads().into_iter().any(|buffer| is_late[buffer]);
        for buffer in op.writes() {
            is_late[buffer] = stays;
        }
        match &mut later {
            Some(later) if stays && !is_attention => later.push(op),
            _ => ops.push(op),
        }
    }
    ops.extend(later.into_iter().flatten());
    record.ops = ops;
}

fn has_one_row(op: &Op) -> bool {
    match op {
        Op::Matmul(matmul) => matmul.x.rows == 1,
        Op::Fused(region) => region.rows() == 1,
        _ => false,
    }
}

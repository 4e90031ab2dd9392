//! Moves the GEMVs of a dense model, such as adaLN's, up to the attention before them, if they need nothing
//! from there on. A back end can then run them on the SMs that its last wave leaves idle.

use super::Context;
use crate::graph::Record;
use crate::graph::ops::{Keys, Op};

pub(super) fn run(record: &mut Record, _: &Context) {
    let Some(first) = record.ops.iter().position(is_dense_attention) else {
        return;
    };
    // What comes after the last attention, and stays there.
    let mut later = Vec::new();
    let mut is_late = vec![false; record.buffers.len()];
    for op in record.ops.split_off(first) {
        let is_attention = is_dense_attention(&op);
        if is_attention {
            record.ops.append(&mut later);
            is_late.fill(false);
        }
        let stays = !has_one_row(&op) || op.reads().into_iter().any(|buffer| is_late[buffer]);
        for buffer in op.writes() {
            is_late[buffer] = stays;
        }
        match stays && !is_attention {
            true => later.push(op),
            false => record.ops.push(op),
        }
    }
    record.ops.append(&mut later);
}

fn is_dense_attention(op: &Op) -> bool {
    matches!(op, Op::Attend(attend) if matches!(attend.keys, Keys::Dense(_)))
}

fn has_one_row(op: &Op) -> bool {
    match op {
        Op::Matmul(matmul) => matmul.x.rows == 1,
        Op::Fused(region) => region.rows() == 1,
        _ => false,
    }
}

//! Attention in which each query sees every key.

use faer::linalg::matmul::matmul;
use faer::{Accum, MatMut, MatRef, Par};
use rayon::prelude::*;

use super::buffers::Rows;
use super::lanes::round;
use super::softmax::{QUERIES, RunningSoftmax, transposed};
use super::tiles::{self, Tile};
use crate::Dtype;
use crate::record::AttendAll;

/// As many as keep a tile's scores in the nearest cache.
const KEYS: usize = 64;

pub(super) fn attend(op: &AttendAll, inputs: [Rows; 3], dtype: Dtype, out: &mut [f32]) {
    let group_width = op.q.width / op.key_heads();
    let height = (QUERIES * op.head_width / group_width).max(1);
    let tiles = tiles::cut(out, op.q.width, height, group_width);
    tiles.into_par_iter().for_each(|mut tile| {
        attend_tile(op, inputs, &mut tile);
        tile.rows.into_iter().for_each(|row| round(row, dtype));
    });
}

fn attend_tile(op: &AttendAll, [q, k, v]: [Rows; 3], tile: &mut Tile) {
    let (head, width) = (tile.first_column / tile.width(), op.head_width);
    let queries = transposed(q, tile, tile.width() / width, width);
    let count = queries.len() / width;
    let queries = MatRef::from_column_major_slice(&queries, count, width);
    let (mut softmax, mut scores) = (RunningSoftmax::new(count, width), vec![0.0; KEYS * count]);
    for first in (0..k.rows).step_by(KEYS) {
        let len = KEYS.min(k.rows - first);
        let [keys, values] = [k, v].map(|rows| {
            rows.as_faer()
                .submatrix(first, head * op.head_pitch(), len, width)
        });
        let scores = &mut scores[..len * count];
        let product = MatMut::from_column_major_slice_mut(scores, count, len);
        matmul(
            product,
            Accum::Replace,
            queries,
            keys.transpose(),
            op.scale,
            Par::Seq,
        );
        softmax.add(scores, values);
    }
    softmax.finish(tile);
}

//! Attention in which each query sees every key.

use rayon::prelude::*;

use super::buffers::Rows;
use super::lanes::round;
use super::sgemm::add_product;
use super::softmax::{QUERIES, RunningSoftmax, transposed};
use super::tiles::{self, Tile};
use crate::core::Dtype;
use crate::graph::ops::AttendAll;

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
    let queries = transposed(q, tile, tile.width() / width, width, op.scale);
    let count = queries.len() / width;
    let (mut softmax, mut scores) = (RunningSoftmax::new(count, width), vec![0.0; KEYS * count]);
    for first in (0..k.rows).step_by(KEYS) {
        let len = KEYS.min(k.rows - first);
        let [keys, values] = [k, v].map(|rows| {
            rows.skip(first)
                .take(len)
                .columns(head * op.head_pitch(), width)
        });
        let scores = &mut scores[..len * count];
        scores.fill(0.0);
        add_product(keys.into(), &queries, scores);
        softmax.add(scores, values);
    }
    softmax.finish(tile);
}

//! Rotary positions.

use rayon::prelude::*;

use super::buffers::Rows;
use super::lanes::{round, vectorized};
use crate::core::Dtype;
use crate::graph::ops::{Rotary, Turn};

/// The fewest tokens that are worth handing to another thread.
const TASK_TOKENS: usize = 32;

/// The turn of each pair for each token of a step. Layers with equal settings share one.
pub(super) struct Turns {
    pub rotary: Rotary,
    cos: Vec<f32>,
    sin: Vec<f32>,
}

impl Turns {
    pub fn new(rotary: &Rotary, positions: impl Iterator<Item = usize>) -> Self {
        let angles =
            positions.flat_map(|at| rotary.frequencies.iter().map(move |rate| at as f32 * rate));
        let scaled = |angle: f32| {
            (
                angle.cos() * rotary.magnitude,
                angle.sin() * rotary.magnitude,
            )
        };
        let (cos, sin) = angles.map(scaled).unzip();
        Self {
            rotary: rotary.clone(),
            cos,
            sin,
        }
    }

    pub fn rotate_rows(&self, x: Rows, dtype: Dtype, out: &mut [f32]) {
        let rows = out.par_chunks_mut(x.width).enumerate();
        rows.with_min_len(TASK_TOKENS)
            .for_each(|(token, out)| self.rotate(token, x.row(token), dtype, out));
    }

    /// Turns the `heads` of one token.
    pub fn rotate(&self, token: usize, heads: &[f32], dtype: Dtype, out: &mut [f32]) {
        let Rotary {
            head_width,
            interleaved,
            ..
        } = self.rotary;
        let pairs = self.rotary.frequencies.len();
        let tables = [&self.cos, &self.sin].map(|table| &table[token * pairs..][..pairs]);
        turn_heads(heads, head_width, interleaved, tables, dtype, out);
    }
}

pub(super) fn turn(op: &Turn, [x, cos, sin]: [Rows; 3], dtype: Dtype, out: &mut [f32]) {
    let rows = out.par_chunks_mut(x.width).enumerate();
    rows.with_min_len(TASK_TOKENS).for_each(|(token, out)| {
        let tables = [cos.row(token), sin.row(token)];
        turn_heads(
            x.row(token),
            op.head_width,
            op.interleaved,
            tables,
            dtype,
            out,
        );
    });
}

fn turn_heads(
    heads: &[f32],
    width: usize,
    interleaved: bool,
    [cos, sin]: [&[f32]; 2],
    dtype: Dtype,
    out: &mut [f32],
) {
    let pairs = cos.len();
    vectorized(
        #[inline(always)]
        || {
            for (head, out) in heads.chunks(width).zip(out.chunks_mut(width)) {
                let (head, still) = head.split_at(2 * pairs);
                out[head.len()..].copy_from_slice(still);
                let turn = |pair: usize, first: f32, second: f32| {
                    let (cos, sin) = (cos[pair], sin[pair]);
                    (first * cos - second * sin, second * cos + first * sin)
                };
                if interleaved {
                    for (pair, (head, out)) in head.chunks(2).zip(out.chunks_mut(2)).enumerate() {
                        (out[0], out[1]) = turn(pair, head[0], head[1]);
                    }
                } else {
                    let (firsts, seconds) = out.split_at_mut(pairs);
                    for pair in 0..pairs {
                        (firsts[pair], seconds[pair]) = turn(pair, head[pair], head[pairs + pair]);
                    }
                }
            }
        },
    );
    round(out, dtype);
}

//! RoPE.

use rayon::prelude::*;

use super::{Replay, Run};
use crate::core::{Dtype, Result};
use crate::cpu::buffers::{Buffers, Rows};
use crate::cpu::lanes::{round, vectorized};
use crate::exec::SequenceChunk;
use crate::graph::ops::{Angles, Frequencies, Rotary};

/// The fewest tokens that are worth handing to another thread.
const TASK_TOKENS: usize = 32;

/// The cosine and sine of each pair for each token of a step. Layers with equal frequencies share them.
pub(crate) struct RopeCache {
    frequencies: Frequencies,
    tables: [Vec<f32>; 2],
}

impl RopeCache {
    pub fn new(frequencies: &Frequencies, positions: impl Iterator<Item = usize>) -> Self {
        let Frequencies { of_pair, magnitude } = frequencies;
        let angles = positions.flat_map(|at| of_pair.iter().map(move |rate| at as f32 * rate));
        let (cos, sin) = angles
            .map(|angle| (angle.cos() * magnitude, angle.sin() * magnitude))
            .unzip();
        Self {
            frequencies: frequencies.clone(),
            tables: [cos, sin],
        }
    }

    pub fn tables(&self) -> [Rows<'_>; 2] {
        let width = self.frequencies.of_pair.len();
        self.tables.each_ref().map(|values| Rows {
            values,
            rows: values.len() / width.max(1),
            width,
            pitch: width,
        })
    }
}

impl Run for Rotary {
    fn run(&self, cx: &mut Replay, buffers: &Buffers, outputs: &mut [Vec<f32>]) -> Result<()> {
        let (x, dtype) = (buffers.rows(self.x), cx.dtype);
        let tables = tables(self, &mut cx.rope_caches, cx.chunks, buffers);
        let rows = outputs[0].par_chunks_mut(x.width).enumerate();
        rows.with_min_len(TASK_TOKENS).for_each(|(token, out)| {
            rotate(
                self,
                x.row(token),
                tables.map(|table| table.row(token)),
                dtype,
                out,
            )
        });
        Ok(())
    }
}

/// The cosines and sines for each row.
pub(super) fn tables<'a>(
    op: &Rotary,
    known: &'a mut Vec<RopeCache>,
    chunks: &[SequenceChunk],
    buffers: &'a Buffers,
) -> [Rows<'a>; 2] {
    let frequencies = match &op.angles {
        Angles::Tables(tables) => return tables.map(|table| buffers.rows(table)),
        Angles::Positions(frequencies) => frequencies,
    };
    let index = known.iter().position(|it| it.frequencies == *frequencies);
    let index = index.unwrap_or_else(|| {
        // There are more rows than tokens where another group of ranks has more.
        let positions = chunks.iter().flat_map(|chunk| chunk.start..chunk.end());
        known.push(RopeCache::new(
            frequencies,
            positions.chain(0..).take(op.x.rows),
        ));
        known.len() - 1
    });
    known[index].tables()
}

/// Rotates the `heads` of one token.
pub(crate) fn rotate(
    op: &Rotary,
    heads: &[f32],
    [cos, sin]: [&[f32]; 2],
    dtype: Dtype,
    out: &mut [f32],
) {
    let (pairs, width, interleaved) = (cos.len(), op.head_width, op.interleaved);
    vectorized(
        #[inline(always)]
        || {
            for (head, out) in heads.chunks(width).zip(out.chunks_mut(width)) {
                let (head, still) = head.split_at(2 * pairs);
                out[head.len()..].copy_from_slice(still);
                let rotated = |pair: usize, first: f32, second: f32| {
                    let (cos, sin) = (cos[pair], sin[pair]);
                    (first * cos - second * sin, second * cos + first * sin)
                };
                if interleaved {
                    for (pair, (head, out)) in head.chunks(2).zip(out.chunks_mut(2)).enumerate() {
                        (out[0], out[1]) = rotated(pair, head[0], head[1]);
                    }
                } else {
                    let (firsts, seconds) = out.split_at_mut(pairs);
                    for pair in 0..pairs {
                        (firsts[pair], seconds[pair]) =
                            rotated(pair, head[pair], head[pairs + pair]);
                    }
                }
            }
        },
    );
    round(out, dtype);
}

//! Attention, a page of keys at a time.

use std::ops::Range;

use rayon::prelude::*;

use super::kv_cache::Cache;
use super::score::{Query, Shaper};
use super::{Replay, Run};
use crate::core::{Dtype, PAGE_TOKENS, Result};
use crate::cpu::buffers::{Buffers, Rows};
use crate::cpu::lanes::{LANES, round};
use crate::cpu::sgemm::add_matmul;
use crate::cpu::softmax::{QUERIES, RunningSoftmax, transposed};
use crate::cpu::tiles::{Tile, cut};
use crate::exec::SequenceChunk;
use crate::graph::ops::{Attend, CacheShape, Keys, Mask, Softmax};

/// The queries, and their absorbed part if they have one.
type Queries<'a> = (Rows<'a>, Option<Rows<'a>>);

impl Run for Attend {
    fn run(&self, cx: &mut Replay, buffers: &Buffers, outputs: &mut [Vec<f32>]) -> Result<()> {
        let (q, dtype, out) = (buffers.rows(self.q), cx.dtype, &mut outputs[0]);
        let shaper = &Shaper::new(self, cx, buffers);
        match self.keys {
            Keys::Paged(cache) => attend_paged(
                (self, shaper),
                &cx.caches[cache],
                cx.chunks,
                (q, None),
                dtype,
                out,
            ),
            Keys::Latent(keys) => {
                let q = (q, Some(buffers.rows(keys.absorbed)));
                attend_paged(
                    (self, shaper),
                    &cx.caches[keys.cache],
                    cx.chunks,
                    q,
                    dtype,
                    out,
                );
            }
            Keys::Dense(keys) => {
                let shape = self.keys.shape(cx.record);
                let lengths = match cx.step.sample.as_ref().filter(|_| keys.tiles.is_some()) {
                    Some(sample) => sample
                        .sequences
                        .iter()
                        .map(|&it| [it as usize; 2])
                        .collect(),
                    None => vec![[q.rows, keys.k.rows]],
                };
                let (mut tasks, mut start, mut rest) = (Vec::new(), 0, &mut out[..]);
                for [queries, length] in lengths {
                    let own;
                    (own, rest) = rest.split_at_mut(queries * self.out.width);
                    tasks.extend(
                        cut_into_tiles(shape, q, own)
                            .into_iter()
                            .map(|tile| (start, length, tile)),
                    );
                    start += length;
                }
                rest.fill(0.0);
                tasks.into_par_iter().for_each(|(start, length, tile)| {
                    let read = |head: usize, positions: Range<usize>| {
                        [keys.k, keys.v].map(|rows| {
                            let rows = buffers
                                .rows(rows)
                                .skip(start + positions.start)
                                .take(positions.len());
                            rows.columns(head * keys.head_pitch(), keys.head_width)
                        })
                    };
                    attend_tile(
                        (self, shaper),
                        shape,
                        (q.skip(start), None),
                        (start, 0..length),
                        read,
                        dtype,
                        tile,
                    )
                });
            }
            Keys::Expanded(_) => unreachable!("MLA is expanded only in buckets of the GPU's"),
        }
        Ok(())
    }
}

pub(crate) fn attend_paged(
    op: (&Attend, &Shaper),
    cache: &Cache,
    chunks: &[SequenceChunk],
    q: Queries,
    dtype: Dtype,
    mut out: &mut [f32],
) {
    let width = q.0.width / cache.shape.head_width * cache.shape.value_width;
    let (mut tasks, mut first_row) = (Vec::new(), 0);
    for chunk in chunks {
        let rows;
        (rows, out) = out.split_at_mut(chunk.tokens.len() * width);
        let q = (q.0.skip(first_row), q.1.map(|q| q.skip(first_row)));
        let tiles = cut_into_tiles(cache.shape, q.0, rows);
        tasks.extend(tiles.into_iter().map(|tile| (chunk, first_row, q, tile)));
        first_row += chunk.tokens.len();
    }
    // Late tokens cost far more than early ones, so each task can be stolen alone.
    tasks
        .into_par_iter()
        .with_max_len(1)
        .for_each(|(chunk, first_row, q, tile)| {
            let read = |head, positions: Range<usize>| {
                let page = chunk.block_tables[cache.group].page(positions.start);
                let slot = positions.start % PAGE_TOKENS;
                cache.read(page, head, slot..slot + positions.len())
            };
            attend_tile(
                op,
                cache.shape,
                q,
                (first_row, chunk.start..chunk.end()),
                read,
                dtype,
                tile,
            );
        });
}

/// A tile has some tokens' queries for one KV head.
fn cut_into_tiles<'a>(shape: CacheShape, q: Rows, out: &'a mut [f32]) -> Vec<Tile<'a>> {
    let group = q.width / shape.heads / shape.head_width;
    let group_width = group * shape.value_width;
    cut(
        out,
        shape.heads * group_width,
        (QUERIES / group).max(1),
        group_width,
    )
}

/// `positions` go from that of the first query to the end of the keys. `read` gives a head's keys and
/// values for positions within one page.
fn attend_tile<'a>(
    (op, shaper): (&Attend, &Shaper),
    shape: CacheShape,
    q: Queries,
    (first_row, positions): (usize, Range<usize>),
    read: impl Fn(usize, Range<usize>) -> [Rows<'a>; 2],
    dtype: Dtype,
    mut tile: Tile,
) {
    let (width, Softmax { scale, soft_cap }) = (shape.value_width, op.softmax);
    let (head, group) = (tile.first_column / tile.width(), tile.width() / width);
    // The queries are padded to whole vectors.
    let count = (tile.rows.len() * group).next_multiple_of(LANES);
    let queries = transposed(q.0, &tile, group, shape.head_width, scale);
    let absorbed = q.1.map(|q| transposed(q, &tile, group, width, scale));

    let own = positions.start + tile.first_row;
    let is_causal = op.mask != Mask::Bidirectional;
    let seen = op.first_visible(own)..if is_causal {
        own + tile.rows.len()
    } else {
        positions.end
    };
    let columns = Vec::from_iter((0..count).map(|column| {
        let token = (column / group).min(tile.rows.len() - 1);
        Query {
            row: first_row + tile.first_row + token,
            position: own + token,
            head: head * group + column % group,
        }
    }));
    let mut softmax = RunningSoftmax::new(count, width);
    let mut scores = vec![0.0; PAGE_TOKENS * count];

    for page in seen.start / PAGE_TOKENS..seen.end.div_ceil(PAGE_TOKENS) {
        let positions = seen.start.max(page * PAGE_TOKENS)..seen.end.min((page + 1) * PAGE_TOKENS);
        let [keys, values] = read(head, positions.clone());
        let scores = &mut scores[..positions.len() * count];

        scores.fill(0.0);
        add_matmul(keys.into(), &queries, scores);
        if let Some(absorbed) = &absorbed {
            add_matmul(values.into(), absorbed, scores);
        }
        if let Some(cap) = soft_cap {
            scores
                .iter_mut()
                .for_each(|score| *score = cap * (*score / cap).tanh());
        }
        shaper.shape(op, &columns, positions.start, scores);
        if is_causal {
            for (scores, position) in scores.chunks_mut(count).zip(positions) {
                scores[..columns.partition_point(|query| query.position < position)]
                    .fill(f32::NEG_INFINITY);
                scores[columns
                    .partition_point(|query| op.first_visible(query.position) <= position)..]
                    .fill(f32::NEG_INFINITY);
            }
        }
        softmax.add(scores, values);
    }
    if let Some(sinks) = op.shaping.sink.as_ref().map(|sink| shaper.stored(sink)) {
        softmax.absorb(&mut Vec::from_iter(
            columns.iter().map(|query| sinks.at(query.head)),
        ));
    }
    softmax.finish(&mut tile);
    tile.rows.into_iter().for_each(|row| round(row, dtype));
}

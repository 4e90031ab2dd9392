//! Attention, a page of keys at a time.

use std::ops::Range;

use rayon::prelude::*;

use super::kv_cache::Cache;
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
        match self.keys {
            Keys::Paged(cache) => {
                attend_paged(self, &cx.caches[cache], cx.chunks, (q, None), dtype, out)
            }
            Keys::Latent(keys) => {
                let q = (q, Some(buffers.rows(keys.absorbed)));
                attend_paged(self, &cx.caches[keys.cache], cx.chunks, q, dtype, out);
            }
            Keys::Dense(keys) => {
                let (shape, rows) = (
                    self.keys.shape(cx.record),
                    [keys.k, keys.v].map(|rows| buffers.rows(rows)),
                );
                let read = |head: usize, positions: Range<usize>| {
                    rows.map(|rows| {
                        let rows = rows.skip(positions.start).take(positions.len());
                        rows.columns(head * keys.head_pitch(), keys.head_width)
                    })
                };
                let tiles = cut_into_tiles(shape, q, out).into_par_iter();
                tiles.for_each(|tile| {
                    attend_tile(self, shape, (q, None), 0..keys.k.rows, read, dtype, tile)
                });
            }
            Keys::Expanded(_) => unreachable!("MLA is expanded only in buckets of the GPU's"),
        }
        Ok(())
    }
}

pub(crate) fn attend_paged(
    op: &Attend,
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
        tasks.extend(tiles.into_iter().map(|tile| (chunk, q, tile)));
        first_row += chunk.tokens.len();
    }
    // Late tokens cost far more than early ones, so each task can be stolen alone.
    tasks
        .into_par_iter()
        .with_max_len(1)
        .for_each(|(chunk, q, tile)| {
            let read = |head, positions: Range<usize>| {
                let page = chunk.block_tables[cache.group].page(positions.start);
                let slot = positions.start % PAGE_TOKENS;
                cache.read(page, head, slot..slot + positions.len())
            };
            attend_tile(
                op,
                cache.shape,
                q,
                chunk.start..chunk.end(),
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
    op: &Attend,
    shape: CacheShape,
    q: Queries,
    positions: Range<usize>,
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
    let window = match op.mask {
        Mask::Causal => Some(usize::MAX),
        Mask::SlidingWindow(window) => Some(window),
        Mask::Bidirectional => None,
    };
    let seen = window.map_or(0..positions.end, |window| {
        (own + 1).saturating_sub(window)..own + tile.rows.len()
    });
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
        if let Some(window) = window {
            for (scores, position) in scores.chunks_mut(count).zip(positions) {
                // The first query of the first token at or after a position.
                let query_at = |at: usize| at.saturating_sub(own).saturating_mul(group).min(count);
                scores[..query_at(position)].fill(f32::NEG_INFINITY);
                scores[query_at(position.saturating_add(window))..].fill(f32::NEG_INFINITY);
            }
        }
        softmax.add(scores, values);
    }
    softmax.finish(&mut tile);
    tile.rows.into_iter().for_each(|row| round(row, dtype));
}

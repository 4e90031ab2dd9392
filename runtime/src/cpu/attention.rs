//! The paged cache, and causal attention over it.

use std::ops::Range;

use rayon::prelude::*;

use super::buffers::{Rows, zeros};
use super::lanes::{LANES, round};
use super::rotary::Turns;
use super::sgemm::add_product;
use super::softmax::{QUERIES, RunningSoftmax, transposed};
use super::tiles::{self, Tile};
use crate::core::{Dtype, FP8, PAGE_TOKENS, Result};
use crate::exec::Span;
use crate::graph::CacheShape;
use crate::graph::ops::Attend;

type Queries<'a> = (Rows<'a>, Option<Rows<'a>>);

/// The keys and values of one attention.
pub(super) struct Cache {
    shape: CacheShape,
    /// For each head its keys and then its values, each `[position, width]`; or empty until first written.
    pages: Vec<Vec<f32>>,
}

impl Cache {
    pub fn new(shape: CacheShape) -> Self {
        Self {
            shape,
            pages: Vec::new(),
        }
    }

    pub fn store(
        &mut self,
        spans: &[Span],
        k: Rows,
        v: Rows,
        turns: Option<&Turns>,
        dtype: Dtype,
    ) -> Result<()> {
        let CacheShape {
            head_width: width,
            value_width,
            ..
        } = self.shape;
        let scales = self.shape.scales();
        let places = spans.iter().flat_map(|span| {
            let positions = span.start..span.start + span.tokens.len();
            positions.map(|at| (span.pages[at / PAGE_TOKENS] as usize, at % PAGE_TOKENS))
        });
        for (token, (page, slot)) in places.enumerate() {
            let heads = self
                .page_mut(page)?
                .chunks_mut(PAGE_TOKENS * (width + value_width));
            for ((head, k), v) in heads
                .zip(k.row(token).chunks(width))
                .zip(v.row(token).chunks(value_width))
            {
                let key = &mut head[slot * width..][..width];
                match turns {
                    Some(turns) => turns.rotate(token, k, dtype, key),
                    None => key.copy_from_slice(k),
                }
                round_to_fp8(key, scales.map(|[keys, _]| keys));
                let value = &mut head[PAGE_TOKENS * width + slot * value_width..][..value_width];
                value.copy_from_slice(v);
                round_to_fp8(value, scales.map(|[_, values]| values));
            }
        }
        Ok(())
    }

    fn page_mut(&mut self, page: usize) -> Result<&mut [f32]> {
        if self.pages.len() <= page {
            self.pages.resize(page + 1, Vec::new());
        }
        if self.pages[page].is_empty() {
            self.pages[page] = zeros(PAGE_TOKENS * self.shape.elements())?;
        }
        Ok(&mut self.pages[page])
    }

    /// One head's keys and values in some slots of a page, a row for each position.
    fn read(&self, page: u32, head: usize, slots: Range<usize>) -> [Rows<'_>; 2] {
        let CacheShape {
            head_width,
            value_width,
            ..
        } = self.shape;
        let first = head * PAGE_TOKENS * (head_width + value_width);
        [
            (first, head_width),
            (first + PAGE_TOKENS * head_width, value_width),
        ]
        .map(|(first, width)| {
            let values = &self.pages[page as usize][first + slots.start * width..];
            Rows {
                values,
                rows: slots.len(),
                width,
                pitch: width,
            }
        })
    }

    /// `q` is the queries, and their absorbed part if they have one.
    pub fn attend(
        &self,
        op: &Attend,
        spans: &[Span],
        q: Queries,
        dtype: Dtype,
        mut out: &mut [f32],
    ) {
        let group = q.0.width / self.shape.heads / self.shape.head_width;
        let group_width = group * self.shape.value_width;
        let (height, width) = ((QUERIES / group).max(1), self.shape.heads * group_width);
        let (mut tasks, mut first_row) = (Vec::new(), 0);
        for span in spans {
            let rows;
            (rows, out) = out.split_at_mut(span.tokens.len() * width);
            let q = (q.0.skip(first_row), q.1.map(|q| q.skip(first_row)));
            let tiles = tiles::cut(rows, width, height, group_width);
            tasks.extend(tiles.into_iter().map(|tile| (span, q, tile)));
            first_row += span.tokens.len();
        }
        // Late tokens cost far more than early ones, so each task can be stolen alone.
        tasks
            .into_par_iter()
            .with_max_len(1)
            .for_each(|(span, q, mut tile)| {
                self.attend_tile(op, span, q, &mut tile);
                tile.rows.into_iter().for_each(|row| round(row, dtype));
            });
    }

    /// Attends some tokens' queries for one key head, a page at a time.
    fn attend_tile(&self, op: &Attend, span: &Span, q: Queries, tile: &mut Tile) {
        let CacheShape {
            head_width,
            value_width: width,
            ..
        } = self.shape;
        let (head, group) = (tile.first_column / tile.width(), tile.width() / width);
        // The queries are padded to whole vectors.
        let count = (tile.rows.len() * group).next_multiple_of(LANES);
        let queries = transposed(q.0, tile, group, head_width, op.scale);
        let absorbed = q.1.map(|q| transposed(q, tile, group, width, op.scale));

        let own = span.start + tile.first_row;
        let window = op.window.unwrap_or(usize::MAX);
        let seen = (own + 1).saturating_sub(window)..own + tile.rows.len();
        let mut softmax = RunningSoftmax::new(count, width);
        let mut scores = vec![0.0; PAGE_TOKENS * count];

        for page in seen.start / PAGE_TOKENS..seen.end.div_ceil(PAGE_TOKENS) {
            let base = page * PAGE_TOKENS;
            let slots = seen.start.saturating_sub(base)..PAGE_TOKENS.min(seen.end - base);
            let [keys, values] = self.read(span.pages[page], head, slots.clone());
            let scores = &mut scores[..slots.len() * count];

            scores.fill(0.0);
            add_product(keys.into(), &queries, scores);
            if let Some(absorbed) = &absorbed {
                add_product(values.into(), absorbed, scores);
            }
            if let Some(cap) = op.soft_cap {
                scores
                    .iter_mut()
                    .for_each(|score| *score = cap * (*score / cap).tanh());
            }
            for (scores, position) in scores.chunks_mut(count).zip(base + slots.start..) {
                // The first query of the first token at or after a position.
                let query_at = |at: usize| at.saturating_sub(own).saturating_mul(group).min(count);
                scores[..query_at(position)].fill(f32::NEG_INFINITY);
                scores[query_at(position.saturating_add(window))..].fill(f32::NEG_INFINITY);
            }
            softmax.add(scores, values);
        }
        softmax.finish(tile);
    }
}

fn round_to_fp8(values: &mut [f32], scale: Option<f32>) {
    if let Some(scale) = scale {
        values
            .iter_mut()
            .for_each(|value| *value = FP8.round(*value, scale));
    }
}

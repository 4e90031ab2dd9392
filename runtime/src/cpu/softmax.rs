//! The running softmax of a tile of queries, which every kind of attention feeds with scores.
//!
//! Every matrix here has the queries along its contiguous axis. The matmuls then need no packing,
//! and the softmax no sums across a vector's lanes.

use super::buffers::Rows;
use super::lanes::{LANES, exp_of_negative, vectorized};
use super::sgemm::{Strided, add_matmul};
use super::tiles::Tile;

/// About how many queries, over tokens and the heads that share a key head, make one task.
pub(super) const QUERIES: usize = 64;

/// A tile's queries times `scale`, of which each token has a `group` of this `width`. They are padded to whole vectors.
pub(super) fn transposed(q: Rows, tile: &Tile, group: usize, width: usize, scale: f32) -> Vec<f32> {
    let (head, count) = (tile.first_column / tile.width(), tile.rows.len() * group);
    let padded = count.next_multiple_of(LANES);
    let mut queries = vec![0.0; width * padded];
    for query in 0..count {
        let values = &q.row(tile.first_row + query / group)[head * group * width..];
        for (index, &value) in values[query % group * width..][..width].iter().enumerate() {
            queries[index * padded + query] = scale * value;
        }
    }
    queries
}

/// For each query, the largest score so far and the sum of the exponentials relative to it.
pub(super) struct RunningSoftmax {
    largest: Vec<[f32; LANES]>,
    totals: Vec<[f32; LANES]>,
    /// The values so far, weighted by those exponentials.
    mixed: Vec<f32>,
}

impl RunningSoftmax {
    pub fn new(queries: usize, width: usize) -> Self {
        // Finite, so that a query which sees nothing of a page subtracts no infinity.
        Self {
            largest: vec![[f32::MIN; LANES]; queries / LANES],
            totals: vec![[0.0; LANES]; queries / LANES],
            mixed: vec![0.0; queries * width],
        }
    }

    /// Takes in some more keys' scores, and their values.
    pub fn add(&mut self, scores: &mut [f32], values: Rows) {
        self.absorb(scores);
        add_matmul(Strided::from(values).transposed(), scores, &mut self.mixed);
    }

    pub fn finish(self, tile: &mut Tile) {
        let totals = self.totals.as_flattened();
        let width = self.mixed.len() / totals.len();
        let heads = tile.rows.iter_mut().flat_map(|row| row.chunks_mut(width));
        for (query, out) in heads.enumerate() {
            let share = totals[query].recip();
            for (index, out) in out.iter_mut().enumerate() {
                *out = self.mixed[index * totals.len() + query] * share;
            }
        }
    }

    /// Turns `scores` into exponentials, and rescales what is `mixed` so far to match them.
    pub fn absorb(&mut self, scores: &mut [f32]) {
        let (scores, mixed) = (
            scores.as_chunks_mut::<LANES>().0,
            self.mixed.as_chunks_mut::<LANES>().0,
        );
        let vectors = self.largest.len();
        vectorized(
            #[inline(always)]
            || {
                for vector in 0..vectors {
                    let mut largest = self.largest[vector];
                    for scores in scores[vector..].iter().step_by(vectors) {
                        update(
                            &mut largest,
                            scores,
                            |top, score| if score > top { score } else { top },
                        );
                    }
                    let mut fade = std::mem::replace(&mut self.largest[vector], largest);
                    update(&mut fade, &largest, |old, new| exp_of_negative(old - new));
                    for mixed in mixed[vector..].iter_mut().step_by(vectors) {
                        update(mixed, &fade, |mixed, fade| mixed * fade);
                    }
                    let mut totals = self.totals[vector];
                    update(&mut totals, &fade, |total, fade| total * fade);
                    for scores in scores[vector..].iter_mut().step_by(vectors) {
                        update(scores, &largest, |score, top| exp_of_negative(score - top));
                        update(&mut totals, scores, |total, share| total + share);
                    }
                    self.totals[vector] = totals;
                }
            },
        );
    }
}

#[inline(always)]
fn update(lanes: &mut [f32; LANES], others: &[f32; LANES], combine: impl Fn(f32, f32) -> f32) {
    for (lane, &other) in lanes.iter_mut().zip(others) {
        *lane = combine(*lane, other);
    }
}

//! Recording bidirectional attention among a sample's tokens.
//!
//! Attention is the only operation that mixes tokens, so all of `sp` is here. Around it, an all-to-all
//! trades a range of the tokens for a range of the heads, and back (Ulysses).

use std::ops::Range;

use super::attention::{Attend, DenseKeys, Keys, Mask, Shaping, Softmax};
use super::exchange::AllToAll;
use super::{Op, PackingFact};
use crate::core::Result;
use crate::core::mapping::even_run;
use crate::graph::score::head_axes;
use crate::graph::{Matrix, ROW_ALIGNMENT, Recorder, Tensor};

impl Recorder {
    /// The scale defaults to one over the square root of the head width.
    #[doc(hidden)]
    pub fn attention(
        &self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        scale: Option<f64>,
        score: Option<Tensor>,
    ) -> Result<Tensor> {
        let (axes, keys) = (self.view(q).axes, self.view(k).axes[1].name);
        let (queries, head_width) = (axes[1].name, axes[axes.len() - 1].len);
        self.known_length(keys)?;
        let softmax = Softmax::scaled(scale, head_width).checked()?;
        let shaping = Shaping {
            heads: head_axes(&axes).iter().map(|axis| axis.len).collect(),
            score: score.map(|score| self.score_of(&self.view(score), &axes)),
            ..Shaping::default()
        };
        let tiles = self.packing_rows(PackingFact::Tiles)?;
        let attend = |q: Matrix, k, v| {
            let [k, v] = [k, v].map(|rows| self.with_aligned_heads(rows, head_width));
            let out = self.new_matrix(q.rows, q.width, self.dtype);
            self.push(Op::Attend(Attend {
                shaping: shaping.clone(),
                q,
                keys: Keys::Dense(DenseKeys {
                    k,
                    v,
                    head_width,
                    tiles,
                }),
                mask: Mask::Bidirectional,
                softmax,
                out,
            }));
            out
        };
        let (q, k, v) = (
            self.narrow_matrix(q)?,
            self.narrow_matrix(k)?,
            self.narrow_matrix(v)?,
        );
        let (heads, sp) = (k.width / head_width, self.sample.sp);
        let mixed = if !self.sample.is_split(keys) {
            attend(q, k, v)
        } else if !self.sample.is_split(queries) || heads < sp {
            let [k, v] = self.with_all_tokens([k, v], keys, heads, |_| 0..heads);
            attend(q, k, v)
        } else {
            let run = |place| even_run(heads, sp, place);
            let [all_q, k, v] = if queries == keys {
                self.with_all_tokens([q, k, v], keys, heads, run)
            } else {
                let [q] = self.with_all_tokens([q], queries, heads, run);
                let [k, v] = self.with_all_tokens([k, v], keys, heads, run);
                [q, k, v]
            };
            let widths = (0..sp).map(|place| run(place).len() * q.width / heads);
            self.with_all_heads(attend(all_q, k, v), queries, widths)
        };
        Ok(self.dense(mixed, &axes))
    }

    /// From the rank's tokens with so many `heads`, to all tokens with its `run` of them.
    fn with_all_tokens<const N: usize>(
        &self,
        rows: [Matrix; N],
        tokens: &str,
        heads: usize,
        run: impl Fn(usize) -> Range<usize>,
    ) -> [Matrix; N] {
        let columns = |place| {
            rows.map(|x| Matrix {
                offset: x.offset + run(place).start * x.width / heads,
                width: run(place).len() * x.width / heads,
                ..x
            })
        };
        let sends =
            Vec::from_iter((0..self.sample.sp).map(|place| self.side_by_side(&columns(place))));
        let own = self.rank.group;
        let all = self.new_matrix(self.sample.length(tokens), sends[own].width, self.dtype);
        let receives = self.by_rank(all, tokens);
        self.push(Op::AllToAll(AllToAll { sends, receives }));
        let mut end = 0;
        columns(own).map(|Matrix { width, .. }| {
            end += width;
            Matrix {
                offset: end - width,
                width,
                ..all
            }
        })
    }

    /// The way back. The ranks have columns of these `widths`.
    fn with_all_heads(
        &self,
        all: Matrix,
        tokens: &str,
        widths: impl Iterator<Item = usize>,
    ) -> Matrix {
        let sends = self.by_rank(all, tokens);
        let rows = sends[self.rank.group].rows;
        let parts = Vec::from_iter(widths.map(|width| self.new_matrix(rows, width, self.dtype)));
        let receives = parts.clone();
        self.push(Op::AllToAll(AllToAll { sends, receives }));
        self.side_by_side(&parts)
    }

    /// Each rank's rows. They are not in the axis's order if it is joined, which attention ignores.
    fn by_rank(&self, all: Matrix, tokens: &str) -> Vec<Matrix> {
        let mut end = 0;
        let rows_of = |place| {
            let rows = self.sample.held(tokens, place);
            end += rows;
            Matrix {
                offset: (end - rows) * all.pitch,
                rows,
                ..all
            }
        };
        (0..self.sample.sp).map(rows_of).collect()
    }

    fn with_aligned_heads(&self, rows: Matrix, width: usize) -> Matrix {
        let pitch = width.next_multiple_of(ROW_ALIGNMENT);
        if pitch == width && rows.is_aligned() {
            return rows;
        }
        let head = |n: usize| {
            (
                n * pitch,
                Matrix {
                    offset: rows.offset + n * width,
                    width,
                    ..rows
                },
            )
        };
        let heads = rows.width / width;
        self.arrange((0..heads).map(head).collect(), heads * pitch)
    }
}

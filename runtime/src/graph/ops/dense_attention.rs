//! Recording attention among all of a sample's tokens, and rotary positions from coordinates.
//!
//! Attention is the only operation that mixes tokens, so all of `sp` is here. Around it, the ranks
//! trade a run of the tokens for a run of the heads, and back (Ulysses).

use std::ops::Range;

use super::Op;
use crate::core::mapping::even_run;
use crate::core::{Error, Result};
use crate::graph::kernel::{Kernel, Output};
use crate::graph::model::Axis;
use crate::graph::record::{CacheShape, Matrix};
use crate::graph::recorder::{Recorder, Tensor};
use crate::graph::weight_buffer::ROW_ALIGNMENT;

/// Turns the first pairs of each head by a token's own angles.
#[derive(Clone, Debug)]
pub(crate) struct Turn {
    pub x: Matrix,
    /// Dense and in f32, with an element for each pair.
    pub cos: Matrix,
    pub sin: Matrix,
    pub head_width: usize,
    /// Pairs are neighbours, instead of half the turned width apart.
    pub interleaved: bool,
    pub out: Matrix,
}

/// Each query sees every key. Runs of consecutive query heads share a key head.
#[derive(Clone, Debug)]
pub(crate) struct AttendAll {
    pub q: Matrix,
    /// Their heads start where tensor cores can, and so may be padded with zeros.
    pub k: Matrix,
    pub v: Matrix,
    pub head_width: usize,
    pub scale: f32,
    pub out: Matrix,
}

/// For each of the ranks that hold the same heads and other tokens, this one among them: a run of
/// elements for it, and one from it.
#[derive(Clone, Debug)]
pub(crate) struct AllToAll<M = Matrix> {
    pub sends: Vec<M>,
    pub receives: Vec<M>,
}

/// The tables of a [`Turn`], and what they were made from.
pub(crate) struct Turns {
    places: Matrix,
    rates: Vec<f32>,
    tables: [Matrix; 2],
}

/// From a token's coordinates, and the rate at which each turns a pair.
static COS_AND_SIN: Kernel = Kernel {
    name: "cos_and_sin",
    origin: "runtime",
    is_gelu: false,
    stays_apart: false,
    outputs: &[Output::PerRow, Output::PerRow],
    cuda: "
        float angle = 0.0f;
        row.each([&](auto at) { angle += at.in(0) * at.in(1); });
        angle = row.sum(angle);
        row.put(0, cosf(angle));
        row.put(1, sinf(angle));
    ",
    cpu: |row| {
        let ([places, rates], [], [cos, sin]) = row.unpack();
        let angle: f32 = places.iter().zip(rates).map(|(at, rate)| at * rate).sum();
        (sin[0], cos[0]) = angle.sin_cos();
    },
};

impl AttendAll {
    /// From one head of keys or values to the next.
    pub fn head_pitch(&self) -> usize {
        self.head_width.next_multiple_of(ROW_ALIGNMENT)
    }

    /// Its keys and values, as if a cache held them.
    pub fn keys(&self) -> CacheShape {
        CacheShape {
            heads: self.key_heads(),
            head_width: self.head_width,
            value_width: self.head_width,
            exponents: None,
        }
    }

    pub fn key_heads(&self) -> usize {
        self.k.width / self.head_pitch()
    }

    pub fn flops(&self) -> f64 {
        4.0 * self.q.elements() as f64 * self.k.rows as f64
    }
}

impl Recorder {
    /// Each coordinate of a token turns the next so many of `widths` elements of each head.
    #[doc(hidden)]
    pub fn rotate_at(
        &self,
        x: Tensor,
        places: Tensor,
        widths: &[i64],
        theta: f64,
        interleaved: bool,
    ) -> Result<Tensor> {
        let (axes, place_axes) = (self.view(x).axes, self.view(places).axes);
        let [head_width, coordinates] = [&axes, &place_axes].map(|axes| axes[axes.len() - 1].len);
        let turned = widths
            .iter()
            .fold(0, |sum: i64, &width| sum.saturating_add(width));
        if widths.len() != coordinates
            || widths.iter().any(|width| *width < 0 || width % 2 != 0)
            || !(2..=head_width as i64).contains(&turned)
            || theta <= 0.0
        {
            return Err(Error::Model(format!(
                "rotary positions need a positive theta, and for each of {coordinates} coordinates \
                 an even width, together at most {head_width}; not {theta} and {widths:?}"
            )));
        }
        let [cos, sin] = self.turns(places, rates(widths, theta))?;
        let x = self.narrow_matrix(x)?;
        let (rotated, out) = self.allocate(&axes, self.dtype);
        self.push(Op::Turn(Turn {
            x,
            cos,
            sin,
            head_width,
            interleaved,
            out,
        }));
        Ok(rotated)
    }

    fn turns(&self, places: Tensor, rates: Vec<f32>) -> Result<[Matrix; 2]> {
        let (rows, axes) = (self.matrix(places)?, self.view(places).axes);
        let is_same = |known: &&Turns| known.places == rows && known.rates == rates;
        if let Some(known) = self.turns.borrow().iter().find(is_same) {
            return Ok(known.tables);
        }
        let coordinates = axes[axes.len() - 1];
        let pairs = Axis::unsplit("turned pairs", rates.len() / coordinates.len);
        let inputs = [places, self.constant(rates.clone(), &[pairs, coordinates])];
        let [cos, sin] = self.fused(&COS_AND_SIN, &[coordinates], &inputs, &[])?;
        let tables = [self.matrix(cos)?, self.matrix(sin)?];
        self.turns.borrow_mut().push(Turns {
            places: rows,
            rates,
            tables,
        });
        Ok(tables)
    }

    /// The scale defaults to one over the square root of the head width.
    #[doc(hidden)]
    pub fn attention(&self, q: Tensor, k: Tensor, v: Tensor, scale: Option<f64>) -> Result<Tensor> {
        let (axes, keys) = (self.view(q).axes, self.view(k).axes[1].name);
        let (queries, head_width) = (axes[1].name, axes[axes.len() - 1].len);
        self.known_length(keys)?;
        let scale = scale.unwrap_or((head_width as f64).powf(-0.5)) as f32;
        if scale <= 0.0 {
            return Err(Error::Model("an attention's scale must be positive".into()));
        }
        let attend = |q: Matrix, k, v| {
            let [k, v] = [k, v].map(|rows| self.with_aligned_heads(rows, head_width));
            let out = self.new_matrix(q.rows, q.width, self.dtype);
            self.push(Op::AttendAll(AttendAll {
                q,
                k,
                v,
                head_width,
                scale,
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

/// For each pair, how far a unit of each coordinate turns it.
fn rates(widths: &[i64], theta: f64) -> Vec<f32> {
    let mut rates = Vec::new();
    for (own, &width) in widths.iter().enumerate() {
        for pair in 0..width / 2 {
            let rate = theta.powf(-2.0 * pair as f64 / width as f64) as f32;
            rates.extend((0..widths.len()).map(|n| if n == own { rate } else { 0.0 }));
        }
    }
    rates
}

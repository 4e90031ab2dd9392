//! Rotary positions.

use super::buffers::Rows;
use super::lanes::{round, vectorized};
use crate::Dtype;
use crate::record::Rotary;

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
        for (token, out) in out.chunks_mut(x.width).enumerate() {
            self.rotate(token, x.row(token), dtype, out);
        }
    }

    /// Turns the `heads` of one token.
    pub fn rotate(&self, token: usize, heads: &[f32], dtype: Dtype, out: &mut [f32]) {
        let pairs = self.rotary.frequencies.len();
        let (cos, sin) = (
            &self.cos[token * pairs..][..pairs],
            &self.sin[token * pairs..][..pairs],
        );
        vectorized(
            #[inline(always)]
            || {
                for (head, out) in heads.chunks(2 * pairs).zip(out.chunks_mut(2 * pairs)) {
                    let (step, gap) = if self.rotary.interleaved {
                        (2, 1)
                    } else {
                        (1, pairs)
                    };
                    for pair in 0..pairs {
                        let (first, second) = (pair * step, pair * step + gap);
                        out[first] = head[first] * cos[pair] - head[second] * sin[pair];
                        out[second] = head[second] * cos[pair] + head[first] * sin[pair];
                    }
                }
            },
        );
        round(out, dtype);
    }
}

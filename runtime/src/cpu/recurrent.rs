//! Causal convolutions and selective scans, token by token, as their definitions read.

use rayon::prelude::*;

use super::buffers::{Rows, zeros};
use crate::core::Result;
use crate::exec::Span;
use crate::graph::ops::Scan;

/// Independent sums, which a processor keeps in one vector.
const LANES: usize = 8;

/// What one operation keeps for each slot that has been used.
pub(super) struct States {
    len: usize,
    slots: Vec<Vec<f32>>,
}

impl States {
    pub fn new(len: usize) -> Self {
        Self {
            len,
            slots: Vec::new(),
        }
    }

    fn of(&mut self, span: &Span) -> Result<&mut [f32]> {
        while self.slots.len() <= span.slot {
            self.slots.push(zeros(self.len)?);
        }
        let state = &mut self.slots[span.slot];
        if span.start == 0 {
            state.fill(0.0);
        }
        Ok(state)
    }

    /// The state is each channel's last inputs, oldest first.
    pub fn convolve(
        &mut self,
        spans: &[Span],
        x: Rows,
        weight: &[f32],
        bias: Option<&[f32]>,
        out: &mut [f32],
    ) -> Result<()> {
        let (taps, mut outs) = (weight.len() / x.width, out.chunks_mut(x.width));
        for (span, first) in with_first_rows(spans) {
            let state = self.of(span)?;
            for (row, out) in (first..first + span.tokens.len()).zip(&mut outs) {
                let channels = state.chunks_mut(taps).zip(weight.chunks(taps));
                for (channel, (window, weight)) in channels.enumerate() {
                    window.copy_within(1.., 0);
                    window[taps - 1] = x.row(row)[channel];
                    out[channel] = bias.map_or(0.0, |bias| bias[channel]) + dot(window, weight);
                }
            }
        }
        Ok(())
    }

    pub fn scan(
        &mut self,
        op: &Scan,
        spans: &[Span],
        [x, dt, b, c]: [Rows; 4],
        [a_log, d]: [&[f32]; 2],
        out: &mut [f32],
    ) -> Result<()> {
        let (dim, width) = (op.dim(), op.state_width());
        for (span, first) in with_first_rows(spans) {
            let rows = first..first + span.tokens.len();
            let of_head = |(head, state): (usize, &mut [f32])| {
                let logs = a_log
                    .chunks(op.rates())
                    .nth(head)
                    .expect("each head has some");
                let rates = Vec::from_iter(logs.iter().map(|log| -log.exp()));
                let group = head / (op.heads() / op.groups);
                let (mut decays, mut results) = (vec![0.0; width], Vec::new());
                for row in rows.clone() {
                    let step = dt.row(row)[head];
                    for (decays, rate) in decays.chunks_mut(width / rates.len()).zip(&rates) {
                        decays.fill((step * rate).exp());
                    }
                    let [b, c] = [b, c].map(|of_all| &of_all.row(row)[group * width..][..width]);
                    for (state, x) in state.chunks_mut(width).zip(&x.row(row)[head * dim..]) {
                        for ((state, decay), b) in state.iter_mut().zip(&decays).zip(b) {
                            *state = *state * decay + step * x * b;
                        }
                        results.push(dot(state, c) + d[head] * x);
                    }
                }
                results
            };
            let heads = self.of(span)?.par_chunks_mut(dim * width).enumerate();
            let results: Vec<_> = heads.map(of_head).collect();
            for (head, results) in results.iter().enumerate() {
                for (row, result) in rows.clone().zip(results.chunks(dim)) {
                    out[row * x.width + head * dim..][..dim].copy_from_slice(result);
                }
            }
        }
        Ok(())
    }
}

fn with_first_rows(spans: &[Span]) -> impl Iterator<Item = (&Span, usize)> {
    spans.iter().scan(0, |end, span| {
        *end += span.tokens.len();
        Some((span, *end - span.tokens.len()))
    })
}

fn dot(a: &[f32], b: &[f32]) -> f32 {
    let ((a, a_rest), (b, b_rest)) = (a.as_chunks::<LANES>(), b.as_chunks::<LANES>());
    let mut sums = [0.0; LANES];
    for (a, b) in a.iter().zip(b) {
        sums = std::array::from_fn(|lane| sums[lane] + a[lane] * b[lane]);
    }
    let rest = a_rest.iter().zip(b_rest).map(|(a, b)| a * b);
    rest.chain(sums).sum()
}

//! The gated delta rule, token by token, as its definition reads.

use rayon::prelude::*;

use super::{Replay, Run};
use crate::core::Result;
use crate::cpu::buffers::Buffers;
use crate::cpu::lanes::{dot, round};
use crate::cpu::state::with_first_rows;
use crate::graph::ops::DeltaScan;

impl Run for DeltaScan {
    fn run(&self, cx: &mut Replay, buffers: &Buffers, outputs: &mut [Vec<f32>]) -> Result<()> {
        let [q, k, v, decay, beta] =
            [self.q, self.k, self.v, self.decay, self.beta].map(|rows| buffers.rows(rows));
        let (key_width, width, out) = (self.key_width, self.value_width(), &mut outputs[0]);
        for (chunk, first) in with_first_rows(cx.chunks) {
            let rows = first..first + chunk.tokens.len();
            let of_head = |(head, state): (usize, &mut [f32])| {
                let (mut kept, mut results) = (vec![0.0; key_width], Vec::new());
                for row in rows.clone() {
                    let [q, k] = [q, k]
                        .map(|all| &all.row(row)[head / self.group() * key_width..][..key_width]);
                    for (kept, decay) in kept
                        .chunks_mut(key_width / self.decays())
                        .zip(&decay.row(row)[head * self.decays()..])
                    {
                        kept.fill(decay.exp());
                    }
                    for (state, v) in state.chunks_mut(key_width).zip(&v.row(row)[head * width..]) {
                        state
                            .iter_mut()
                            .zip(&kept)
                            .for_each(|(state, kept)| *state *= kept);
                        let delta = beta.row(row)[head] * (v - dot(state, k));
                        state
                            .iter_mut()
                            .zip(k)
                            .for_each(|(state, k)| *state += delta * k);
                        results.push(dot(state, q));
                    }
                }
                results
            };
            let heads = cx.states[self.state]
                .of(chunk)?
                .par_chunks_mut(width * key_width)
                .enumerate();
            let results: Vec<_> = heads.map(of_head).collect();
            for (head, results) in results.iter().enumerate() {
                for (row, result) in rows.clone().zip(results.chunks(width)) {
                    out[row * v.width + head * width..][..width].copy_from_slice(result);
                }
            }
        }
        round(out, cx.dtype);
        Ok(())
    }
}

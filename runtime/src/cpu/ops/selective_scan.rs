//! A selective scan, token by token, as its definition reads.

use rayon::prelude::*;

use super::{Replay, Run};
use crate::core::Result;
use crate::cpu::buffers::Buffers;
use crate::cpu::lanes::{dot, round};
use crate::cpu::state::with_first_rows;
use crate::graph::ops::SelectiveScan;

impl Run for SelectiveScan {
    fn run(&self, cx: &mut Replay, buffers: &Buffers, outputs: &mut [Vec<f32>]) -> Result<()> {
        let [x, dt, b, c] = [self.x, self.dt, self.b, self.c].map(|rows| buffers.rows(rows));
        let [a_log, d] =
            [self.a_log, self.d].map(|stored| cx.values(stored, buffers).expect("they are stored"));
        let out = &mut outputs[0];
        let (dim, width) = (self.dim(), self.state_width());
        for (chunk, first) in with_first_rows(cx.chunks) {
            let rows = first..first + chunk.tokens.len();
            let of_head = |(head, state): (usize, &mut [f32])| {
                let logs = a_log
                    .chunks(self.rates())
                    .nth(head)
                    .expect("each head has some");
                let rates = Vec::from_iter(logs.iter().map(|log| -log.exp()));
                let group = head / (self.heads() / self.groups);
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
            let heads = cx.states[self.state]
                .of(chunk)?
                .par_chunks_mut(dim * width)
                .enumerate();
            let results: Vec<_> = heads.map(of_head).collect();
            for (head, results) in results.iter().enumerate() {
                for (row, result) in rows.clone().zip(results.chunks(dim)) {
                    out[row * x.width + head * dim..][..dim].copy_from_slice(result);
                }
            }
        }
        round(out, cx.dtype);
        Ok(())
    }
}

//! Reductions and running sums along each sample's tokens.

use super::{Replay, Run};
use crate::core::Result;
use crate::cpu::buffers::Buffers;
use crate::graph::ops::{AlongTokens, ReduceTokens};

impl Run for ReduceTokens {
    fn run(&self, _: &mut Replay, buffers: &Buffers, outputs: &mut [Vec<f32>]) -> Result<()> {
        let (x, out) = (buffers.rows(self.x), &mut outputs[0]);
        let [starts, lengths] = match self.sequences {
            Some(sequences) => sequences.map(|rows| buffers.rows(rows).to_vec()),
            None => [vec![0.0], vec![x.rows as f32]],
        };
        let (first, join): (_, fn(f64, f64) -> f64) = match self.kind {
            AlongTokens::Max => (f64::NEG_INFINITY, f64::max),
            AlongTokens::Sum | AlongTokens::RunningSum => (0.0, |a, b| a + b),
        };
        let mut write = |row: usize, totals: &[f64]| {
            out[row * x.width..]
                .iter_mut()
                .zip(totals)
                .for_each(|(out, &total)| *out = total as f32);
        };
        for (sequence, (start, length)) in starts.into_iter().zip(lengths).enumerate() {
            // In f32, a million terms in a row would lose too much.
            let mut totals = vec![first; x.width];
            for row in start as usize..(start + length) as usize {
                totals
                    .iter_mut()
                    .zip(x.row(row))
                    .for_each(|(total, &value)| *total = join(*total, value.into()));
                if self.kind == AlongTokens::RunningSum {
                    write(row, &totals);
                }
            }
            if self.kind != AlongTokens::RunningSum {
                write(sequence, &totals);
            }
        }
        Ok(())
    }
}

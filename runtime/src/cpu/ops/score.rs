//! What shapes an attention: its score function, its sinks and its picks.

use super::Replay;
use super::lookup::Strided;
use crate::cpu::buffers::{Buffers, Rows};
use crate::graph::ops::{Attend, Keys, Operand};
use crate::graph::{Row, Score};

#[derive(Default)]
pub(crate) struct Shaper<'a> {
    stored: Vec<(&'a Operand, Strided<'a>)>,
    picks: Option<Rows<'a>>,
}

/// One head of one token.
#[derive(Clone, Copy)]
pub(super) struct Query {
    pub row: usize,
    pub position: usize,
    pub head: usize,
}

impl<'a> Shaper<'a> {
    pub(super) fn new(op: &'a Attend, cx: &Replay<'a>, buffers: &'a Buffers) -> Self {
        let stored = op
            .shaping
            .operands()
            .map(|it| (it, Strided::new(it, &op.shaping.heads, cx, buffers)));
        let picks = match op.keys {
            Keys::Latent(keys) => keys.picks,
            _ => None,
        };
        Self {
            stored: stored.collect(),
            picks: picks.map(|picks| buffers.rows(picks)),
        }
    }

    pub(super) fn stored(&self, operand: &Operand) -> &Strided<'a> {
        &self
            .stored
            .iter()
            .find(|known| known.0 == operand)
            .expect("it is one of the attention's")
            .1
    }

    /// `scores` has a row of the queries for each key from `first_key` on.
    pub(super) fn shape(
        &self,
        op: &Attend,
        queries: &[Query],
        first_key: usize,
        scores: &mut [f32],
    ) {
        if let Some(function) = &op.shaping.score {
            let shaped = self.evaluate(function, queries, first_key, scores);
            scores.copy_from_slice(&shaped);
        }
        let Some(picks) = self.picks else { return };
        // A key that is picked twice weighs twice, as on the GPU.
        let mut counts = vec![0.0f32; scores.len()];
        for (column, query) in queries.iter().enumerate() {
            for &pick in picks.row(query.row).iter().take(query.position + 1) {
                let key = (pick as usize).min(query.position).checked_sub(first_key);
                if let Some(count) =
                    key.and_then(|key| counts.get_mut(key * queries.len() + column))
                {
                    *count += 1.0;
                }
            }
        }
        scores
            .iter_mut()
            .zip(counts)
            .for_each(|(score, count)| *score += count.ln());
    }

    fn evaluate(
        &self,
        term: &Score,
        queries: &[Query],
        first_key: usize,
        scores: &[f32],
    ) -> Vec<f32> {
        let (width, query) = (scores.len(), |at: usize| queries[at % queries.len()]);
        let of = |term| self.evaluate(term, queries, first_key, scores);
        match term {
            Score::Argument(0) => scores.to_vec(),
            Score::Argument(1) => (0..width).map(|at| query(at).position as f32).collect(),
            Score::Argument(_) => (0..width)
                .map(|at| (first_key + at / queries.len()) as f32)
                .collect(),
            Score::Stored(operand) => {
                let values = self.stored(operand);
                (0..width).map(|at| values.at(query(at).head)).collect()
            }
            Score::Lookup { table, len, index } => {
                let (values, entries) = (self.stored(table), [*len, table.inner_strides[0]]);
                of(index)
                    .into_iter()
                    .enumerate()
                    .map(|(at, index)| values.entry(query(at).head, index, entries))
                    .collect()
            }
            Score::Maths {
                kernel,
                output,
                inputs,
                scalars,
            } => {
                let inputs = Vec::from_iter(inputs.iter().map(of));
                let mut outputs = vec![vec![0.0; width]; kernel.outputs.len()];
                (kernel.cpu)(&mut Row {
                    width,
                    inputs: inputs.iter().map(Vec::as_slice).collect(),
                    scalars,
                    outputs: outputs.iter_mut().map(Vec::as_mut_slice).collect(),
                });
                outputs.swap_remove(*output)
            }
        }
    }
}

//! An encoder's step, whose sequences lie one after another along its token axis.
//!
//! `[batch, text, ..]` then has a row for each token, as a batch of one, and `[batch, ..]` a row for each sequence.
//! Rows past the last token or sequence only fill a bucket, and may hold anything.

use super::InputSource;
use crate::core::Result;
use crate::graph::model::Axis;
use crate::graph::{Matrix, Recorder, TOKENS, Tensor};

/// The most queries in a tile of attention.
pub(crate) const PACKED_TILE_ROWS: usize = 128;

/// What follows from the lengths of a step's sequences. An f32 holds each of these numbers exactly.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum PackingFact {
    /// These two are for each token.
    Position,
    Sequence,
    /// These two are for each sequence.
    Start,
    Length,
    /// For each tile of queries: its first position, and the start and the length of its sequence.
    Tiles,
}

impl PackingFact {
    /// Followed by zeros, up to `len`.
    pub fn values(self, lengths: &[u32], len: usize) -> Vec<f32> {
        let (mut values, mut start) = (Vec::with_capacity(len), 0);
        for (sequence, &length) in (0..).zip(lengths) {
            match self {
                Self::Position => values.extend(0..length),
                Self::Sequence => values.extend((0..length).map(|_| sequence)),
                Self::Start => values.push(start),
                Self::Length => values.push(length),
                Self::Tiles => {
                    let firsts = (0..length).step_by(PACKED_TILE_ROWS);
                    values.extend(firsts.flat_map(|first| [first, start, length]));
                }
            }
            start += length;
        }
        values.resize(len, 0);
        values.into_iter().map(|value| value as f32).collect()
    }
}

impl Recorder {
    /// Whether a tensor with these axes has a row for each token of an encoder's step.
    pub(super) fn is_packed(&self, axes: &[Axis]) -> bool {
        axes.iter()
            .any(|axis| axis.numbers_rows && Some(axis.name) == self.sample.ragged())
    }

    /// The axes that generated code names, as a tensor has them.
    pub(in crate::graph) fn packed(&self, axes: &[Axis]) -> Vec<Axis> {
        let mut axes = axes.to_vec();
        if self.is_packed(&axes) && axes[0].name == TOKENS {
            axes[0] = Axis::of_rows(TOKENS, 1);
        }
        axes
    }

    pub(super) fn packing_fact(&self, fact: PackingFact) -> Tensor {
        let mut known = self.packing_facts.borrow_mut();
        if let Some(&(_, tensor)) = known.iter().find(|it| it.0 == fact) {
            return tensor;
        }
        let text = self.axis(self.sample.ragged().expect("only an encoder packs"));
        let axes = match fact {
            PackingFact::Position | PackingFact::Sequence => self.packed(&[self.tokens(), text]),
            PackingFact::Start | PackingFact::Length => vec![self.tokens()],
            PackingFact::Tiles => {
                let most = text.len / PACKED_TILE_ROWS + self.bucket.tokens;
                vec![Axis::of_rows("tiles", most), Axis::unsplit("words", 3)]
            }
        };
        let tensor = self.given_by_host(InputSource::Packing(fact), &axes);
        known.push((fact, tensor));
        tensor
    }

    /// `None` unless the model is an encoder.
    pub(super) fn packing_rows(&self, fact: PackingFact) -> Result<Option<Matrix>> {
        self.sample
            .ragged()
            .map(|_| self.matrix(self.packing_fact(fact)))
            .transpose()
    }

    /// Where some of the tensors have a row for each token, the others' rows are repeated for their tokens.
    pub(super) fn alike_in_rows(&self, tensors: &[Tensor]) -> Result<Vec<Tensor>> {
        let is_packed = |&tensor: &Tensor| self.is_packed(&self.view(tensor).axes);
        let has_tokens = self.bucket.tokens > 1 && tensors.iter().any(is_packed);
        let repeated = |tensor: &Tensor| match self.view(*tensor).axes.first() {
            Some(&batch) if has_tokens && batch.name == TOKENS && !is_packed(tensor) => {
                self.gathered(*tensor, self.packing_fact(PackingFact::Sequence), batch)
            }
            _ => Ok(*tensor),
        };
        tensors.iter().map(repeated).collect()
    }
}

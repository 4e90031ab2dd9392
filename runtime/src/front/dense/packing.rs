//! An encoder's sequences, which share steps whatever their lengths.

use std::collections::BTreeMap;

use super::signature::{Named, Signature, one_sample};
use super::{Array, Runner};
use crate::core::{Error, Result};
use crate::exec::{Floats, Sample, Step};
use crate::graph::model::Tokens;

pub(super) const MASK: &str = "attention_mask";
pub(crate) const INPUT_IDS: &str = "input_ids";
const MOST_SEQUENCES: usize = 1024;
/// A GPU has a graph for each count of tokens, so there are only this many from one power of two to the next.
const COUNTS_PER_OCTAVE: usize = 8;

/// Its inputs have no padding.
pub(crate) struct Sequence<'a> {
    pub length: usize,
    pub inputs: BTreeMap<&'a str, &'a [f32]>,
}

impl<'a> Sequence<'a> {
    pub fn of_ids(ids: &'a [f32]) -> Self {
        Self {
            length: ids.len(),
            inputs: [(INPUT_IDS, ids)].into(),
        }
    }
}

/// The sequences of a batch that has been measured, without the tokens that its mask hides.
pub(super) fn unpadded<'a>(
    signature: &Signature,
    given: &Named<'a>,
    mask: Option<&Array>,
    batch: usize,
    width: usize,
) -> Result<Vec<Sequence<'a>>> {
    if let Some(Array { shape, values }) = mask
        && (values.len() != batch * width || shape.last() != Some(&width))
    {
        return Err(Error::Request(format!(
            "`{MASK}` has the shape {shape:?}, but the tokens have [{batch}, {width}]"
        )));
    }
    let sequence = |sample: usize| {
        let row = mask.map(|mask| &mask.values[sample * width..][..width]);
        let length = row.map_or(width, |row| row.iter().take_while(|&&it| it == 1.0).count());
        if row.is_some_and(|row| length == 0 || row[length..].iter().any(|&it| it != 0.0)) {
            return Err(Error::Request(format!(
                "row {sample} of `{MASK}` is not some ones and then zeros; only padding on the right is implemented"
            )));
        }
        let input = |(&name, input): (&&'a str, &&'a Array)| {
            let port = signature.input(name)?;
            let values = one_sample(port, input, sample);
            let kept = port
                .token_axes()
                .next()
                .map_or(values.len(), |_| values.len() / width * length);
            Some((name, &values[..kept]))
        };
        Ok(Sequence {
            length,
            inputs: given.iter().filter_map(input).collect(),
        })
    };
    (0..batch).map(sequence).collect()
}

impl Runner {
    /// An encoder's token axis at this length.
    pub(super) fn with_length(&self, length: usize) -> Result<Tokens> {
        let mut tokens = self.tokens;
        tokens
            .set(tokens.ragged().expect("only an encoder packs"), length)
            .map(|()| tokens)
    }

    /// As few steps as the token budget allows, in the sequences' order. A longer one has a step to itself.
    pub(crate) fn pack(
        &self,
        signature: &Signature,
        mut sequences: &[Sequence],
    ) -> Result<Vec<Step>> {
        let most = signature.most_tokens;
        if let Some(index) = sequences
            .iter()
            .position(|it| !(1..=most).contains(&it.length))
        {
            let length = sequences[index].length;
            return Err(Error::Request(format!(
                "sequence {index} has {length} tokens, but the model takes 1 to {most}"
            )));
        }
        let mut steps = Vec::new();
        while !sequences.is_empty() {
            let ends = sequences.iter().scan(0, |end, it| {
                *end += it.length;
                Some(*end)
            });
            let fitting = ends.take_while(|&end| end <= self.token_budget);
            let count = fitting
                .take(MOST_SEQUENCES.min(1 << self.token_budget.ilog2()))
                .count();
            let own;
            (own, sequences) = sequences.split_at(count.max(1));
            steps.push(self.packed_step(signature, own)?);
        }
        Ok(steps)
    }

    fn packed_step(&self, signature: &Signature, sequences: &[Sequence]) -> Result<Step> {
        let total: usize = sequences.iter().map(|it| it.length).sum();
        let rows = total.next_multiple_of((1_usize << total.ilog2()).div_ceil(COUNTS_PER_OCTAVE));
        let mut inputs = BTreeMap::new();
        for port in &signature.inputs {
            let mut values = Vec::new();
            for Sequence { length, inputs } in sequences {
                let own =
                    port.prepare(inputs.get(port.name).copied(), &self.with_length(*length)?)?;
                values.extend(own.ok_or_else(|| {
                    Error::Request(format!("the input `{}` is missing", port.name))
                })?);
            }
            let rows = port
                .token_axes()
                .next()
                .map_or(sequences.len().next_power_of_two(), |_| rows);
            values.resize(rows * port.rows.width, 0.0);
            inputs.insert(port.name.to_owned(), Floats(values).into());
        }
        Ok(signature.step_of(Sample {
            lengths: self.with_length(rows)?.lengths,
            inputs,
            sequences: sequences.iter().map(|it| it.length as u32).collect(),
            pooled: None,
        }))
    }
}

//! The output of every layer, put together from the ranks, for comparing it with another run's.

use std::ops::Range;

use super::Engine;
use super::sequence::Request;
use crate::core::{Error, Result};
use crate::exec::{Reply, Span, Step, answers};
use crate::graph::TapPlace;

/// The last tokens go in one by one, which takes the kernels of decoding.
const DECODED: usize = 3;
/// A traced step keeps every layer's output at once, so it is short.
const TRACED_TOKENS: usize = 64;

/// The rows that a layer gave, as if one rank had run it.
pub struct LayerOutput {
    /// Its path in the checkpoint. Later calls of the same layer have `#2` and so on after it.
    pub name: String,
    pub width: usize,
    pub values: Vec<f32>,
}

impl Engine {
    /// Each layer's output for a prompt, and last the logits. Less is fused
    /// than in other steps.
    #[doc(hidden)]
    pub fn trace_layers(&mut self, tokens: &[u32]) -> Result<Vec<LayerOutput>> {
        self.take_turn_alone(tokens)?;
        let mut outputs = Vec::new();
        for start in (0..tokens.len()).step_by(TRACED_TOKENS) {
            let chunk =
                self.run_alone(tokens, start..tokens.len().min(start + TRACED_TOKENS), true)?;
            if start == 0 {
                outputs = chunk;
            } else {
                outputs
                    .iter_mut()
                    .zip(chunk)
                    .for_each(|(all, more)| all.values.extend(more.values));
            }
        }
        Ok(outputs)
    }

    /// [`Self::trace_layers`], then the logits of a plain prefill and of each of some decode steps.
    #[doc(hidden)]
    pub fn trace(mut self, tokens: &[u32]) -> Result<Vec<LayerOutput>> {
        let mut outputs = self.trace_layers(tokens)?;
        let prompt = tokens.len().saturating_sub(DECODED).max(1);
        let decoding =
            (prompt..tokens.len()).map(|at| (format!("logits of position {at}"), at..at + 1));
        for (name, positions) in [("logits of the prompt".into(), 0..prompt)]
            .into_iter()
            .chain(decoding)
        {
            let logits = self.run_alone(tokens, positions, false)?.remove(0);
            outputs.push(LayerOutput { name, ..logits });
        }
        Ok(outputs)
    }

    /// Checks the tokens as a prompt, and that the whole cache is free for them.
    fn take_turn_alone(&mut self, tokens: &[u32]) -> Result<()> {
        if !self.is_idle() {
            return Err(Error::Request("only an idle engine can trace".into()));
        }
        self.settle()?;
        let id = self.add(Request::new(tokens.to_vec(), 0))?;
        self.cancel(id)
    }

    fn run_alone(
        &mut self,
        tokens: &[u32],
        positions: Range<usize>,
        traced: bool,
    ) -> Result<Vec<LayerOutput>> {
        let rows = positions.len();
        let span = Span {
            start: positions.start,
            pages: (0..self.pages_for(positions.end) as u32).collect(),
            tokens: tokens[positions].to_vec(),
            logits: true,
            ..Span::default()
        };
        let step = Step {
            spans: vec![span],
            traced,
            ..Step::default()
        };
        self.ranks.start(&step)?;
        let mut replies = self.ranks.finish(&step)?;
        replies.retain(|reply| reply.group == 0);
        // Any further rows only fill a bucket.
        let mut outputs = layer_outputs(&replies, self.depth, |_, _| ((0..rows).collect(), rows));
        let values = answers(&step, replies).remove(0).logits;
        outputs.push(LayerOutput {
            name: "logits".into(),
            width: values.len() / rows,
            values,
        });
        Ok(outputs)
    }
}

/// `rows` says where a group's rows of a tap lie, and among how many.
pub(crate) fn layer_outputs(
    replies: &[Reply],
    stages: usize,
    rows: impl Fn(&TapPlace, usize) -> (Vec<usize>, usize),
) -> Vec<LayerOutput> {
    let mut calls = Calls::default();
    for stage in replies.chunks(replies.len() / stages) {
        for (index, (tap, _)) in stage[0].taps.iter().enumerate() {
            calls.add(tap, over_ranks(stage, index, |group| rows(tap, group)));
        }
    }
    calls.outputs
}

fn over_ranks(
    stage: &[Reply],
    tap: usize,
    rows: impl Fn(usize) -> (Vec<usize>, usize),
) -> Vec<f32> {
    let width = stage[0].taps[tap].0.width;
    let mut values = vec![0.0; rows(0).1 * width];
    for reply in stage {
        let ((own, found), rows) = (&reply.taps[tap], rows(reply.group).0.into_iter());
        let places = rows.flat_map(|row| own.columns.iter().map(move |at| row * width + at));
        for (place, &value) in places.zip(&found.0) {
            values[place] = if own.partial {
                values[place] + value
            } else {
                value
            };
        }
    }
    values
}

/// Adds up the parts of each call of a layer. A part that comes again starts another call.
#[derive(Default)]
struct Calls<'a> {
    outputs: Vec<LayerOutput>,
    /// For each output, its layer and the parts that it has.
    parts: Vec<(&'a str, Vec<usize>)>,
}

impl<'a> Calls<'a> {
    fn add(&mut self, tap: &'a TapPlace, values: Vec<f32>) {
        let mut earlier = (0..self.parts.len()).filter(|&call| self.parts[call].0 == tap.name);
        let calls = earlier.clone().count();
        let is_open = |&call: &usize| {
            !self.parts[call].1.contains(&tap.part)
                && self.outputs[call].values.len() == values.len()
        };
        if let Some(call) = earlier.next_back().filter(is_open) {
            self.parts[call].1.push(tap.part);
            self.outputs[call]
                .values
                .iter_mut()
                .zip(values)
                .for_each(|(sum, term)| *sum += term);
        } else {
            let name = if calls == 0 {
                tap.name.clone()
            } else {
                format!("{}#{}", tap.name, calls + 1)
            };
            self.parts.push((&tap.name, vec![tap.part]));
            self.outputs.push(LayerOutput {
                name,
                width: tap.width,
                values,
            });
        }
    }
}

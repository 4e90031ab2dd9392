//! Runs a prompt by itself, and keeps the output of every layer.

use std::ops::Range;

use super::Engine;
use super::sequence::Request;
use crate::core::{Error, Result};
use crate::exec::{SequenceChunk, Step, answers};
use crate::front::layer_outputs::{LayerOutput, layer_outputs};

/// The last tokens go in one by one, which takes the kernels of decoding.
const DECODED: usize = 3;
/// A traced step keeps every layer's output at once, so it is short.
const TRACED_TOKENS: usize = 64;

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
        let chunk = SequenceChunk {
            start: positions.start,
            pages: (0..self.pages_for(positions.end) as u32).collect(),
            tokens: tokens[positions].to_vec(),
            logits: true,
            ..SequenceChunk::default()
        };
        let step = Step {
            chunks: vec![chunk],
            traced,
            ..Step::default()
        };
        self.executor.start(&step)?;
        let mut replies = self.executor.finish(&step)?;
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

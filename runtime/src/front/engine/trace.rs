//! Runs a prompt by itself, and keeps the output of every layer.

use std::iter::once;
use std::ops::Range;

use super::Engine;
use super::block_manager::{Allocation, Reach};
use super::request::Request;
use crate::core::{Error, MAX_LOGIT_ROWS, Result};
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
        self.trace_in_chunks(tokens, TRACED_TOKENS, None)
    }

    /// [`Self::trace_layers`], then the logits of a plain prefill and of each of some decode steps.
    #[doc(hidden)]
    pub fn trace(mut self, tokens: &[u32]) -> Result<Vec<LayerOutput>> {
        let mut outputs = self.trace_layers(tokens)?;
        let prompt = tokens.len().saturating_sub(DECODED).max(1);
        let decoded = prompt..tokens.len();
        let names = decoded.clone().map(|at| format!("logits of position {at}"));
        let names = once("logits of the prompt".into()).chain(names);
        let chunks = once(0..prompt).chain(decoded.map(|at| at..at + 1));
        for (name, mut chunk) in names.zip(self.run_alone(tokens, chunks, false, None)?) {
            outputs.push(LayerOutput {
                name,
                ..chunk.remove(0)
            });
        }
        Ok(outputs)
    }

    /// The output of the role's layers for a sequence that is padded from the position `padding` on.
    pub(crate) fn trace_padded(
        &mut self,
        tokens: &[u32],
        padding: usize,
    ) -> Result<Vec<LayerOutput>> {
        let limits = self.scheduler.limits;
        self.trace_in_chunks(tokens, limits.tokens.min(MAX_LOGIT_ROWS), Some(padding))
    }

    fn trace_in_chunks(
        &mut self,
        tokens: &[u32],
        most: usize,
        padding: Option<usize>,
    ) -> Result<Vec<LayerOutput>> {
        let chunks = (0..tokens.len())
            .step_by(most)
            .map(|start| start..tokens.len().min(start + most));
        let mut chunks = self.run_alone(tokens, chunks, true, padding)?.into_iter();
        let mut outputs = chunks.next().unwrap_or_default();
        for chunk in chunks {
            outputs
                .iter_mut()
                .zip(chunk)
                .for_each(|(all, more)| all.values.extend(more.values));
        }
        Ok(outputs)
    }

    /// Checks the tokens as a prompt, and runs these chunks of them with the whole cache.
    fn run_alone(
        &mut self,
        tokens: &[u32],
        chunks: impl Iterator<Item = Range<usize>>,
        traced: bool,
        padding: Option<usize>,
    ) -> Result<Vec<Vec<LayerOutput>>> {
        if !self.is_idle() {
            return Err(Error::Request("only an idle engine can trace".into()));
        }
        self.settle()?;
        let id = self.add(Request::new(tokens.to_vec(), 0))?;
        self.cancel(id)?;
        let no_room = || Error::Request("cannot trace: the cache has no room".into());
        let allocation = self.scheduler.block_managers[0].allocate(&[], Reach::to(0));
        let mut allocation = allocation.ok_or_else(no_room)?;
        let run = |positions: Range<usize>| {
            let block_manager = &mut self.scheduler.block_managers[0];
            block_manager.commit(&mut allocation, &[], positions.start);
            if !block_manager.extend(&mut allocation, Reach::to(positions.end)) {
                return Err(no_room());
            }
            self.run_chunk(tokens, positions, &allocation, traced, padding)
        };
        let outputs = chunks.map(run).collect();
        self.scheduler.block_managers[0].release(allocation);
        outputs
    }

    fn run_chunk(
        &mut self,
        tokens: &[u32],
        positions: Range<usize>,
        allocation: &Allocation,
        traced: bool,
        padding: Option<usize>,
    ) -> Result<Vec<LayerOutput>> {
        let rows = positions.len();
        let chunk = SequenceChunk {
            start: positions.start,
            block_tables: allocation.tables.clone(),
            slot: allocation.slot as usize,
            tokens: tokens[positions].to_vec(),
            logits: true,
            is_long: tokens.len() > self.scheduler.rules.short_context,
            ..SequenceChunk::default()
        };
        let step = Step {
            chunks: vec![chunk],
            traced,
            padding,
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

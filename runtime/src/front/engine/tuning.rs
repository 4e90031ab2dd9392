//! The steps on which a language model is tuned. They take only pages and slots that no sequence has.

use std::ops::Range;

use super::Engine;
use super::block_manager::{BlockManager, BlockTable};
use crate::core::{
    Device, Error, MAX_LOGIT_ROWS, MAX_STEP_TOKENS, Result, Tuned, Tuning, padded, step_tokens,
};
use crate::exec::tune::TuningRun;
use crate::exec::{SequenceChunk, Step};

/// The positions that each sequence has when decoding is tuned.
const CONTEXT: usize = 256;
const SHORTEST_PROMPT: usize = 64;

/// What one sequence needs of the cache in each group of ranks.
type Borrowed = Vec<BlockTable>;

impl Tuning {
    /// The `max_length` that gives `max_batch` sequences room for every step of tuning.
    #[doc(hidden)]
    pub fn length_for(max_batch: usize) -> usize {
        (CONTEXT + 1).max(MAX_STEP_TOKENS.div_ceil(max_batch))
    }
}

impl Engine {
    /// Measures the tactics of the model's operations, goes by the quickest from then on, and saves
    /// them for later starts. On the CPU there are none.
    ///
    /// It covers each bucket of decoding up to `max_batch`, and prompts of `graph_tokens` or else of
    /// each power of two, as far as the free part of the cache allows. Sequences stay as they are.
    pub fn tune(&mut self, tuning: Tuning) -> Result<Vec<Tuned>> {
        match self.summary.device {
            Device::Cpu => Ok(Vec::new()),
            Device::Cuda => self.run(tuning),
        }
    }

    /// Runs the steps of tuning, on any device.
    #[doc(hidden)]
    pub fn run(&mut self, tuning: Tuning) -> Result<Vec<Tuned>> {
        self.settle()?;
        let prompts = self.prompt_lengths().into_iter().filter_map(|tokens| {
            let capacity = self.borrow(&mut self.block_managers.clone(), tokens)?;
            Some((tokens, self.step_of(&[capacity], 0..tokens)))
        });
        let prompts = Vec::from_iter(prompts);

        let context = CONTEXT.min(self.summary.context - 1).max(1);
        let (mut block_managers, most) = (
            self.block_managers.clone(),
            self.max_batch.div_ceil(self.depth),
        );
        let most = most
            .min(step_tokens(self.depth * block_managers.len()))
            .min(MAX_LOGIT_ROWS);
        let sequences = (0..most).map_while(|_| self.borrow(&mut block_managers, context + 1));
        let sequences = Vec::from_iter(sequences);
        let fills = sequences.chunks(1).map(|one| self.step_of(one, 0..context));
        let fills = Vec::from_iter(fills);
        let batches = (1..=sequences.len()).filter(|&batch| padded(batch) == batch);
        let decodes = batches.map(|batch| self.step_of(&sequences[..batch], context..context + 1));
        let decodes = Vec::from_iter(decodes);
        if prompts.is_empty() && decodes.is_empty() {
            return Err(Error::Request("cannot tune: the cache has no room".into()));
        }

        let (steps, groups) = (prompts.len() + decodes.len(), block_managers.len());
        let mut run = TuningRun::new(&mut *self.executor, tuning, steps, self.shows_progress);
        for step in fills {
            run.executor.start(&step)?;
            run.executor.finish(&step)?;
        }
        for step in decodes {
            run.visit(format!("a batch of {}", step.chunks.len() / groups), step)?;
        }
        for (tokens, step) in prompts {
            run.visit(format!("a prompt of {tokens}"), step)?;
        }
        Ok(run.finish())
    }

    /// Each fills its bucket, so that every row holds real numbers.
    fn prompt_lengths(&self) -> Vec<usize> {
        let most = padded(step_tokens(self.depth * self.block_managers.len()));
        let mut lengths = self.graph_tokens.clone();
        if lengths.is_empty() {
            let powers = (SHORTEST_PROMPT.ilog2()..=most.ilog2()).map(|power| 1 << power);
            lengths = powers.chain([most]).collect();
        }
        lengths.sort_unstable();
        lengths.dedup();
        lengths.retain(|&tokens| tokens <= most.min(self.summary.context));
        lengths
    }

    /// Takes from copies of the pools, since nothing else runs until tuning has ended.
    fn borrow(&self, block_managers: &mut [BlockManager], positions: usize) -> Option<Borrowed> {
        let take = |block_manager: &mut BlockManager| {
            let mut block_table = BlockTable::default();
            (block_manager.extend(&mut block_table, self.pages_for(positions)))
                .then_some(block_table)
        };
        block_managers.iter_mut().map(take).collect()
    }

    /// Scattered tokens at these positions of each sequence, in every group.
    fn step_of(&self, sequences: &[Borrowed], positions: Range<usize>) -> Step {
        let chunk = |group: usize, block_table: &BlockTable| {
            let slot = block_table.slot.unwrap_or(0) as usize;
            let token = |at| ((slot * CONTEXT + at) * 7919 % self.summary.vocabulary) as u32;
            SequenceChunk {
                group,
                tokens: positions.clone().map(token).collect(),
                start: positions.start,
                pages: block_table.pages.clone(),
                slot,
                sampled: positions.end..positions.end + 1,
                ..SequenceChunk::default()
            }
        };
        let of_group = |group| {
            sequences
                .iter()
                .map(move |capacity| chunk(group, &capacity[group]))
        };
        Step {
            chunks: (0..self.block_managers.len()).flat_map(of_group).collect(),
            ..Step::default()
        }
    }
}

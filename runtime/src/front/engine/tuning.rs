//! The steps on which a language model is tuned. They take only pages and slots that no sequence has.

use std::ops::Range;

use super::Engine;
use super::block_manager::{Allocation, Reach};
use crate::core::{Device, Error, MAX_STEP_TOKENS, Result, Tuned, Tuning, padded};
use crate::exec::tune::TuningRun;
use crate::exec::{SequenceChunk, Step};

/// The positions that each sequence has when decoding is tuned.
const CONTEXT: usize = 256;
const SHORTEST_PROMPT: usize = 64;

/// What one sequence needs of the cache in each group of ranks.
type Borrowed = Vec<Allocation>;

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
            Device::Cuda => {
                let tuned = self.run(tuning)?;
                let step = Step {
                    warms_up: true,
                    ..Step::default()
                };
                self.executor.start(&step)?;
                self.executor.finish(&step).map(|_| tuned)
            }
        }
    }

    /// Runs the steps of tuning, on any device.
    #[doc(hidden)]
    pub fn run(&mut self, tuning: Tuning) -> Result<Vec<Tuned>> {
        self.settle()?;
        let prompts = self.prompt_lengths().into_iter().filter_map(|tokens| {
            let borrowed = [self.borrow(tokens)?];
            let step = self.step_of(&borrowed, 0..tokens);
            borrowed.into_iter().for_each(|one| self.give_back(one));
            Some((tokens, step))
        });
        let prompts = Vec::from_iter(prompts);

        let context = CONTEXT.min(self.summary.context - 1).max(1);
        let sequences =
            (0..self.scheduler.limits.sequences).map_while(|_| self.borrow(context + 1));
        let sequences = Vec::from_iter(sequences);
        let fills = sequences.chunks(1).map(|one| self.step_of(one, 0..context));
        let fills = Vec::from_iter(fills);
        let batches = (1..=sequences.len()).filter(|&batch| padded(batch) == batch);
        let decodes = batches.map(|batch| self.step_of(&sequences[..batch], context..context + 1));
        let decodes = Vec::from_iter(decodes);
        // Nothing else runs until tuning has ended.
        sequences.into_iter().for_each(|one| self.give_back(one));
        if prompts.is_empty() && decodes.is_empty() {
            return Err(Error::Request("cannot tune: the cache has no room".into()));
        }

        let (steps, groups) = (
            prompts.len() + decodes.len(),
            self.scheduler.block_managers.len(),
        );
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
        let most = padded(self.scheduler.limits.tokens);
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

    fn borrow(&mut self, positions: usize) -> Option<Borrowed> {
        let block_managers = self.scheduler.block_managers.iter_mut();
        let groups = block_managers.len();
        let borrowed =
            Vec::from_iter(block_managers.map_while(|it| it.allocate(&[], Reach::to(positions))));
        if borrowed.len() == groups {
            return Some(borrowed);
        }
        self.give_back(borrowed);
        None
    }

    fn give_back(&mut self, borrowed: Borrowed) {
        let block_managers = self.scheduler.block_managers.iter_mut();
        block_managers
            .zip(borrowed)
            .for_each(|(it, allocation)| it.release(allocation));
    }

    /// Scattered tokens at these positions of each sequence, in every group.
    fn step_of(&self, sequences: &[Borrowed], positions: Range<usize>) -> Step {
        let chunk = |group: usize, allocation: &Allocation| {
            let slot = allocation.slot as usize;
            let token = |at| ((slot * CONTEXT + at) * 7919 % self.summary.vocabulary) as u32;
            SequenceChunk {
                group,
                tokens: positions.clone().map(token).collect(),
                start: positions.start,
                block_tables: allocation.tables.clone(),
                slot,
                sampled: positions.end..positions.end + 1,
                ..SequenceChunk::default()
            }
        };
        let of_group = |group| {
            sequences
                .iter()
                .map(move |borrowed| chunk(group, &borrowed[group]))
        };
        Step {
            chunks: (0..self.scheduler.block_managers.len())
                .flat_map(of_group)
                .collect(),
            ..Step::default()
        }
    }
}

//! The steps on which a language model is tuned. They take only places that no sequence has.

use std::ops::Range;

use super::Engine;
use super::pool::{Held, Pool};
use crate::core::{
    Device, Error, MAX_STEP_TOKENS, MAX_WANTED_ROWS, Result, Tuned, Tuning, padded, step_tokens,
};
use crate::exec::tune::Tour;
use crate::exec::{Span, Step};

/// The positions that each sequence has when decoding is tuned.
const CONTEXT: usize = 256;
const SHORTEST_PROMPT: usize = 64;

/// The places of one sequence in each group of ranks.
type Borrowed = Vec<Held>;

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
            Device::Cuda => self.tour(tuning),
        }
    }

    /// Runs the steps of tuning, on any device.
    #[doc(hidden)]
    pub fn tour(&mut self, tuning: Tuning) -> Result<Vec<Tuned>> {
        self.settle()?;
        let prompts = self.prompt_lengths().into_iter().filter_map(|tokens| {
            let places = self.borrow(&mut self.pools.clone(), tokens)?;
            Some((tokens, self.step_of(&[places], 0..tokens)))
        });
        let prompts = Vec::from_iter(prompts);

        let context = CONTEXT.min(self.summary.context - 1).max(1);
        let (mut pools, most) = (self.pools.clone(), self.max_batch.div_ceil(self.depth));
        let most = most
            .min(step_tokens(self.depth * pools.len()))
            .min(MAX_WANTED_ROWS);
        let sequences = (0..most).map_while(|_| self.borrow(&mut pools, context + 1));
        let sequences = Vec::from_iter(sequences);
        let fills = sequences.chunks(1).map(|one| self.step_of(one, 0..context));
        let fills = Vec::from_iter(fills);
        let batches = (1..=sequences.len()).filter(|&batch| padded(batch) == batch);
        let decodes = batches.map(|batch| self.step_of(&sequences[..batch], context..context + 1));
        let decodes = Vec::from_iter(decodes);
        if prompts.is_empty() && decodes.is_empty() {
            return Err(Error::Request("cannot tune: the cache has no room".into()));
        }

        let (steps, groups) = (prompts.len() + decodes.len(), pools.len());
        let mut tour = Tour::new(&mut *self.ranks, tuning, steps, self.shows_progress);
        for step in fills {
            tour.ranks.start(&step)?;
            tour.ranks.finish(&step)?;
        }
        for step in decodes {
            tour.visit(format!("a batch of {}", step.spans.len() / groups), step)?;
        }
        for (tokens, step) in prompts {
            tour.visit(format!("a prompt of {tokens}"), step)?;
        }
        Ok(tour.finish())
    }

    /// Each fills its bucket, so that every row holds real numbers.
    fn prompt_lengths(&self) -> Vec<usize> {
        let most = padded(step_tokens(self.depth * self.pools.len()));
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
    fn borrow(&self, pools: &mut [Pool], positions: usize) -> Option<Borrowed> {
        let take = |pool: &mut Pool| {
            let mut held = Held::default();
            (pool.extend(&mut held, self.pages_for(positions))).then_some(held)
        };
        pools.iter_mut().map(take).collect()
    }

    /// Scattered tokens at these positions of each sequence, in every group.
    fn step_of(&self, sequences: &[Borrowed], positions: Range<usize>) -> Step {
        let span = |group: usize, held: &Held| {
            let slot = held.slot.unwrap_or(0) as usize;
            let token = |at| ((slot * CONTEXT + at) * 7919 % self.summary.vocabulary) as u32;
            Span {
                group,
                tokens: positions.clone().map(token).collect(),
                start: positions.start,
                pages: held.pages.clone(),
                slot,
                drawn: positions.end..positions.end + 1,
                ..Span::default()
            }
        };
        let of_group = |group| {
            sequences
                .iter()
                .map(move |places| span(group, &places[group]))
        };
        Step {
            spans: (0..self.pools.len()).flat_map(of_group).collect(),
            ..Step::default()
        }
    }
}

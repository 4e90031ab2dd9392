//! Chooses the tokens of each step: first come, first served, with chunked prefill and preemption.
//!
//! A step looks at the running sequences and at the head of the queue, however long that is.

use std::collections::BTreeMap;

use rayon::prelude::*;

use super::block_manager::BlockManager;
use super::request::{Acceptance, Event, Finish, Request, SequenceId, Stats};
use super::sequence::{Budget, Rules, Sequence, Ticket};
use crate::core::{Error, MAX_LOGIT_ROWS, Options, PAGE_TOKENS, Result, StepLimits};
use crate::exec::{CacheCapacity, CacheGroup, CacheGroups, ChunkOutput, SequenceChunk, Step};
use crate::front::summary::Summary;

/// In choosing a group of ranks, a running sequence weighs as much as this many cached pages.
const PAGES_PER_SEQUENCE: isize = 4;

pub(super) struct Scheduler {
    pub rules: Rules,
    pub limits: StepLimits,
    pub acceptance: Acceptance,
    /// One for each group of ranks.
    pub block_managers: Vec<BlockManager>,
    max_batch: usize,
    micro_batches: usize,

    /// Those that have pages, oldest first. Older sequences get tokens and pages before younger ones.
    running: Vec<Sequence>,
    waiting: BTreeMap<SequenceId, Sequence>,
    steps: u64,
    preemptions: usize,
}

/// A step, with a ticket for each chunk.
pub(super) struct Scheduled {
    pub number: u64,
    pub step: Step,
    pub tickets: Vec<Ticket>,
}

/// The step that is being put together.
struct Batch {
    /// One for each group of ranks.
    budgets: Vec<Budget>,
    /// How many more sequences it takes.
    seats: usize,
    chunks: Vec<(SequenceChunk, Ticket)>,
}

impl Batch {
    fn has_room(&self, group: usize) -> bool {
        let Budget { tokens, rows } = self.budgets[group];
        self.seats > 0 && tokens > 0 && rows > 0
    }

    fn push(&mut self, sequence: &mut Sequence, block_manager: &mut BlockManager) {
        let budget = &mut self.budgets[sequence.group];
        let chunk = sequence.take_chunk(block_manager, *budget);
        budget.tokens -= chunk.tokens.len();
        budget.rows -= chunk.logit_rows().max(1);
        self.seats -= 1;
        self.chunks.push((chunk, sequence.ticket()));
    }
}

impl Scheduler {
    pub fn new(
        summary: &Summary,
        groups: &CacheGroups,
        capacity: CacheCapacity,
        options: &Options,
    ) -> Self {
        let limits = options.step_limits(summary.device);
        let room = |group: &CacheGroup| {
            let alone = CacheGroup::sliding(
                group.window.min(summary.context),
                1,
                limits.tokens.min(options.chunk),
            );
            match group.pages(capacity) {
                pages if pages >= alone.most_pages => usize::MAX,
                pages => pages * PAGE_TOKENS,
            }
        };
        let has_state = summary.state_bytes > 0;
        let block_manager = |_| BlockManager::new(groups, capacity, has_state);
        Self {
            rules: Rules {
                vocabulary: summary.vocabulary,
                room: groups.0.iter().map(room).fold(summary.context, usize::min),
                max_length: options.max_length.unwrap_or(usize::MAX),
                chunk: options.chunk,
                drafts: options.drafts,
                caches_prefixes: options.prefix_caching,
                has_state,
                short_context: summary.short_context.unwrap_or(usize::MAX),
            },
            limits,
            acceptance: Acceptance::default(),
            block_managers: (0..options.mapping.attention_dp)
                .map(block_manager)
                .collect(),
            max_batch: options.max_batch,
            micro_batches: options.micro_batches(),
            running: Vec::new(),
            waiting: BTreeMap::new(),
            steps: 0,
            preemptions: 0,
        }
    }

    pub fn is_idle(&self) -> bool {
        self.running.is_empty() && self.waiting.is_empty()
    }

    pub fn is_waiting(&self, id: SequenceId) -> bool {
        self.waiting.contains_key(&id)
    }

    pub fn stats(&self) -> Stats {
        let usages = self.block_managers.iter().map(BlockManager::usage);
        Stats {
            running: self.running.len(),
            waiting: self.waiting.len(),
            cache_usage: usages.sum::<f64>() / self.block_managers.len() as f64,
            preemptions: self.preemptions,
        }
    }

    pub fn add(&mut self, id: SequenceId, request: Request) {
        self.waiting
            .insert(id, Sequence::new(id, request, self.rules));
    }

    pub fn cancel(&mut self, id: SequenceId) -> Result<()> {
        if self.waiting.remove(&id).is_none() {
            self.take_out(self.index(id)?);
        }
        Ok(())
    }

    pub fn roll_back(&mut self, id: SequenceId, keep: usize) -> Result<()> {
        if let Some(waiting) = self.waiting.get_mut(&id) {
            return waiting.truncate(keep);
        }
        let index = self.index(id)?;
        let sequence = &mut self.running[index];
        sequence.truncate(keep)?;
        if self.rules.has_state
            || sequence.has_crossed()
            || !sequence.roll_back(&mut self.block_managers[sequence.group])
        {
            self.preempt(index);
        }
        Ok(())
    }

    /// After a step has failed, nothing is known of what the cache holds.
    pub fn forget_cache(&mut self) {
        (0..self.running.len())
            .rev()
            .for_each(|index| self.preempt(index));
        self.block_managers
            .iter_mut()
            .for_each(BlockManager::forget_prefixes);
    }

    /// The next tokens of the oldest sequences that have any. Those that step number `after` samples
    /// count too, although they are not known yet.
    pub fn schedule(&mut self, after: Option<u64>) -> Option<Scheduled> {
        let whole = Budget {
            tokens: self.limits.tokens,
            rows: MAX_LOGIT_ROWS,
        };
        let sequences = (self.running.len() + self.waiting.len()).min(self.max_batch);
        let mut batch = Batch {
            budgets: vec![whole; self.block_managers.len()],
            seats: sequences.div_ceil(self.micro_batches),
            chunks: Vec::new(),
        };
        if self.continue_running(&mut batch, after) {
            self.admit(&mut batch);
        }
        batch.chunks.sort_by_key(|(chunk, _)| chunk.group);
        let (chunks, tickets): (Vec<_>, Vec<_>) = batch.chunks.into_iter().unzip();
        self.steps += 1;
        self.number(Scheduled {
            number: self.steps,
            step: Step {
                chunks,
                ..Step::default()
            },
            tickets,
        })
    }

    /// Tells each sequence where its chunk is. `None` for an empty step.
    fn number(&mut self, mut next: Scheduled) -> Option<Scheduled> {
        for (index, (chunk, &ticket)) in next.step.chunks.iter().zip(&next.tickets).enumerate() {
            let place = self.holder(ticket).expect("it has just been scheduled");
            self.running[place].latest_chunk = (next.number, index);
            next.step.awaits_edits |= self.running[place].has_edits() && !chunk.sampled.is_empty();
        }
        (!next.tickets.is_empty()).then_some(next)
    }

    /// Says whether each had the pages that it needed.
    fn continue_running(&mut self, batch: &mut Batch, after: Option<u64>) -> bool {
        let (mut index, mut had_pages) = (0, true);
        while let Some(sequence) = self.running.get_mut(index) {
            let (group, follows) = (sequence.group, sequence.is_waiting());
            if !batch.has_room(group)
                || follows && !after.is_some_and(|step| sequence.can_follow(step))
            {
                index += 1;
                continue;
            }
            let reach = sequence.reach(batch.budgets[group]);
            if self.block_managers[group].extend(&mut sequence.allocation, reach) {
                batch.push(sequence, &mut self.block_managers[group]);
                index += 1;
                continue;
            }
            had_pages = false;
            // The oldest always makes progress. But the step under way may yet free pages, or end this sequence.
            match self.running.iter().rposition(|other| other.group == group) {
                Some(youngest) if youngest > index && !follows => {
                    self.preemptions += 1;
                    self.preempt(youngest);
                }
                _ => index += 1,
            }
        }
        had_pages
    }

    fn admit(&mut self, batch: &mut Batch) {
        if self.waiting.is_empty() {
            return;
        }
        // For each group, its sequences and the pages that are reserved for them.
        let mut loads = vec![(0, 0); self.block_managers.len()];
        for sequence in &self.running {
            loads[sequence.group].0 += 1;
            loads[sequence.group].1 += sequence.reserved_pages();
        }
        while self.running.len() < self.max_batch
            && let Some(mut oldest) = self.waiting.first_entry()
        {
            let sequence = oldest.get_mut();
            let mut groups =
                Vec::from_iter((0..loads.len()).filter(|&group| batch.has_room(group)));
            groups.sort_by_cached_key(|&group| {
                let cached = self.block_managers[group].cached_prefix(sequence.prefix());
                loads[group].0 * PAGES_PER_SEQUENCE - cached as isize
            });
            let starts_in = |&group: &usize| {
                let (block_manager, (others, reserved)) =
                    (&mut self.block_managers[group], loads[group]);
                if !sequence.start(block_manager, batch.budgets[group]) {
                    return false;
                }
                let reserved = reserved + sequence.reserved_pages();
                let fits = others == 0
                    || block_manager
                        .free_pages()
                        .is_none_or(|free| free >= reserved);
                if !fits {
                    sequence.stop(block_manager);
                }
                fits
            };
            // No younger sequence goes ahead of it.
            let Some(group) = groups.into_iter().find(starts_in) else {
                return;
            };
            let mut sequence = oldest.remove();
            loads[group] = (
                loads[group].0 + 1,
                loads[group].1 + sequence.reserved_pages(),
            );
            sequence.group = group;
            batch.push(&mut sequence, &mut self.block_managers[group]);
            let place = self.running.partition_point(|other| other.id < sequence.id);
            self.running.insert(place, sequence);
        }
    }

    /// Puts in the tokens that a step was scheduled without, and drops the chunks that are void.
    pub fn fill_in(
        &mut self,
        Scheduled {
            number,
            step,
            tickets,
        }: Scheduled,
    ) -> Option<Scheduled> {
        let filled = step
            .chunks
            .into_iter()
            .zip(tickets)
            .filter_map(|(mut chunk, ticket)| {
                let place = self.holder(ticket)?;
                if chunk.follows.is_some() {
                    self.running[place].fill_in(&mut chunk);
                }
                Some((chunk, ticket))
            });
        let (chunks, tickets) = filled.unzip();
        self.number(Scheduled {
            number,
            step: Step {
                chunks,
                ..Step::default()
            },
            tickets,
        })
    }

    pub fn list_edits(&mut self, Scheduled { step, tickets, .. }: &mut Scheduled) {
        let mut chunks = Vec::from_iter(self.running.iter().map(|_| None));
        for (chunk, &ticket) in step.chunks.iter_mut().zip(&*tickets) {
            if let Some(place) = self.holder(ticket) {
                chunks[place] = Some(chunk);
            }
        }
        let pairs = self
            .running
            .iter_mut()
            .zip(chunks)
            .filter(|(sequence, _)| sequence.has_edits());
        let pairs = Vec::from_iter(pairs.filter_map(|(sequence, chunk)| Some((sequence, chunk?))));
        pairs
            .into_par_iter()
            .for_each(|(sequence, chunk)| sequence.list_edits(chunk));
    }

    /// Takes in the outputs of a step, and lets go of the sequences that it ends.
    pub fn advance(&mut self, done: Scheduled, outputs: Vec<ChunkOutput>) -> Vec<Event> {
        let (mut events, mut ended) = (Vec::with_capacity(outputs.len()), Vec::new());
        for ((chunk, ticket), output) in done.step.chunks.iter().zip(done.tickets).zip(outputs) {
            let Some(place) = self.holder(ticket) else {
                continue;
            };
            self.acceptance.drafted += chunk.draft_tokens().len();
            self.acceptance.accepted += output.tokens.len().saturating_sub(1);
            let sequence = &mut self.running[place];
            sequence.advance(chunk, output, &mut events);
            let finish = events.last().and_then(|event| event.finish);
            if finish != Some(Finish::Overflow) {
                sequence.commit(&mut self.block_managers[sequence.group]);
            }
            if finish.is_some() {
                sequence.stop(&mut self.block_managers[sequence.group]);
                ended.push(sequence.id);
            } else if sequence.has_crossed() {
                self.preempt(place);
            }
        }
        ended.sort_unstable();
        self.running
            .retain(|sequence| ended.binary_search(&sequence.id).is_err());
        events
    }

    fn take_out(&mut self, index: usize) -> Sequence {
        let mut sequence = self.running.remove(index);
        sequence.stop(&mut self.block_managers[sequence.group]);
        sequence
    }

    /// It starts again from whatever the prefix cache then has.
    fn preempt(&mut self, index: usize) {
        let sequence = self.take_out(index);
        self.waiting.insert(sequence.id, sequence);
    }

    /// The place of the running sequence for which a chunk still counts.
    fn holder(&self, ticket: Ticket) -> Option<usize> {
        let place = self
            .running
            .binary_search_by_key(&ticket.0, |sequence| sequence.id);
        place
            .ok()
            .filter(|&place| self.running[place].ticket() == ticket)
    }

    fn index(&self, id: SequenceId) -> Result<usize> {
        let index = self
            .running
            .binary_search_by_key(&id, |sequence| sequence.id);
        index.map_err(|_| Error::Request(format!("{id:?} has already finished")))
    }
}

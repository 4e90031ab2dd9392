//! Chooses the tokens of the next step, and allocates their pages and slots.

use std::cmp::Reverse;

use super::Engine;
use super::sequence::{Sequence, Ticket};
use crate::core::{MAX_LOGIT_ROWS, step_tokens};
use crate::exec::{SequenceChunk, Step};

/// What one group of ranks can still take in a step.
#[derive(Clone, Copy)]
pub(super) struct Room {
    pub tokens: usize,
    /// Of logits.
    pub rows: usize,
}

impl Room {
    const NONE: Self = Self { tokens: 0, rows: 0 };

    fn is_left(self) -> bool {
        self.tokens > 0 && self.rows > 0
    }
}

impl Engine {
    /// The next tokens of the oldest sequences that have any. Chunks of one prompt follow each
    /// other through the stages, but a drawn token must come back before it can go in.
    pub(super) fn schedule(&mut self) -> Option<(Step, Vec<Ticket>)> {
        let (running, groups) = (self.sequences.len(), self.block_managers.len());
        let whole = Room {
            tokens: step_tokens(self.depth * groups),
            rows: MAX_LOGIT_ROWS,
        };
        let mut rooms = vec![whole; groups];
        let mut chosen: Vec<(SequenceChunk, Ticket)> = Vec::new();
        for index in 0..running {
            if chosen.len() == running.div_ceil(self.depth) {
                break;
            }
            if self.sequences[index].is_waiting() {
                continue;
            }
            if groups > 1 && self.sequences[index].block_table.slot.is_none() {
                self.sequences[index].group = self.group_for(index, &rooms);
            }
            let room = &mut rooms[self.sequences[index].group];
            if !room.is_left() || !self.allocate(index) {
                // No younger sequence goes ahead of it.
                *room = Room::NONE;
                continue;
            }
            let sequence = &mut self.sequences[index];
            let chunk = sequence.take_chunk(*room, self.chunk, self.drafts);
            room.tokens -= chunk.tokens.len();
            room.rows -= chunk.logit_rows();
            chosen.push((chunk, sequence.ticket()));
        }
        chosen.sort_by_key(|(chunk, _)| chunk.group);
        let (chunks, tickets): (Vec<_>, _) = chosen.into_iter().unzip();
        let step = Step {
            chunks,
            profiled: self.timings.is_some(),
            ..Step::default()
        };
        (!step.chunks.is_empty()).then_some((step, tickets))
    }

    /// The step after the one under way, if it is sure to be one more token of the same sequences.
    /// One that turns out to have stopped wastes its part, as if it had been cancelled.
    pub(super) fn schedule_async(&mut self) -> Option<(Step, Vec<Ticket>)> {
        let (last, tickets) = self.under_way.front()?;
        let is_open = self.executor.supports_async_scheduling()
            && self.under_way.len() == 1
            && self.replies.is_empty()
            && self.timings.is_none();
        let running = &self.sequences;
        let goes_on = is_open
            && last.only_samples()
            && last.chunks.iter().all(|chunk| chunk.sampled.len() == 1)
            && running
                .iter()
                .map(Sequence::ticket)
                .eq(tickets.iter().copied())
            && running.iter().all(Sequence::can_schedule_async);
        let tickets = goes_on.then(|| tickets.clone())?;
        for index in 0..tickets.len() {
            let pages = self.pages_for(self.sequences[index].len() + 1);
            let sequence = &mut self.sequences[index];
            self.block_managers[sequence.group]
                .extend(&mut sequence.block_table, pages)
                .then_some(())?;
        }
        let running = self.sequences[..tickets.len()].iter_mut();
        let step = Step {
            chunks: running.map(Sequence::take_async_chunk).collect(),
            is_async: true,
            ..Step::default()
        };
        Some((step, tickets))
    }

    /// Of the groups that could start a sequence now, the one with the fewest, and then the emptiest.
    fn group_for(&self, index: usize, rooms: &[Room]) -> usize {
        let needed = self.pages_needed(index);
        let mut served = vec![0; rooms.len()];
        for sequence in self
            .sequences
            .iter()
            .filter(|it| it.block_table.slot.is_some())
        {
            served[sequence.group] += 1;
        }
        let load = |&group: &usize| {
            let block_manager = &self.block_managers[group];
            let has_room = block_manager.has_room(&self.sequences[index].block_table, needed);
            (
                !has_room || !rooms[group].is_left(),
                served[group],
                Reverse(block_manager.free_pages()),
            )
        };
        (0..rooms.len()).min_by_key(load).unwrap_or(0)
    }

    fn pages_needed(&self, index: usize) -> usize {
        self.pages_for(self.sequences[index].reach(self.drafts))
    }

    /// Gives a sequence a slot, and pages for all its tokens. One that is running takes pages from the
    /// youngest of its group if it must, which then start again: so the oldest always makes progress.
    fn allocate(&mut self, index: usize) -> bool {
        let needed = self.pages_needed(index);
        let (older, younger) = self.sequences.split_at_mut(index + 1);
        let sequence = &mut older[index];
        let (group, block_manager) = (sequence.group, &mut self.block_managers[sequence.group]);
        let mut victims = younger.iter_mut().rev().filter(|it| it.group == group);
        while !block_manager.extend(&mut sequence.block_table, needed) {
            match victims.next() {
                Some(victim) if sequence.block_table.slot.is_some() => {
                    victim.forget_cache();
                    block_manager.release(&mut victim.block_table);
                }
                _ => return false,
            }
        }
        true
    }
}

//! Chooses the tokens of the next step, and finds them places.

use std::cmp::Reverse;

use super::Engine;
use super::sequence::{Sequence, Ticket};
use crate::core::{MAX_WANTED_ROWS, step_tokens};
use crate::exec::{Span, Step};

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
        let (running, groups) = (self.sequences.len(), self.pools.len());
        let whole = Room {
            tokens: step_tokens(self.depth * groups),
            rows: MAX_WANTED_ROWS,
        };
        let mut rooms = vec![whole; groups];
        let mut chosen: Vec<(Span, Ticket)> = Vec::new();
        for index in 0..running {
            if chosen.len() == running.div_ceil(self.depth) {
                break;
            }
            if self.sequences[index].is_waiting() {
                continue;
            }
            if groups > 1 && self.sequences[index].held.slot.is_none() {
                self.sequences[index].group = self.group_for(index, &rooms);
            }
            let room = &mut rooms[self.sequences[index].group];
            if !room.is_left() || !self.find_places(index) {
                // No younger sequence goes ahead of it.
                *room = Room::NONE;
                continue;
            }
            let sequence = &mut self.sequences[index];
            let span = sequence.take_span(*room, self.chunk, self.drafts);
            room.tokens -= span.tokens.len();
            room.rows -= span.wanted();
            chosen.push((span, sequence.ticket()));
        }
        chosen.sort_by_key(|(span, _)| span.group);
        let (spans, tickets): (Vec<_>, _) = chosen.into_iter().unzip();
        let step = Step {
            spans,
            profiled: self.timings.is_some(),
            ..Step::default()
        };
        (!step.spans.is_empty()).then_some((step, tickets))
    }

    /// The step after the one under way, if it is sure to be one more token of the same sequences.
    /// One that turns out to have stopped wastes its part, as if it had been cancelled.
    pub(super) fn follow(&mut self) -> Option<(Step, Vec<Ticket>)> {
        let (last, tickets) = self.under_way.front()?;
        let is_open = self.ranks.runs_ahead()
            && self.under_way.len() == 1
            && self.replies.is_empty()
            && self.timings.is_none();
        let running = &self.sequences;
        let goes_on = is_open
            && last.only_draws()
            && last.spans.iter().all(|span| span.drawn.len() == 1)
            && running
                .iter()
                .map(Sequence::ticket)
                .eq(tickets.iter().copied())
            && running.iter().all(Sequence::can_run_ahead);
        let tickets = goes_on.then(|| tickets.clone())?;
        for index in 0..tickets.len() {
            let pages = self.pages_for(self.sequences[index].len() + 1);
            let sequence = &mut self.sequences[index];
            self.pools[sequence.group]
                .extend(&mut sequence.held, pages)
                .then_some(())?;
        }
        let running = self.sequences[..tickets.len()].iter_mut();
        let step = Step {
            spans: running.map(Sequence::take_following_span).collect(),
            follows: true,
            ..Step::default()
        };
        Some((step, tickets))
    }

    /// Of the groups that could start a sequence now, the one with the fewest, and then the emptiest.
    fn group_for(&self, index: usize, rooms: &[Room]) -> usize {
        let needed = self.pages_needed(index);
        let mut served = vec![0; rooms.len()];
        for sequence in self.sequences.iter().filter(|it| it.held.slot.is_some()) {
            served[sequence.group] += 1;
        }
        let load = |&group: &usize| {
            let pool = &self.pools[group];
            let has_room = pool.has_room(&self.sequences[index].held, needed);
            (
                !has_room || !rooms[group].is_left(),
                served[group],
                Reverse(pool.free_pages()),
            )
        };
        (0..rooms.len()).min_by_key(load).unwrap_or(0)
    }

    fn pages_needed(&self, index: usize) -> usize {
        self.pages_for(self.sequences[index].reach(self.drafts))
    }

    /// Gives a sequence a slot, and pages for all its tokens. One that is running takes pages from the
    /// youngest of its group if it must, which then start again: so the oldest always makes progress.
    fn find_places(&mut self, index: usize) -> bool {
        let needed = self.pages_needed(index);
        let (older, younger) = self.sequences.split_at_mut(index + 1);
        let sequence = &mut older[index];
        let (group, pool) = (sequence.group, &mut self.pools[sequence.group]);
        let mut victims = younger.iter_mut().rev().filter(|it| it.group == group);
        while !pool.extend(&mut sequence.held, needed) {
            match victims.next() {
                Some(victim) if sequence.held.slot.is_some() => {
                    victim.forget_cache();
                    pool.release(&mut victim.held);
                }
                _ => return false,
            }
        }
        true
    }
}

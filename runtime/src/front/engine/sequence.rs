//! One sequence: how far it has come, and its chunk of each step.

use std::mem;
use std::ops::Range;

use super::block_manager::{Allocation, BlockManager, Reach};
use super::prefix::{PageHash, PageHashes};
use super::request::{Event, Finish, Request, SequenceId};
use crate::core::{Error, PAGE_TOKENS, ProcessorState, Result, Sampling};
use crate::exec::{BlockTable, ChunkOutput, SequenceChunk};

/// Many requests have a `max_tokens` far beyond where they stop.
const MOST_RESERVED_TOKENS: usize = 1024;

/// Names a sequence until it goes back, which voids its chunks that are under way.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Ticket(pub SequenceId, u64);

/// What all sequences of an engine go by.
#[derive(Clone, Copy)]
pub(super) struct Rules {
    pub vocabulary: usize,
    /// The most positions that can be run.
    pub room: usize,
    /// The most that the caller expects.
    pub max_length: usize,
    /// The most tokens in a chunk, drafts aside.
    pub chunk: usize,
    pub drafts: usize,
    pub caches_prefixes: bool,
    pub has_state: bool,
    /// With LongRoPE, a sequence that grows past this length is read again.
    pub short_context: usize,
}

/// What one group of ranks can still take in a step.
#[derive(Clone, Copy, Default)]
pub(super) struct Budget {
    pub tokens: usize,
    /// Of logits. A chunk without any counts as one.
    pub rows: usize,
}

pub(super) struct Sequence {
    pub id: SequenceId,
    /// The group of ranks whose cache its pages are in.
    pub group: usize,
    pub allocation: Allocation,
    /// The number of the step that has its latest chunk, and that chunk's index.
    pub latest_chunk: (u64, usize),
    rules: Rules,
    /// The prompt, then what was generated.
    tokens: Vec<u32>,
    /// Drafts of the tokens after those.
    draft_tokens: Vec<u32>,
    /// How many of `tokens` are in the cache.
    cached: usize,
    /// How many are in the cache or under way. One may still be being sampled.
    sent: usize,
    /// How many came from the prefix cache when it first ran.
    reused: Option<usize>,
    hashes: Option<PageHashes>,
    /// The positions at which it takes a snapshot of its state, if it has yet to pass them.
    snapshots: [usize; 2],
    /// Whether its cache is that of a sequence past the short context.
    is_long: bool,
    setbacks: u64,
    /// The positions whose logits or logprobs the caller still waits for.
    owed: Range<usize>,
    /// The length at which `max_tokens` is reached.
    end: usize,
    sampling: Sampling,
    processors: Option<ProcessorState>,
    stop: Vec<u32>,
    ignore_eos: bool,
    logits: bool,
    logprobs: Option<usize>,
    prompt_logprobs: Option<usize>,
}

impl Sequence {
    pub fn new(id: SequenceId, request: Request, rules: Rules) -> Self {
        let Request {
            prompt,
            max_tokens,
            sampling,
            processors,
            stop,
            ignore_eos,
            logits,
            logits_from,
            logprobs,
            prompt_logprobs,
            mask,
            cache_salt,
        } = request;
        let hashes = || PageHashes::new(cache_salt.as_deref(), rules.drafts > 0);
        Self {
            id,
            group: 0,
            allocation: Allocation::default(),
            latest_chunk: (0, 0),
            rules,
            draft_tokens: Vec::new(),
            cached: 0,
            sent: 0,
            reused: None,
            hashes: rules.caches_prefixes.then(hashes),
            snapshots: [0; 2],
            is_long: false,
            setbacks: 0,
            owed: logits_from..if logits || prompt_logprobs.is_some() {
                prompt.len()
            } else {
                0
            },
            end: prompt.len().saturating_add(max_tokens),
            processors: ProcessorState::new(
                processors.unwrap_or_default(),
                mask,
                rules.vocabulary,
                prompt.len(),
            ),
            tokens: prompt,
            sampling,
            stop,
            ignore_eos,
            logits,
            logprobs,
            prompt_logprobs,
        }
    }

    pub fn len(&self) -> usize {
        self.tokens.len()
    }

    pub fn ticket(&self) -> Ticket {
        Ticket(self.id, self.setbacks)
    }

    /// Whether all its tokens are under way.
    pub fn is_waiting(&self) -> bool {
        self.sent >= self.len()
    }

    /// Whether the token that `step` samples will be run in turn, unless it is a stop token.
    pub fn can_follow(&self, step: u64) -> bool {
        self.latest_chunk.0 == step
            && self.len() + 1 < self.end
            && self.len() < self.rules.room
            && self.len() != self.rules.short_context
    }

    /// Whether its length has crossed the short context since it started, which voids its cache.
    pub fn has_crossed(&self) -> bool {
        self.is_long != (self.len() > self.rules.short_context)
    }

    pub fn has_edits(&self) -> bool {
        self.processors.is_some()
    }

    /// The pages that admission keeps free for it: enough for half of what it may still generate. With
    /// none, a full cache preempts much of what it has just read. With all, it stands half empty.
    pub fn reserved_pages(&self) -> usize {
        let Rules {
            room, max_length, ..
        } = self.rules;
        let remaining = self
            .end
            .min(room)
            .min(max_length)
            .saturating_sub(self.len());
        let pages = (self.len() + (remaining / 2).min(MOST_RESERVED_TOKENS)).div_ceil(PAGE_TOKENS);
        pages.saturating_sub(self.allocation.tables.first().map_or(0, BlockTable::end))
    }

    /// The pages that it could take from the prefix cache. Its last token must run, to give logits.
    pub fn prefix(&mut self) -> &[PageHash] {
        self.is_long = self.len() > self.rules.short_context;
        self.hashes
            .iter_mut()
            .for_each(|hashes| hashes.set_long(self.is_long));
        let first_run = if self.owed.is_empty() {
            self.len() - 1
        } else {
            self.owed.start
        };
        (self.hashes.as_mut()).map_or(&[], |hashes| hashes.up_to(first_run, &self.tokens))
    }

    /// Takes pages for its first chunk, if there are enough.
    pub fn start(&mut self, block_manager: &mut BlockManager, budget: Budget) -> bool {
        let pages = block_manager.cached_prefix(self.prefix());
        (self.cached, self.sent) = (pages * PAGE_TOKENS, pages * PAGE_TOKENS);
        if self.rules.has_state && self.hashes.is_some() {
            // Where this prompt parts from an earlier one, and where a chat's next turn parts from this one.
            let ends = [
                block_manager.cached_pages(self.prefix()),
                self.len() / PAGE_TOKENS,
            ];
            self.snapshots = ends.map(|pages| pages * PAGE_TOKENS);
        }
        let reach = self.reach(budget);
        let allocation = block_manager.allocate(&self.prefix()[..pages], reach);
        allocation
            .map(|allocation| self.allocation = allocation)
            .is_some()
    }

    /// Gives up its pages, and with them all that is under way.
    pub fn stop(&mut self, block_manager: &mut BlockManager) {
        block_manager.release(mem::take(&mut self.allocation));
        self.go_back(0);
    }

    /// The positions that its next step may write: its tokens, their draft tokens, and new drafts.
    pub fn reach(&self, budget: Budget) -> Reach {
        let Rules { drafts, room, .. } = self.rules;
        let verified = if self.is_waiting() {
            1 + 2 * drafts
        } else {
            self.draft_tokens.len()
        };
        let end = |known: usize| (known + verified + drafts.saturating_sub(1)).min(room);
        Reach {
            step: end(self.chunk_end(budget)),
            prompt: end(self.len()),
        }
    }

    /// A chunk returns the logits of all its tokens or of none.
    fn chunk_end(&self, budget: Budget) -> usize {
        let end = if self.owed.contains(&self.sent) {
            self.owed.end.min(self.sent + budget.rows)
        } else if self.sent < self.owed.start && !self.owed.is_empty() {
            self.owed.start
        } else {
            self.len()
        };
        let snapshots = self.snapshots.into_iter().filter(|&at| at > self.sent);
        snapshots
            .fold(end, usize::min)
            .min(self.sent + budget.tokens.min(self.rules.chunk))
    }

    /// The next chunk. If the sequence is waiting, that has room for a token and its drafts, which
    /// the device or [`Self::fill_in`] puts there.
    pub fn take_chunk(
        &mut self,
        block_manager: &mut BlockManager,
        budget: Budget,
    ) -> SequenceChunk {
        let pages = self.reach(budget).step.div_ceil(PAGE_TOKENS);
        let listed = |table: &BlockTable| BlockTable {
            first: table.first,
            pages: table.pages[..pages - table.first].to_vec(),
        };
        let mut chunk = SequenceChunk {
            group: self.group,
            block_tables: self.allocation.tables.iter().map(listed).collect(),
            slot: self.allocation.slot as usize,
            restores: self
                .allocation
                .restores
                .filter(|_| self.sent == self.cached),
            is_long: self.is_long,
            sampling: self.sampling,
            logprobs: self.logprobs,
            ..SequenceChunk::default()
        };
        if self.is_waiting() {
            let tokens = (1 + self.rules.drafts).min(budget.tokens).min(budget.rows);
            (chunk.follows, chunk.tokens) = (Some(self.latest_chunk.1), vec![0; tokens]);
            (chunk.start, self.sent) = (self.sent, self.sent + 1);
            chunk.sampled = self.sent..self.sent + tokens;
        } else {
            self.put_tokens(&mut chunk, budget);
            if self.snapshots.contains(&self.sent) {
                chunk.saves = block_manager.snapshot(&mut self.allocation, self.sent / PAGE_TOKENS);
            }
        }
        chunk
    }

    /// Completes a chunk that was taken while the sequence was waiting.
    pub fn fill_in(&mut self, chunk: &mut SequenceChunk) {
        let tokens = chunk.tokens.len();
        (chunk.follows, self.sent) = (None, self.cached);
        self.put_tokens(
            chunk,
            Budget {
                tokens,
                rows: tokens,
            },
        );
    }

    fn put_tokens(&mut self, chunk: &mut SequenceChunk, budget: Budget) {
        let (start, known, Rules { room, drafts, .. }) =
            (self.sent, self.chunk_end(budget), self.rules);
        (chunk.start, chunk.tokens) = (start, self.tokens[start..known].to_vec());
        chunk.next = self.tokens.get(known).copied();
        if self.owed.contains(&start) {
            (chunk.logits, chunk.prompt_logprobs) = (self.logits, self.prompt_logprobs);
        }
        self.sent = known;
        if known == self.len() && known < self.end {
            // No draft token is run that could only give a token past the end.
            let last = (self.end - 1).min(room);
            let spare = (budget.tokens - chunk.tokens.len()).min(budget.rows - 1);
            let draft_tokens = self.draft_tokens.len().min(spare).min(last - known);
            chunk.tokens.extend(&self.draft_tokens[..draft_tokens]);
            chunk.sampled = known..known + draft_tokens + 1;
            chunk.drafts = drafts.min(room + 1 - chunk.end());
        }
    }

    /// Lists the edits of a chunk, once every token before it is known.
    pub fn list_edits(&mut self, chunk: &mut SequenceChunk) {
        let (Some(processors), settled) = (&mut self.processors, self.tokens.len()) else {
            return;
        };
        self.tokens.extend(chunk.draft_tokens());
        let edits = |position| processors.edits(&self.tokens[..position], settled, &self.stop);
        chunk.edits = chunk.sampled.clone().map(edits).collect();
        self.tokens.truncate(settled);
    }

    /// Adds an event for each token that was sampled, or one if none was.
    pub fn advance(
        &mut self,
        chunk: &SequenceChunk,
        mut answer: ChunkOutput,
        events: &mut Vec<Event>,
    ) {
        let overflowed = (!chunk.sampled.is_empty() && answer.tokens.is_empty())
            || answer.logprobs.is_none()
            || !answer.logits.iter().all(|&logit| logit < f32::INFINITY);
        let read_all = chunk.end() >= self.len();
        let cached_tokens = *self.reused.get_or_insert(self.cached);
        self.cached += answer.kept(chunk);
        self.sent = self.sent.max(self.cached);
        self.draft_tokens = answer.drafts;
        if chunk.logits && chunk.end() == self.owed.end {
            let row = answer.logits.len() / chunk.tokens.len();
            answer.draft_logits.truncate(answer.logits.len() - row);
        }
        self.owed.start = self.owed.start.max(self.cached);
        let is_dead_end = answer.is_dead_end
            && self
                .processors
                .as_ref()
                .is_some_and(ProcessorState::has_mask);
        let mut prompt_logprobs = answer.logprobs.unwrap_or_default();
        let sampled = chunk.logprobs.map_or(0, |_| answer.tokens.len());
        let mut logprobs = prompt_logprobs
            .split_off(prompt_logprobs.len().saturating_sub(sampled))
            .into_iter();

        for index in 0..answer.tokens.len().max(1) {
            let is_stuck = is_dead_end && index + 1 == answer.tokens.len();
            let token = answer.tokens.get(index).copied().filter(|_| !is_stuck);
            self.tokens.extend(token);
            let finish = if overflowed {
                Some(Finish::Overflow)
            } else if is_stuck {
                Some(Finish::DeadEnd)
            } else if !self.ignore_eos && token.is_some_and(|token| self.stop.contains(&token)) {
                Some(Finish::Stop)
            } else if read_all && self.len() >= self.end {
                Some(Finish::MaxTokens)
            } else {
                (self.len() > self.rules.room).then_some(Finish::Full)
            };
            events.push(Event {
                sequence: self.id,
                logits: mem::take(&mut answer.logits),
                draft_logits: mem::take(&mut answer.draft_logits),
                token,
                logprobs: token.and(logprobs.next()),
                prompt_logprobs: mem::take(&mut prompt_logprobs),
                cached_tokens,
                finish,
            });
            if finish.is_some() {
                break;
            }
        }
    }

    /// Offers its full pages to others, and lets its windows move on.
    pub fn commit(&mut self, block_manager: &mut BlockManager) {
        let hashes = (self.hashes.as_mut()).map(|hashes| hashes.up_to(self.cached, &self.tokens));
        block_manager.commit(
            &mut self.allocation,
            hashes.unwrap_or_default(),
            self.cached,
        );
    }

    pub fn truncate(&mut self, keep: usize) -> Result<()> {
        if !(1..=self.len()).contains(&keep) {
            let len = self.len();
            return Err(Error::Request(format!(
                "cannot keep {keep} of a sequence's {len} tokens"
            )));
        }
        self.tokens.truncate(keep);
        self.processors.iter_mut().for_each(ProcessorState::forget);
        self.hashes
            .iter_mut()
            .for_each(|hashes| hashes.truncate(keep));
        self.go_back(self.cached.min(keep - 1));
        self.owed.end = self.owed.end.min(keep);
        Ok(())
    }

    /// After [`Self::truncate`], whether it can go on from its own pages.
    pub fn roll_back(&mut self, block_manager: &mut BlockManager) -> bool {
        let cached = block_manager.roll_back(&mut self.allocation, self.cached);
        cached.map(|cached| self.go_back(cached)).is_some()
    }

    fn go_back(&mut self, cached: usize) {
        (self.cached, self.sent) = (cached, cached);
        self.draft_tokens.clear();
        self.setbacks += 1;
    }
}

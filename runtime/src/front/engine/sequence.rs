//! One sequence: what was asked, how far it has come, and what each step tells the caller.

use std::mem;

use super::block_manager::BlockTable;
use super::schedule::Room;
use crate::core::{Error, LogitsProcessors, PAGE_TOKENS, ProcessorState, Result, Sampling};
use crate::exec::{ChunkOutput, SequenceChunk};

/// A prompt to continue.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Request {
    pub prompt: Vec<u32>,
    /// The most tokens to add.
    pub max_tokens: usize,
    pub sampling: Sampling,
    /// By default those of [`crate::Checkpoint::generation_config`].
    pub processors: Option<LogitsProcessors>,
    /// Tokens that end the sequence, such as [`crate::Checkpoint::stop_tokens`].
    pub stop: Vec<u32>,
    /// Goes on past those tokens, which then matter only to the `processors`.
    pub ignore_eos: bool,
    /// Whether events carry the logits of the prompt's tokens.
    pub logits: bool,
}

impl Request {
    /// A greedy continuation that only its length ends.
    pub fn new(prompt: Vec<u32>, max_tokens: usize) -> Self {
        Self {
            prompt,
            max_tokens,
            sampling: Sampling::default(),
            processors: None,
            stop: Vec::new(),
            ignore_eos: false,
            logits: false,
        }
    }
}

/// Names a sequence within its engine.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct SequenceId(pub(super) u64);

/// What one step did for one sequence.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Event {
    pub sequence: SequenceId,
    /// The next rows of `[prompt, vocabulary]`, if the request asked for them.
    pub logits: Vec<f32>,
    /// With those, the draft's rows: each predicts the token after next. The prompt's last token
    /// has none.
    pub draft_logits: Vec<f32>,
    /// The next token, once the whole prompt has been read.
    pub token: Option<u32>,
    /// Set in a sequence's last event.
    pub finish: Option<Finish>,
}

/// How many drafted tokens were put to the test, and how many were right.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Acceptance {
    pub drafted: usize,
    pub accepted: usize,
}

/// Why a sequence ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Finish {
    /// The event's token is a stop token.
    Stop,
    /// It has `max_tokens` new tokens.
    MaxTokens,
    /// It fills the model's context, or the whole cache.
    Full,
    /// The logits were not finite, which in f16 means that an activation overflowed.
    Overflow,
}

/// Names a sequence until it goes back, which voids its chunks that are under way.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Ticket(pub SequenceId, u64);

pub(super) struct Sequence {
    pub id: SequenceId,
    /// The group of ranks whose cache its pages are in.
    pub group: usize,
    pub block_table: BlockTable,
    /// The prompt, then what was generated.
    tokens: Vec<u32>,
    /// Drafts of the tokens after those.
    draft_tokens: Vec<u32>,
    /// How many of `tokens` are in the cache: never all of them.
    cached: usize,
    /// How many are in the cache or under way.
    sent: usize,
    setbacks: u64,
    /// The positions whose logits the caller still waits for.
    owed: std::ops::Range<usize>,
    /// The length at which `max_tokens` is reached.
    end: usize,
    /// The most positions that can be run.
    room: usize,
    sampling: Sampling,
    processors: Option<ProcessorState>,
    stop: Vec<u32>,
    ignore_eos: bool,
}

impl Sequence {
    pub fn new(id: SequenceId, request: Request, room: usize) -> Self {
        let Request {
            prompt,
            max_tokens,
            sampling,
            processors,
            stop,
            ignore_eos,
            logits,
        } = request;
        Self {
            id,
            group: 0,
            block_table: BlockTable::default(),
            draft_tokens: Vec::new(),
            cached: 0,
            sent: 0,
            setbacks: 0,
            owed: 0..if logits { prompt.len() } else { 0 },
            end: prompt.len().saturating_add(max_tokens),
            processors: processors.and_then(|it| ProcessorState::new(it, prompt.len())),
            tokens: prompt,
            room,
            sampling,
            stop,
            ignore_eos,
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
        self.sent == self.len()
    }

    /// The positions that its next step may write: its tokens, their draft tokens, and new drafts.
    pub fn reach(&self, drafts: usize) -> usize {
        (self.len() + self.draft_tokens.len() + drafts.saturating_sub(1)).min(self.room)
    }

    /// The next chunk. It returns the logits of all its tokens or of none.
    pub fn take_chunk(&mut self, room: Room, chunk: usize, drafts: usize) -> SequenceChunk {
        let (start, logits) = (self.sent, self.owed.contains(&self.sent));
        let len = if logits {
            (self.owed.end - start).min(room.rows)
        } else if self.owed.is_empty() {
            self.len() - start
        } else {
            self.owed.start - start
        };
        let known = start + len.min(room.tokens).min(chunk);
        self.sent = known;
        let mut chunk = SequenceChunk {
            group: self.group,
            tokens: self.tokens[start..known].to_vec(),
            start,
            slot: self.block_table.slot.expect("it is running") as usize,
            logits,
            sampling: self.sampling,
            next: self.tokens.get(known).copied(),
            ..SequenceChunk::default()
        };
        if known == self.len() && known < self.end {
            // No draft token is run that could only give a token past the end.
            let last = (self.end - 1).min(self.room);
            let spare = (room.tokens - chunk.tokens.len()).min(room.rows - 1);
            let draft_tokens = self.draft_tokens.len().min(spare).min(last - known);
            chunk.tokens.extend(&self.draft_tokens[..draft_tokens]);
            chunk.sampled = known..known + draft_tokens + 1;
            if let Some(processors) = &mut self.processors {
                let edits = |drafts| {
                    processors.edits(
                        &self.tokens,
                        &self.draft_tokens[..drafts],
                        known + drafts,
                        &self.stop,
                    )
                };
                chunk.edits = (0..=draft_tokens).map(edits).collect();
            }
            chunk.drafts = drafts.min(self.room + 1 - chunk.end());
        }
        let written = chunk.end() + chunk.drafts.saturating_sub(1);
        let pages = self
            .block_table
            .pages
            .iter()
            .take(written.div_ceil(PAGE_TOKENS));
        chunk.pages = pages.copied().collect();
        chunk
    }

    /// Whether its next step can be described before the token that is being sampled is known, and only
    /// a stop token could make that step needless.
    pub fn can_schedule_async(&self) -> bool {
        let waits = (self.processors.as_ref()).is_some_and(|it| it.processors.read_last_token());
        self.len() + 1 < self.end && self.len() < self.room && !waits
    }

    /// The chunk of the token that is being sampled, whose id the ranks fill in.
    pub fn take_async_chunk(&mut self) -> SequenceChunk {
        let start = self.len();
        self.sent = start + 1;
        let edits =
            (self.processors.as_mut()).map(|it| it.edits(&self.tokens, &[], start + 1, &self.stop));
        SequenceChunk {
            group: self.group,
            tokens: vec![0],
            start,
            pages: self.block_table.pages.clone(),
            slot: self.block_table.slot.expect("it is running") as usize,
            sampled: start + 1..start + 2,
            edits: edits.into_iter().collect(),
            sampling: self.sampling,
            ..SequenceChunk::default()
        }
    }

    /// An event for each token that was sampled, or one if none was.
    pub fn advance(&mut self, chunk: &SequenceChunk, mut answer: ChunkOutput) -> Vec<Event> {
        let overflowed = (!chunk.sampled.is_empty() && answer.tokens.is_empty())
            || !answer.logits.iter().all(|&logit| logit < f32::INFINITY);
        let read_all = chunk.end() >= self.len();
        self.cached += answer.kept(chunk);
        self.sent = self.sent.max(self.cached);
        self.draft_tokens = answer.drafts;
        if chunk.logits && chunk.end() == self.owed.end {
            let row = answer.logits.len() / chunk.tokens.len();
            answer.draft_logits.truncate(answer.logits.len() - row);
        }
        self.owed.start = self.owed.start.max(self.cached);

        let mut events = Vec::new();
        for index in 0..answer.tokens.len().max(1) {
            let token = answer.tokens.get(index).copied();
            self.tokens.extend(token);
            let finish = if overflowed {
                Some(Finish::Overflow)
            } else if !self.ignore_eos && token.is_some_and(|token| self.stop.contains(&token)) {
                Some(Finish::Stop)
            } else if read_all && self.len() >= self.end {
                Some(Finish::MaxTokens)
            } else {
                (self.len() > self.room).then_some(Finish::Full)
            };
            events.push(Event {
                sequence: self.id,
                logits: mem::take(&mut answer.logits),
                draft_logits: mem::take(&mut answer.draft_logits),
                token,
                finish,
            });
            if finish.is_some() {
                break;
            }
        }
        events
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
        self.go_back(self.cached.min(keep - 1));
        self.owed.end = self.owed.end.min(keep);
        Ok(())
    }

    pub fn forget_cache(&mut self) {
        self.go_back(0);
    }

    fn go_back(&mut self, cached: usize) {
        (self.cached, self.sent) = (cached, cached);
        self.draft_tokens.clear();
        self.setbacks += 1;
    }
}

//! Runs sequences of different lengths, which join and leave a batch between steps.

mod block_manager;
mod load;
mod schedule;
mod sequence;
#[cfg(test)]
mod tests;
mod trace;
mod tuning;

use std::collections::{BTreeMap, VecDeque};

use self::block_manager::BlockManager;
use self::sequence::{Sequence, Ticket};
use crate::core::{Error, LogitsProcessors, Options, PAGE_TOKENS, Result};
use crate::exec::{Executor, Reply, Step, Timing, answers};
use crate::front::summary::Summary;

pub use self::sequence::{Acceptance, Event, Finish, Request, SequenceId};

/// A loaded model, and the sequences that it is working on.
pub struct Engine {
    executor: Box<dyn Executor>,
    /// How many steps can be under way at once: one for each stage.
    depth: usize,
    /// The steps under way, oldest first, with a ticket for each chunk.
    under_way: VecDeque<(Step, Vec<Ticket>)>,
    /// Those of the oldest steps under way, if they have been waited for already.
    replies: VecDeque<Vec<Reply>>,
    /// Of the launches so far, while steps are profiled.
    timings: Option<Vec<Timing>>,
    summary: Summary,
    max_batch: usize,
    chunk: usize,
    drafts: usize,
    graph_tokens: Vec<usize>,
    shows_progress: bool,
    acceptance: Acceptance,
    /// One for each group of ranks.
    block_managers: Vec<BlockManager>,
    /// The oldest `max_batch`, in order. Older sequences get tokens and pages before younger ones.
    sequences: Vec<Sequence>,
    /// The rest, which no step looks at.
    queue: BTreeMap<SequenceId, Sequence>,
    /// The checkpoint's, or why they cannot be used.
    processors: Result<LogitsProcessors, String>,
    added: u64,
}

impl Engine {
    fn new(executor: Box<dyn Executor>, summary: Summary, options: &Options) -> Self {
        let capacity = executor.capacity();
        Self {
            block_managers: vec![BlockManager::new(capacity); options.mapping.attention_dp],
            summary: Summary {
                cache_positions: capacity.pages * PAGE_TOKENS,
                state_sequences: capacity.slots,
                ..summary
            },
            executor,
            depth: if options.only_rank.is_some() {
                1
            } else {
                options.mapping.pp
            },
            under_way: VecDeque::new(),
            replies: VecDeque::new(),
            timings: None,
            max_batch: options.max_batch,
            chunk: options.chunk,
            drafts: options.drafts,
            graph_tokens: options.graph_tokens.clone(),
            shows_progress: options.progress,
            acceptance: Acceptance::default(),
            sequences: Vec::new(),
            queue: BTreeMap::new(),
            processors: Ok(LogitsProcessors::default()),
            added: 0,
        }
    }

    /// What was loaded.
    pub fn summary(&self) -> &Summary {
        &self.summary
    }

    /// How the drafts of all sequences have fared so far.
    pub fn acceptance(&self) -> Acceptance {
        self.acceptance
    }

    /// Queues a sequence. It starts in the first step that has room for it.
    pub fn add(&mut self, mut request: Request) -> Result<SequenceId> {
        request.sampling.check()?;
        match &request.processors {
            Some(processors) => processors.check()?,
            None if request.max_tokens == 0 => {}
            None => request.processors = Some(self.processors.clone().map_err(Error::Request)?),
        }
        let Summary {
            vocabulary,
            context,
            ..
        } = self.summary;
        let tokens = request.prompt.len();
        let room = match self.summary.cache_positions {
            0 => context,
            positions => positions,
        };
        let refusal = if tokens == 0 {
            "the prompt has no tokens".into()
        } else if tokens > context {
            format!("the prompt has {tokens} tokens, but the model's context holds {context}")
        } else if tokens > room {
            format!("the prompt has {tokens} tokens, but the cache has room for {room}")
        } else if let Some(id) = request.prompt.iter().find(|&&id| id as usize >= vocabulary) {
            format!("token {id} is outside the model's vocabulary of {vocabulary}")
        } else {
            self.added += 1;
            let id = SequenceId(self.added);
            self.queue
                .insert(id, Sequence::new(id, request, context.min(room)));
            self.admit();
            return Ok(id);
        };
        Err(Error::Request(refusal))
    }

    /// Drops a sequence that has not finished, and frees its cache.
    pub fn cancel(&mut self, id: SequenceId) -> Result<()> {
        if self.queue.remove(&id).is_none() {
            let mut sequence = self.sequences.remove(self.index(id)?);
            self.block_managers[sequence.group].release(&mut sequence.block_table);
            self.admit();
        }
        Ok(())
    }

    /// Forgets all but the first `keep` tokens of a sequence, prompt included. It goes on from
    /// there, with the cache that those tokens already have. A model with a convolution or a scan
    /// reads them again.
    pub fn roll_back(&mut self, id: SequenceId, keep: usize) -> Result<()> {
        if let Some(queued) = self.queue.get_mut(&id) {
            return queued.truncate(keep);
        }
        let (index, pages) = (self.index(id)?, self.pages_for(keep));
        let sequence = &mut self.sequences[index];
        sequence.truncate(keep)?;
        if self.summary.state_bytes > 0 {
            sequence.forget_cache();
        }
        self.block_managers[sequence.group].shrink(&mut sequence.block_table, pages);
        Ok(())
    }

    /// Whether every sequence has finished.
    pub fn is_idle(&self) -> bool {
        self.sequences.is_empty()
    }

    /// Runs the model once, and returns an event for each sequence that took part, and one more for
    /// each of its drafts that was right.
    ///
    /// With several stages, the sequences are divided into as many micro-batches. This returns the
    /// events of one, while the stages go on with the others. A lone GPU likewise goes on
    /// decoding while the caller handles the events.
    pub fn step(&mut self) -> Result<Vec<Event>> {
        let mut events = Vec::new();
        while events.is_empty() && !self.is_idle() {
            while self.under_way.len() < self.depth
                && let Some(next) = self.schedule()
            {
                self.start(next)?;
            }
            if let Some(next) = self.schedule_async() {
                self.start(next)?;
            }
            let Some((step, tickets)) = self.under_way.pop_front() else {
                break;
            };
            let mut replies = match self.replies.pop_front() {
                Some(replies) => replies,
                None => self.finish(&step)?,
            };
            if let Some(timings) = &mut self.timings {
                replies
                    .iter_mut()
                    .for_each(|reply| timings.append(&mut reply.timings));
            }
            for ((chunk, ticket), answer) in
                step.chunks.iter().zip(tickets).zip(answers(&step, replies))
            {
                let sequence = self
                    .index(ticket.0)
                    .ok()
                    .map(|index| &mut self.sequences[index]);
                if let Some(sequence) = sequence.filter(|it| it.ticket() == ticket) {
                    self.acceptance.drafted += chunk.draft_tokens().len();
                    self.acceptance.accepted += answer.tokens.len().saturating_sub(1);
                    events.extend(sequence.advance(chunk, answer));
                }
            }
        }
        for event in events.iter().filter(|event| event.finish.is_some()) {
            self.cancel(event.sequence)?;
        }
        Ok(events)
    }

    /// Has later steps time their launches, and returns the times since the last call.
    #[doc(hidden)]
    pub fn profile(&mut self) -> Vec<Timing> {
        self.timings.replace(Vec::new()).unwrap_or_default()
    }

    fn admit(&mut self) {
        if self.sequences.len() < self.max_batch {
            self.sequences
                .extend(self.queue.pop_first().map(|(_, oldest)| oldest));
        }
    }

    fn start(&mut self, (step, tickets): (Step, Vec<Ticket>)) -> Result<()> {
        let started = self.executor.start(&step);
        self.under_way.push_back((step, tickets));
        started.inspect_err(|_| self.forget_caches())
    }

    fn finish(&mut self, step: &Step) -> Result<Vec<Reply>> {
        self.executor
            .finish(step)
            .inspect_err(|_| self.forget_caches())
    }

    /// After a step has failed, nothing is known of what the cache holds.
    fn forget_caches(&mut self) {
        self.sequences.iter_mut().for_each(Sequence::forget_cache);
    }

    /// Waits for all that is under way, so that the ranks are free for something else.
    fn settle(&mut self) -> Result<()> {
        while let Some(next) = self.under_way.remove(self.replies.len()) {
            let replies = self.finish(&next.0)?;
            self.under_way.insert(self.replies.len(), next);
            self.replies.push_back(replies);
        }
        Ok(())
    }

    fn pages_for(&self, positions: usize) -> usize {
        match self.summary.cache_positions {
            0 => 0,
            _ => positions.div_ceil(PAGE_TOKENS),
        }
    }

    fn index(&self, id: SequenceId) -> Result<usize> {
        let index = self
            .sequences
            .binary_search_by_key(&id, |sequence| sequence.id);
        index.map_err(|_| Error::Request(format!("{id:?} has already finished")))
    }
}

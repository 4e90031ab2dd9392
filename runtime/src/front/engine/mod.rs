//! Runs sequences of different lengths, which join and leave a batch between steps.

mod block_manager;
mod load;
mod page_pool;
mod prefix;
mod request;
mod scheduler;
mod sequence;
#[cfg(test)]
mod tests;
mod trace;
mod tuning;

use std::collections::VecDeque;

use self::scheduler::{Scheduled, Scheduler};
use crate::core::{Error, LogitsProcessors, Options, Result};
use crate::exec::{CacheGroups, Executor, Reply, Timing, answers};
use crate::front::summary::Summary;

pub use self::request::{Acceptance, Event, Finish, Request, SequenceId, Stats};

/// A loaded model, and the sequences that it is working on.
pub struct Engine {
    executor: Box<dyn Executor>,
    scheduler: Scheduler,
    /// How many steps run at once: one for each stage.
    depth: usize,
    /// Oldest first.
    under_way: VecDeque<Scheduled>,
    /// Those of the oldest steps under way, if they have been waited for already.
    replies: VecDeque<Vec<Reply>>,
    /// Of the launches so far, while steps are profiled.
    timings: Option<Vec<Timing>>,
    summary: Summary,
    graph_tokens: Vec<usize>,
    shows_progress: bool,
    /// The checkpoint's, or why they cannot be used.
    processors: Result<LogitsProcessors, String>,
    added: u64,
}

impl Engine {
    fn new(
        executor: Box<dyn Executor>,
        mut summary: Summary,
        groups: &CacheGroups,
        options: &Options,
    ) -> Self {
        let scheduler = Scheduler::new(&summary, groups, executor.capacity(), options);
        summary.max_length = scheduler.rules.room;
        Self {
            scheduler,
            executor,
            summary,
            depth: options.micro_batches(),
            under_way: VecDeque::new(),
            replies: VecDeque::new(),
            timings: None,
            graph_tokens: options.graph_tokens.clone(),
            shows_progress: options.progress,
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
        self.scheduler.acceptance
    }

    /// How busy it is.
    pub fn stats(&self) -> Stats {
        self.scheduler.stats()
    }

    /// Whether a sequence is in the queue: it has not started yet, or was preempted.
    pub fn is_waiting(&self, id: SequenceId) -> bool {
        self.scheduler.is_waiting(id)
    }

    /// Fails if a rank has failed, which an idle engine would otherwise tell only at its next step.
    pub fn check(&self) -> Result<()> {
        self.executor.check()
    }

    /// Queues a sequence. It starts in the first step that has room for it.
    pub fn add(&mut self, mut request: Request) -> Result<SequenceId> {
        request.check(&self.summary)?;
        if request.processors.is_none() && request.max_tokens > 0 {
            request.processors = Some(self.processors.clone().map_err(Error::Request)?);
        }
        self.added += 1;
        self.scheduler.add(SequenceId(self.added), request);
        Ok(SequenceId(self.added))
    }

    /// Drops a sequence that has not finished, and frees its cache.
    pub fn cancel(&mut self, id: SequenceId) -> Result<()> {
        self.scheduler.cancel(id)
    }

    /// Forgets all but the first `keep` tokens of a sequence, prompt included. It goes on from
    /// there, with the cache that those tokens still have. A model with a convolution or a scan
    /// reads them again.
    pub fn roll_back(&mut self, id: SequenceId, keep: usize) -> Result<()> {
        self.scheduler.roll_back(id, keep)
    }

    /// Whether every sequence has finished.
    pub fn is_idle(&self) -> bool {
        self.scheduler.is_idle()
    }

    /// Runs the model once, and returns an event for each sequence that took part, and one more for
    /// each of its drafts that was right.
    ///
    /// The next step has started by the time that this returns. With several stages, a step is one of
    /// as many micro-batches.
    pub fn step(&mut self) -> Result<Vec<Event>> {
        while !self.is_idle() {
            let events = self
                .finish_oldest()
                .inspect_err(|_| self.scheduler.forget_cache())?;
            if !events.is_empty() {
                return Ok(events);
            }
        }
        Ok(Vec::new())
    }

    /// Async scheduling: the step after the oldest is scheduled before the oldest has ended.
    fn finish_oldest(&mut self) -> Result<Vec<Event>> {
        while self.under_way.len() < self.depth
            && let Some(next) = self.scheduler.schedule(None)
        {
            self.start(next)?;
            self.send_edits()?;
        }
        let oldest = self
            .under_way
            .front()
            .expect("the oldest sequence can always run");
        let runs_ahead = oldest.step.can_be_followed() && self.replies.is_empty();
        let mut ahead = runs_ahead
            .then(|| self.scheduler.schedule(Some(oldest.number)))
            .flatten();
        let has_started = ahead.is_some() && self.executor.fills_in_tokens();
        if let Some(next) = ahead.take_if(|_| has_started) {
            self.start(next)?;
        }

        let oldest = self.under_way.pop_front().expect("it is still under way");
        let mut replies = match self.replies.pop_front() {
            Some(replies) => replies,
            None => self.executor.finish(&oldest.step)?,
        };
        if let Some(timings) = &mut self.timings {
            replies
                .iter_mut()
                .for_each(|reply| timings.append(&mut reply.timings));
        }
        let outputs = answers(&oldest.step, replies);
        let events = self.scheduler.advance(oldest, outputs);

        if let Some(next) = ahead.and_then(|next| self.scheduler.fill_in(next)) {
            self.start(next)?;
            self.send_edits()?;
        } else if has_started {
            self.send_edits()?;
        }
        Ok(events)
    }

    /// Has later steps time their launches, and returns the times since the last call.
    #[doc(hidden)]
    pub fn profile(&mut self) -> Vec<Timing> {
        self.timings.replace(Vec::new()).unwrap_or_default()
    }

    #[doc(hidden)]
    pub fn stop_profiling(&mut self) {
        self.timings = None;
    }

    fn start(&mut self, mut next: Scheduled) -> Result<()> {
        next.step.profiled = self.timings.is_some();
        self.executor.start(&next.step)?;
        self.under_way.push_back(next);
        Ok(())
    }

    /// Lists the penalties and masks of the newest step, while its forward pass runs.
    fn send_edits(&mut self) -> Result<()> {
        let Some(newest) = self.under_way.back_mut().filter(|it| it.step.awaits_edits) else {
            return Ok(());
        };
        self.scheduler.list_edits(newest);
        self.executor.sample(&newest.step)
    }

    /// Waits for all that is under way, so that the ranks are free for something else.
    fn settle(&mut self) -> Result<()> {
        while let Some(next) = self.under_way.remove(self.replies.len()) {
            let replies = self
                .executor
                .finish(&next.step)
                .inspect_err(|_| self.scheduler.forget_cache())?;
            self.under_way.insert(self.replies.len(), next);
            self.replies.push_back(replies);
        }
        Ok(())
    }
}

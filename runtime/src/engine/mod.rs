//! Runs sequences of different lengths, which join and leave a batch between steps.

mod load;
mod pages;
mod sequence;
#[cfg(test)]
mod tests;

pub use load::{Device, Options, Summary};
pub use sequence::{Event, Finish, Request, SequenceId};

use self::pages::Pages;
use self::sequence::Sequence;
use crate::backend::{Backend, MAX_STEP_TOKENS, MAX_WANTED_ROWS, PAGE_TOKENS};
use crate::{Error, Result};

/// A loaded model, and the sequences that it is working on.
pub struct Engine {
    backend: Box<dyn Backend>,
    summary: Summary,
    max_batch: usize,
    chunk: usize,
    pages: Pages,
    /// Oldest first. Older sequences get tokens and pages before younger ones.
    sequences: Vec<Sequence>,
    added: u64,
}

impl Engine {
    fn new(backend: Box<dyn Backend>, summary: Summary, options: &Options) -> Self {
        Self {
            pages: Pages::new(backend.pages()),
            summary: Summary {
                cache_positions: backend.pages() * PAGE_TOKENS,
                ..summary
            },
            backend,
            max_batch: options.max_batch,
            chunk: options.chunk,
            sequences: Vec::new(),
            added: 0,
        }
    }

    /// What was loaded.
    pub fn summary(&self) -> &Summary {
        &self.summary
    }

    /// Queues a sequence. It starts in the first step that has room for it.
    pub fn add(&mut self, request: Request) -> Result<SequenceId> {
        request.sampling.check()?;
        let Summary {
            vocabulary,
            context,
            ..
        } = self.summary;
        let (tokens, room) = (request.prompt.len(), self.summary.cache_positions);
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
            self.sequences
                .push(Sequence::new(id, request, context.min(room)));
            return Ok(id);
        };
        Err(Error::Request(refusal))
    }

    /// Drops a sequence that has not finished, and frees its pages.
    pub fn cancel(&mut self, id: SequenceId) -> Result<()> {
        let mut sequence = self.sequences.remove(self.index(id)?);
        self.pages.release(&mut sequence.pages, 0);
        Ok(())
    }

    /// Forgets all but the first `keep` tokens of a sequence, prompt included. It goes on from
    /// there, with the cache that those tokens already have.
    pub fn roll_back(&mut self, id: SequenceId, keep: usize) -> Result<()> {
        let index = self.index(id)?;
        let sequence = &mut self.sequences[index];
        sequence.truncate(keep)?;
        self.pages
            .release(&mut sequence.pages, keep.div_ceil(PAGE_TOKENS));
        Ok(())
    }

    /// Whether every sequence has finished.
    pub fn is_idle(&self) -> bool {
        self.sequences.is_empty()
    }

    /// Runs the model once, and returns an event for each sequence that took part.
    pub fn step(&mut self) -> Result<Vec<Event>> {
        let lengths = self.schedule();
        if lengths.is_empty() {
            return Ok(Vec::new());
        }
        let spans = self
            .sequences
            .iter()
            .zip(&lengths)
            .map(|(sequence, &len)| sequence.span(len));
        let answers = self.backend.step(&spans.collect::<Vec<_>>())?;
        let events: Vec<Event> = (self.sequences.iter_mut().zip(lengths).zip(answers))
            .map(|((sequence, len), answer)| sequence.advance(len, answer))
            .collect();
        for event in events.iter().filter(|event| event.finish.is_some()) {
            self.cancel(event.sequence)?;
        }
        Ok(events)
    }

    /// How many tokens each of the oldest sequences runs in this step.
    fn schedule(&mut self) -> Vec<usize> {
        let (mut tokens, mut rows) = (MAX_STEP_TOKENS, MAX_WANTED_ROWS);
        let mut lengths = Vec::new();
        for index in 0..self.sequences.len().min(self.max_batch) {
            if tokens == 0 || rows == 0 || !self.find_pages(index) {
                break;
            }
            let sequence = &self.sequences[index];
            let len = sequence.next_len(self.chunk.min(tokens), rows);
            tokens -= len;
            rows -= sequence.span(len).wanted();
            lengths.push(len);
        }
        lengths
    }

    /// Gives a sequence pages for all its tokens. One that is already running takes them from the
    /// youngest if it must, which then start again: so the oldest always makes progress.
    fn find_pages(&mut self, index: usize) -> bool {
        let (older, younger) = self.sequences.split_at_mut(index + 1);
        let sequence = &mut older[index];
        let needed = sequence.len().div_ceil(PAGE_TOKENS);
        let mut victims = younger.iter_mut().rev();
        while !self.pages.extend(&mut sequence.pages, needed) {
            match victims.next() {
                Some(victim) if !sequence.pages.is_empty() => {
                    victim.forget_cache();
                    self.pages.release(&mut victim.pages, 0);
                }
                _ => return false,
            }
        }
        true
    }

    fn index(&self, id: SequenceId) -> Result<usize> {
        let index = self.sequences.iter().position(|sequence| sequence.id == id);
        index.ok_or_else(|| Error::Request(format!("{id:?} has already finished")))
    }
}

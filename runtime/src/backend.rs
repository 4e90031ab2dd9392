//! What the engine asks of the ranks, and what each rank's back end does.

use serde::{Deserialize, Serialize};

use crate::record::Bucket;
use crate::reply::Reply;
use crate::{Result, Sampling};

/// Positions in one page of the cache.
pub(crate) const PAGE_TOKENS: usize = 64;
/// The most tokens in one step, which bounds the memory for activations.
pub(crate) const MAX_STEP_TOKENS: usize = 2048;
/// The most rows that reach the head in one step, which bounds the memory for logits.
pub(crate) const MAX_WANTED_ROWS: usize = 1024;

/// The pages that a back end should make room for: as many as fit, within these bounds.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Capacity {
    pub least: usize,
    pub most: usize,
}

/// Every rank of one model. They own the weights and the cache's memory; the engine says which
/// pages hold which positions.
pub(crate) trait Ranks: Send {
    /// How many pages the cache has room for. The engine uses the lowest numbers first.
    fn pages(&self) -> usize;

    /// Hands over a step. Each rank runs its steps in order.
    fn start(&mut self, step: &Step) -> Result<()>;

    /// Waits for the oldest unfinished step, which is `step`, and returns each rank's reply.
    fn finish(&mut self, step: &Step) -> Result<Vec<Reply>>;
}

/// One rank, on one kind of device.
pub(crate) trait Backend: Send {
    /// How many pages its cache has room for.
    fn pages(&self) -> usize;

    fn run(&mut self, step: &Step) -> Result<Reply>;
}

/// One run of the model, on the tokens of the spans in order.
#[derive(Serialize, Deserialize)]
pub(crate) struct Step {
    pub spans: Vec<Span>,
    /// Whether replies carry the output of each layer.
    pub traced: bool,
}

impl Step {
    /// The smallest bucket that holds it.
    pub fn bucket(&self) -> Bucket {
        let tokens = self.spans.iter().map(|span| span.tokens.len()).sum();
        let wanted = self.spans.iter().map(Span::wanted).sum();
        let mut draws = self.spans.iter().filter_map(|span| span.draw);
        Bucket {
            tokens,
            wanted: (wanted < tokens).then_some(wanted),
            gathers: draws.any(|draw| draw.filters()),
            traced: self.traced,
        }
    }
}

/// The next tokens of one sequence.
#[derive(Serialize, Deserialize)]
pub(crate) struct Span {
    /// Never empty, and all within the vocabulary.
    pub tokens: Vec<u32>,
    /// The position of the first token. The cache holds all before it.
    pub start: usize,
    /// The page of each [`PAGE_TOKENS`] positions, up to the last token's.
    pub pages: Vec<u32>,
    /// Whether to return the logits of every token.
    pub logits: bool,
    /// How to draw a token from the last row of logits, if one is needed.
    pub draw: Option<Sampling>,
}

impl Span {
    /// How many of the span's last rows need the head.
    pub fn wanted(&self) -> usize {
        if self.logits {
            self.tokens.len()
        } else {
            usize::from(self.draw.is_some())
        }
    }
}

/// The rows of a step that need the head, in order.
pub(crate) fn wanted_rows(spans: &[Span]) -> impl Iterator<Item = usize> {
    let mut end = 0;
    spans.iter().flat_map(move |span| {
        end += span.tokens.len();
        end - span.wanted()..end
    })
}

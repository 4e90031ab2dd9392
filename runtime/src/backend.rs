//! What the engine asks of a back end.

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

/// Runs every rank of one model. It owns the weights and the cache's memory; the engine says which
/// pages hold which positions.
pub(crate) trait Backend: Send {
    /// How many pages the cache has room for. The engine uses the lowest numbers first.
    fn pages(&self) -> usize;

    /// Runs one step, whose tokens are those of the spans in order, and answers each span.
    fn step(&mut self, spans: &[Span]) -> Result<Vec<Answer>>;
}

/// The next tokens of one sequence.
pub(crate) struct Span<'a> {
    /// Never empty, and all within the vocabulary.
    pub tokens: &'a [u32],
    /// The position of the first token. The cache holds all before it.
    pub start: usize,
    /// The page of each [`PAGE_TOKENS`] positions, up to the last token's.
    pub pages: &'a [u32],
    /// Whether to return the logits of every token.
    pub logits: bool,
    /// How to draw a token from the last row of logits, if one is needed.
    pub draw: Option<Sampling>,
}

impl Span<'_> {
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
pub(crate) fn wanted_rows<'a>(spans: &'a [Span]) -> impl Iterator<Item = usize> + 'a {
    let mut end = 0;
    spans.iter().flat_map(move |span| {
        end += span.tokens.len();
        end - span.wanted()..end
    })
}

pub(crate) struct Answer {
    /// `[tokens, vocabulary]` if the span asked for them, or empty.
    pub logits: Vec<f32>,
    /// `None` if no draw was asked for, or if the logits overflowed.
    pub token: Option<u32>,
}

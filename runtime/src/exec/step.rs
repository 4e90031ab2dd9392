//! One run of the model, as the engine describes it to every rank.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::reply::Floats;
use crate::core::{Candidate, LogitEdits, Sampling, Tuning};
use crate::graph::model::Lengths;
use crate::graph::{Bucket, Entry};

/// One run of the model. Each group of ranks runs the tokens of its own spans, in order.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Step {
    pub entry: Entry,
    /// Group by group.
    pub spans: Vec<Span>,
    /// What a diffusion model runs, in place of spans.
    pub sample: Option<Sample>,
    /// Whether replies carry the output of each layer.
    pub traced: bool,
    /// Whether replies carry the time of each launch.
    pub profiled: bool,
    /// Whether the one token of each span is whatever the same span of the last step draws.
    pub follows: bool,
    /// If present, the ranks then tune its operations, and may run parts of it again.
    pub tuning: Option<Tuning>,
}

impl Step {
    /// The smallest bucket that holds each group's part. Groups exchange rows, so all have the same.
    pub fn bucket(&self) -> Bucket {
        if let Some(sample) = &self.sample {
            return Bucket {
                entry: self.entry,
                tokens: 1,
                lengths: sample.lengths,
                traced: self.traced,
                ..Bucket::default()
            };
        }
        let tokens = self.most(|span| span.tokens.len());
        let wants_all = self
            .spans
            .iter()
            .all(|span| span.wanted() == span.tokens.len());
        let mut draws = self.spans.iter().flat_map(Span::draws);
        Bucket {
            entry: self.entry,
            tokens,
            wanted: (!wants_all).then(|| self.most(Span::wanted)),
            gathers: draws.any(|draw| draw.filters()),
            traced: self.traced,
            ..Bucket::default()
        }
    }

    /// Whether nothing but drawn tokens comes back, so that the next step may use all its memory.
    pub fn only_draws(&self) -> bool {
        let asks_more =
            self.traced || self.profiled || self.tuning.is_some() || self.sample.is_some();
        !asks_more && !self.spans.iter().any(|span| span.logits)
    }

    /// The largest of the groups' sums.
    pub fn most(&self, count: impl Fn(&Span) -> usize) -> usize {
        let sums = self.groups().map(|spans| spans.iter().map(&count).sum());
        sums.max().unwrap_or(0)
    }

    /// The spans of each group that has any.
    pub fn groups(&self) -> impl Iterator<Item = &[Span]> {
        self.spans.chunk_by(|a, b| a.group == b.group)
    }

    pub fn spans_of(&self, group: usize) -> &[Span] {
        let own = self.groups().find(|spans| spans[0].group == group);
        own.unwrap_or_default()
    }
}

/// One image or video.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Sample {
    pub lengths: Lengths,
    /// Each whole, and with its axes in the model's order.
    pub inputs: BTreeMap<String, Floats>,
}

/// The next tokens of one sequence.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Span {
    /// The group of ranks whose cache holds the sequence.
    pub group: usize,
    /// Never empty, and all within the vocabulary.
    pub tokens: Vec<u32>,
    /// The position of the first token. The cache holds all before it.
    pub start: usize,
    /// The page of each [`PAGE_TOKENS`] positions, at least up to the last token's or draft's. A model
    /// without a cache has none.
    pub pages: Vec<u32>,
    /// Where the sequence's recurrent state lies. At position 0, it may hold anything.
    pub slot: usize,
    /// Whether to return the logits of every token.
    pub logits: bool,
    /// The positions of the tokens to draw, one from each of the last rows. For each but the last,
    /// the span ends in a guess.
    pub drawn: Range<usize>,
    pub sampling: Sampling,
    /// For each token that is drawn, or for none.
    pub edits: Vec<LogitEdits>,
    /// The token after the span, if the prompt goes on.
    pub next: Option<u32>,
    /// How many tokens to draft after those that are drawn.
    pub drafts: usize,
    /// In a draft, the row of the last step's state that the first token goes on from.
    pub state_row: usize,
}

impl Span {
    /// How many of the span's last rows need the head.
    pub fn wanted(&self) -> usize {
        if self.logits {
            self.tokens.len()
        } else {
            self.drawn.len()
        }
    }

    pub fn draws(&self) -> impl Iterator<Item = Sampling> {
        self.drawn
            .clone()
            .map(|position| self.sampling.at(position))
    }

    /// Draws on the host. `rows` are the span's wanted ones, of the ids from `first_id` on.
    pub fn sample(&self, rows: &[f32], width: usize, first_id: usize) -> Vec<Option<Candidate>> {
        let rows = rows[rows.len() - self.drawn.len() * width..].chunks(width);
        let draw = |(index, (draw, row)): (usize, (Sampling, &[f32]))| {
            let mut row = Cow::from(row);
            if let Some(edits) = self.edits.get(index) {
                edits.apply(row.to_mut(), first_id);
            }
            draw.draw(&row, first_id)
        };
        self.draws().zip(rows).enumerate().map(draw).collect()
    }

    pub fn guesses(&self) -> &[u32] {
        &self.tokens[self.tokens.len() - self.drawn.len().saturating_sub(1)..]
    }

    pub fn end(&self) -> usize {
        self.start + self.tokens.len()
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

//! One run of the model, as the engine describes it to every rank.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::reply::Floats;
use crate::core::{Candidate, LogitEdits, Sampling, Tuning};
use crate::graph::model::Lengths;
use crate::graph::ops::{HostInput, InputSource};
use crate::graph::{Bucket, Entry};

/// One run of the model. Each group of ranks runs the tokens of its own chunks, in order.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Step {
    pub entry: Entry,
    /// Group by group.
    pub chunks: Vec<SequenceChunk>,
    /// What a diffusion model runs, in place of chunks.
    pub sample: Option<Sample>,
    /// Whether replies carry the output of each layer.
    pub traced: bool,
    /// Whether replies carry the time of each launch.
    pub profiled: bool,
    /// Whether the one token of each chunk is whatever the same chunk of the last step samples.
    pub is_async: bool,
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
        let tokens = self.most(|chunk| chunk.tokens.len());
        let wants_all = self
            .chunks
            .iter()
            .all(|chunk| chunk.logit_rows() == chunk.tokens.len());
        let mut samplings = self.chunks.iter().flat_map(SequenceChunk::samplings);
        Bucket {
            entry: self.entry,
            tokens,
            logit_rows: (!wants_all).then(|| self.most(SequenceChunk::logit_rows)),
            gathers: samplings.any(|sampling| sampling.filters()),
            traced: self.traced,
            ..Bucket::default()
        }
    }

    /// Whether nothing but drawn tokens comes back, so that the next step may use all its memory.
    pub fn only_samples(&self) -> bool {
        let asks_more =
            self.traced || self.profiled || self.tuning.is_some() || self.sample.is_some();
        !asks_more && !self.chunks.iter().any(|chunk| chunk.logits)
    }

    /// The largest of the groups' sums.
    pub fn most(&self, count: impl Fn(&SequenceChunk) -> usize) -> usize {
        let sums = self.groups().map(|chunks| chunks.iter().map(&count).sum());
        sums.max().unwrap_or(0)
    }

    /// The chunks of each group that has any.
    pub fn groups(&self) -> impl Iterator<Item = &[SequenceChunk]> {
        self.chunks.chunk_by(|a, b| a.group == b.group)
    }

    pub fn chunks_of(&self, group: usize) -> &[SequenceChunk] {
        let own = self.groups().find(|chunks| chunks[0].group == group);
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

impl HostInput {
    /// Empty for an input that is left out, since it only passes through to a later stage.
    pub fn values<'a>(&'a self, sample: Option<&'a Sample>) -> &'a [f32] {
        match self.source {
            InputSource::Constant(ref values) => values,
            InputSource::Input(name, first) => match sample.and_then(|it| it.inputs.get(name)) {
                Some(input) => &input.0[first..][..self.out.elements()],
                None => &[],
            },
        }
    }
}

/// The next tokens of one sequence.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct SequenceChunk {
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
    /// The positions of the tokens to sample, one from each of the last rows. For each but the last,
    /// the chunk ends in a draft token.
    pub sampled: Range<usize>,
    pub sampling: Sampling,
    /// For each token that is sampled, or for none.
    pub edits: Vec<LogitEdits>,
    /// The token after the chunk, if the prompt goes on.
    pub next: Option<u32>,
    /// How many tokens to draft after those that are sampled.
    pub drafts: usize,
    /// In a draft, the row of the last step's state that the first token goes on from.
    pub state_row: usize,
}

impl SequenceChunk {
    /// How many of the chunk's last rows need the head.
    pub fn logit_rows(&self) -> usize {
        if self.logits {
            self.tokens.len()
        } else {
            self.sampled.len()
        }
    }

    pub fn samplings(&self) -> impl Iterator<Item = Sampling> {
        self.sampled
            .clone()
            .map(|position| self.sampling.at(position))
    }

    /// Samples on the host. `rows` are the chunk's logit rows, of the ids from `first_id` on.
    pub fn sample(&self, rows: &[f32], width: usize, first_id: usize) -> Vec<Option<Candidate>> {
        let rows = rows[rows.len() - self.sampled.len() * width..].chunks(width);
        let sampling = |(index, (sampling, row)): (usize, (Sampling, &[f32]))| {
            let mut row = Cow::from(row);
            if let Some(edits) = self.edits.get(index) {
                edits.apply(row.to_mut(), first_id);
            }
            sampling.sample(&row, first_id)
        };
        self.samplings()
            .zip(rows)
            .enumerate()
            .map(sampling)
            .collect()
    }

    pub fn draft_tokens(&self) -> &[u32] {
        &self.tokens[self.tokens.len() - self.sampled.len().saturating_sub(1)..]
    }

    pub fn end(&self) -> usize {
        self.start + self.tokens.len()
    }
}

/// The rows of a step that need the head, in order.
pub(crate) fn logit_row_indices(chunks: &[SequenceChunk]) -> impl Iterator<Item = usize> {
    let mut end = 0;
    chunks.iter().flat_map(move |chunk| {
        end += chunk.tokens.len();
        end - chunk.logit_rows()..end
    })
}

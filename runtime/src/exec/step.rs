//! One run of the model, as the engine describes it to every rank.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::reply::{Floats, RankOutput};
use crate::core::{LogitEdits, PAGE_TOKENS, Sampling, ShardLogprobs, Tuning};
use crate::graph::model::Lengths;
use crate::graph::ops::{HostInput, InputSource, Pooled};
use crate::graph::{Bucket, Entry};

/// One run of the model. Each group of ranks runs the tokens of its own chunks, in order.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Step {
    pub entry: Entry,
    /// Group by group.
    pub chunks: Vec<SequenceChunk>,
    /// What a dense model runs, in place of chunks.
    pub sample: Option<Sample>,
    /// Whether replies carry the output of each layer.
    pub traced: bool,
    /// Where the padding of its one sequence starts. No query sees a key from there on.
    pub padding: Option<usize>,
    /// Whether replies carry the time of each launch.
    pub profiled: bool,
    /// Whether the chunks' edits come later, while the forward pass runs.
    pub awaits_edits: bool,
    /// Whether, in place of running anything, the ranks capture again what tuning has dropped.
    pub warms_up: bool,
    /// If present, the ranks then tune its operations, and may run parts of it again.
    pub tuning: Option<Tuning>,
}

impl Step {
    /// The smallest bucket that holds each group's part. Groups exchange rows, so all have the same.
    pub fn bucket(&self) -> Bucket {
        if let Some(sample) = &self.sample {
            return Bucket {
                entry: self.entry,
                tokens: sample.sequences.len().next_power_of_two(),
                lengths: sample.lengths,
                pooled: sample.pooled,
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
            is_padded: self.padding.is_some(),
            traced: self.traced,
            ..Bucket::default()
        }
    }

    /// Whether only sampled tokens, logprobs and a dense model's results come back. They leave the device as
    /// part of the step, so the next may use all its memory.
    pub fn can_be_followed(&self) -> bool {
        let asks_more = self.traced || self.profiled || self.warms_up || self.tuning.is_some();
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

/// One image or video, or an encoder's sequences.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Sample {
    pub lengths: Lengths,
    /// Each whole, and with its axes in the model's order. A back end knows one that it has seen by its address.
    pub inputs: BTreeMap<String, Arc<Floats>>,
    /// The length of each of those sequences.
    pub sequences: Vec<u32>,
    pub pooled: Option<Pooled>,
}

impl HostInput {
    /// The sample's input that this is a part of.
    pub fn whole<'a>(&self, step: &'a Step) -> Option<&'a Arc<Floats>> {
        let InputSource::Input(name, _) = self.source else {
            return None;
        };
        step.sample.as_ref()?.inputs.get(name)
    }

    /// Empty for an input that is left out, since it only passes through to a later stage.
    pub fn values<'a>(&'a self, step: &'a Step) -> Cow<'a, [f32]> {
        let sample = step.sample.as_ref();
        match self.source {
            InputSource::Constant(ref values) => values.into(),
            InputSource::Input(_, first) => match self.whole(step) {
                Some(input) => input.0[first..][..self.out.elements()].into(),
                None => Cow::default(),
            },
            InputSource::PaddingStart => vec![step.padding.unwrap_or(usize::MAX) as f32].into(),
            InputSource::Packing(fact) => fact
                .values(sample.map_or(&[], |it| &it.sequences), self.out.elements())
                .into(),
        }
    }
}

/// A sequence's pages in one cache group, one for each [`PAGE_TOKENS`] positions.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct BlockTable {
    /// How many a sliding window has left behind.
    pub first: usize,
    pub pages: Vec<u32>,
}

impl BlockTable {
    /// The lowest pages, for a sequence that has the cache to itself.
    pub fn lowest(positions: usize) -> Self {
        Self {
            first: 0,
            pages: (0..positions.div_ceil(PAGE_TOKENS) as u32).collect(),
        }
    }

    pub fn page(&self, position: usize) -> u32 {
        self.pages[position / PAGE_TOKENS - self.first]
    }

    pub fn end(&self) -> usize {
        self.first + self.pages.len()
    }
}

/// What is asked of one row of logits.
pub(crate) struct LogitRow<'a> {
    pub sampling: Option<Sampling>,
    pub edits: Option<&'a LogitEdits>,
    pub top_logprobs: Option<usize>,
    /// The token that follows, where it is not sampled.
    pub next: Option<u32>,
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
    /// If present, the first token is whatever the chunk with this index samples in the step before.
    pub follows: Option<usize>,
    /// One for each cache group, at least up to the last token's or draft's position.
    pub block_tables: Vec<BlockTable>,
    /// Where the sequence's recurrent state lies. At position 0, it may hold anything.
    pub slot: usize,
    /// A slot whose snapshot the state starts from, and one that gets a snapshot of it after the step.
    pub restores: Option<u32>,
    pub saves: Option<u32>,
    /// Whether the whole sequence is past LongRoPE's original context.
    pub is_long: bool,
    /// Whether to return the logits of every token.
    pub logits: bool,
    /// How many top logprobs to return for the rows that are not sampled, with that of the next token.
    pub prompt_logprobs: Option<usize>,
    /// The same for the rows that are.
    pub logprobs: Option<usize>,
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
        if self.logits || self.prompt_logprobs.is_some() {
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

    pub fn rows(&self) -> impl Iterator<Item = LogitRow<'_>> {
        let given = (0..self.logit_rows() - self.sampled.len()).map(|row| {
            let next = self.tokens.get(row + 1).copied().or(self.next);
            LogitRow {
                sampling: None,
                edits: None,
                top_logprobs: next.and(self.prompt_logprobs),
                next,
            }
        });
        given.chain(
            self.samplings()
                .enumerate()
                .map(|(index, sampling)| LogitRow {
                    sampling: Some(sampling),
                    edits: self.edits.get(index),
                    top_logprobs: self.logprobs,
                    next: None,
                }),
        )
    }

    /// Samples on the host. `logits` are the chunk's logit rows, of the ids from `first_id` on.
    pub fn sample(&self, logits: &[f32], width: usize, first_id: usize) -> RankOutput {
        let mut output = RankOutput::default();
        for (row, raw) in self.rows().zip(logits.chunks(width)) {
            let mut token = row.next;
            if let Some(sampling) = row.sampling {
                let mut edited = Cow::from(raw);
                if let Some(edits) = row.edits {
                    edits.apply(edited.to_mut(), first_id);
                }
                let candidate = sampling.sample(&edited, first_id);
                token = candidate.map(|candidate| candidate.id);
                output.candidates.push(candidate);
            }
            let logprobs = |top| ShardLogprobs::of(raw, first_id, top, token);
            output.logprobs.extend(row.top_logprobs.map(logprobs));
        }
        if self.logits {
            output.logits.0 = logits.to_vec();
        }
        output
    }

    /// The slots that are copied from and to before the step.
    pub fn restored(&self) -> Option<[usize; 2]> {
        Some([self.restores? as usize, self.slot])
    }

    /// The same for after it.
    pub fn saved(&self) -> Option<[usize; 2]> {
        Some([self.slot, self.saves? as usize])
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

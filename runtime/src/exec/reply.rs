//! What each rank makes of a step, and how the engine puts that together.
//!
//! Where the vocabulary is split, each rank samples from its own run and the engine picks among the
//! winners. So no logit crosses between ranks unless top-k or top-p must see them all.

use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::step::{SequenceChunk, Step};
use super::timing::Timing;
use crate::core::{Candidate, Tuned};
use crate::graph::TapPlace;

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Reply {
    pub group: usize,
    /// One for each of the group's chunks, from ranks that have logits which no lower rank has.
    pub outputs: Vec<RankOutput>,
    pub taps: Vec<(TapPlace, Floats)>,
    /// A diffusion model's result for the group's tokens, from the first of the ranks that have it.
    pub result: Option<Floats>,
    pub tuned: Vec<Tuned>,
    pub timings: Vec<Timing>,
}

/// What one rank's run of the vocabulary says about one chunk.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct RankOutput {
    /// A row for each token, if the chunk asked for them.
    pub logits: Floats,
    /// One for each sampled row. `None` if the logits overflowed.
    pub candidates: Vec<Option<Candidate>>,
    /// The same rows of the first draft. The last may be missing.
    pub draft_logits: Floats,
    pub drafts: Vec<u32>,
}

pub(crate) struct ChunkOutput {
    /// `[tokens, vocabulary]` if the chunk asked for them, or empty.
    pub logits: Vec<f32>,
    /// What was sampled, up to the first token that differs from its draft token. Empty if no token was
    /// asked for, or if the logits overflowed.
    pub tokens: Vec<u32>,
    pub draft_logits: Vec<f32>,
    /// Draft tokens for the positions that follow.
    pub drafts: Vec<u32>,
}

impl ChunkOutput {
    /// How many of the chunk's tokens stand: all but the rejected draft tokens.
    pub fn kept(&self, chunk: &SequenceChunk) -> usize {
        chunk.tokens.len() - chunk.draft_tokens().len() + self.tokens.len().saturating_sub(1)
    }
}

/// The answer to each chunk.
pub(crate) fn answers(step: &Step, replies: Vec<Reply>) -> Vec<ChunkOutput> {
    let ranks = replies
        .into_iter()
        .map(|reply| (reply.group, reply.outputs.into_iter()));
    let mut ranks = Vec::from_iter(ranks);
    let answer = |chunk: &SequenceChunk| {
        let own = ranks.iter_mut().filter(|(group, _)| *group == chunk.group);
        let outputs = Vec::from_iter(own.filter_map(|(_, outputs)| outputs.next()));
        let tokens = sampled(chunk, &outputs);
        let drafts = outputs
            .first()
            .map_or(Vec::new(), |output| output.drafts.clone());
        let widths = Vec::from_iter(
            outputs
                .iter()
                .map(|output| output.logits.0.len() / chunk.tokens.len()),
        );
        let runs = outputs
            .into_iter()
            .map(|output| (output.logits.0, output.draft_logits.0));
        let (logits, draft_logits) = runs.unzip();
        ChunkOutput {
            logits: side_by_side(logits, &widths),
            tokens,
            draft_logits: side_by_side(draft_logits, &widths),
            drafts,
        }
    };
    step.chunks.iter().map(answer).collect()
}

/// A sampled token depends only on its position and its logits, so a draft token is accepted if it is what is sampled.
fn sampled(chunk: &SequenceChunk, outputs: &[RankOutput]) -> Vec<u32> {
    let mut tokens = Vec::new();
    for (index, sampling) in chunk.samplings().enumerate() {
        let candidates: Option<Vec<_>> = outputs
            .iter()
            .map(|output| output.candidates[index])
            .collect();
        let Some(winner) = candidates.and_then(|all| sampling.choose(all.into_iter())) else {
            break;
        };
        tokens.push(winner.id);
        if chunk.draft_tokens().get(index) != Some(&winner.id) {
            break;
        }
    }
    tokens
}

fn side_by_side(mut runs: Vec<Vec<f32>>, widths: &[usize]) -> Vec<f32> {
    if runs.len() == 1 {
        return runs.remove(0);
    }
    let len: usize = runs.iter().map(Vec::len).sum();
    let mut whole = Vec::with_capacity(len);
    for row in 0..len.checked_div(widths.iter().sum()).unwrap_or(0) {
        for (run, &width) in runs.iter().zip(widths) {
            whole.extend_from_slice(&run[row * width..][..width]);
        }
    }
    whole
}

/// Numbers that travel as one block of bytes.
#[derive(Default)]
pub(crate) struct Floats(pub Vec<f32>);

impl Serialize for Floats {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_bytes(bytemuck::cast_slice(&self.0))
    }
}

impl<'de> Deserialize<'de> for Floats {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let bytes = <&[u8]>::deserialize(deserializer)?;
        Ok(Self(bytemuck::pod_collect_to_vec(bytes)))
    }
}

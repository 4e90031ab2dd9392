//! What each rank makes of a step, and how the engine puts that together.
//!
//! Where the vocabulary is split, each rank samples from its own run and the engine picks among the
//! winners. So no logit crosses between ranks unless top-k or top-p must see them all.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::step::{SequenceChunk, Step};
use super::timing::Timing;
use crate::core::{Candidate, Logprobs, ShardLogprobs, Tuned, as_bytes};
use crate::graph::TapPlace;

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Reply {
    pub group: usize,
    /// One for each of the group's chunks, from ranks that have logits which no lower rank has.
    pub outputs: Vec<RankOutput>,
    pub taps: Vec<(TapPlace, Floats)>,
    /// A dense model's results for the group's tokens, from the first of the ranks that have them.
    pub results: BTreeMap<String, Floats>,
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
    /// One for each row that asks for them.
    pub logprobs: Vec<ShardLogprobs>,
    /// The logits of the first draft. The last may be missing.
    pub draft_logits: Floats,
    pub drafts: Vec<u32>,
}

pub(crate) struct ChunkOutput {
    /// `[tokens, vocabulary]` if the chunk asked for them, or empty.
    pub logits: Vec<f32>,
    /// What was sampled, up to the first token that differs from its draft token. Empty if no token was
    /// asked for, or if the logits overflowed.
    pub tokens: Vec<u32>,
    /// Whether the last of them had a logit of minus infinity, like all others.
    pub is_dead_end: bool,
    /// For the prompt's rows and then for `tokens`, where asked for. `None` if the logits overflowed.
    pub logprobs: Option<Vec<Logprobs>>,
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
        let winners = sampled(chunk, &outputs);
        let tokens = Vec::from_iter(winners.iter().map(|winner| winner.id));
        let logprobs = logprobs(chunk, &outputs, &tokens);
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
            is_dead_end: winners
                .last()
                .is_some_and(|last| last.logit == f32::NEG_INFINITY),
            logprobs,
            draft_logits: side_by_side(draft_logits, &widths),
            drafts,
        }
    };
    step.chunks.iter().map(answer).collect()
}

/// A sampled token depends only on its position and its logits, so a draft token is accepted if it is what is sampled.
fn sampled(chunk: &SequenceChunk, outputs: &[RankOutput]) -> Vec<Candidate> {
    let mut tokens = Vec::new();
    for (index, sampling) in chunk.samplings().enumerate() {
        let candidates: Option<Vec<_>> = outputs
            .iter()
            .map(|output| output.candidates[index])
            .collect();
        let Some(winner) = candidates.and_then(|all| sampling.choose(all.into_iter())) else {
            break;
        };
        tokens.push(winner);
        if chunk.draft_tokens().get(index) != Some(&winner.id) || winner.logit == f32::NEG_INFINITY
        {
            break;
        }
    }
    tokens
}

fn logprobs(
    chunk: &SequenceChunk,
    outputs: &[RankOutput],
    sampled: &[u32],
) -> Option<Vec<Logprobs>> {
    let mut sampled = sampled.iter().copied();
    let asked = chunk
        .rows()
        .filter_map(|row| Some((row.top_logprobs?, row.next)));
    let asked = asked.map_while(|(top, next)| Some((top, next.or_else(|| sampled.next())?)));
    let merge = |(index, (top, token))| {
        let shards = outputs
            .iter()
            .filter_map(|output| output.logprobs.get::<usize>(index));
        Logprobs::merge(&Vec::from_iter(shards), token, top)
    };
    asked.enumerate().map(merge).collect()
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
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Floats(#[serde(with = "as_bytes")] pub Vec<f32>);

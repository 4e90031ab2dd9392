//! What each rank makes of a step, and how the engine puts that together.
//!
//! Where the vocabulary is split, each rank draws from its own run and the engine picks among the
//! winners. So no logit crosses between ranks unless top-k or top-p must see them all.

use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::step::{Span, Step};
use super::timing::Timing;
use crate::core::{Candidate, Tuned};
use crate::graph::TapPlace;

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Reply {
    pub group: usize,
    /// One for each of the group's spans, from ranks that have logits which no lower rank has.
    pub votes: Vec<Vote>,
    pub taps: Vec<(TapPlace, Floats)>,
    /// A diffusion model's result for the group's tokens, from the first of the ranks that have it.
    pub result: Option<Floats>,
    pub tuned: Vec<Tuned>,
    pub timings: Vec<Timing>,
}

/// What one rank's run of the vocabulary says about one span.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Vote {
    /// A row for each token, if the span asked for them.
    pub logits: Floats,
    /// One for each draw. `None` if the logits overflowed.
    pub candidates: Vec<Option<Candidate>>,
    /// The same rows of the first draft. The last may be missing.
    pub draft_logits: Floats,
    pub drafts: Vec<u32>,
}

pub(crate) struct Answer {
    /// `[tokens, vocabulary]` if the span asked for them, or empty.
    pub logits: Vec<f32>,
    /// What was drawn, up to the first token that differs from its guess. Empty if no draw was
    /// asked for, or if the logits overflowed.
    pub tokens: Vec<u32>,
    pub draft_logits: Vec<f32>,
    /// Guesses at the tokens that follow.
    pub drafts: Vec<u32>,
}

impl Answer {
    /// How many of the span's tokens stand: all but the guesses that were not drawn.
    pub fn kept(&self, span: &Span) -> usize {
        span.tokens.len() - span.guesses().len() + self.tokens.len().saturating_sub(1)
    }
}

/// The answer to each span.
pub(crate) fn answers(step: &Step, replies: Vec<Reply>) -> Vec<Answer> {
    let voters = replies
        .into_iter()
        .map(|reply| (reply.group, reply.votes.into_iter()));
    let mut voters = Vec::from_iter(voters);
    let answer = |span: &Span| {
        let own = voters.iter_mut().filter(|(group, _)| *group == span.group);
        let votes = Vec::from_iter(own.filter_map(|(_, votes)| votes.next()));
        let tokens = drawn(span, &votes);
        let drafts = votes.first().map_or(Vec::new(), |vote| vote.drafts.clone());
        let widths = Vec::from_iter(
            votes
                .iter()
                .map(|vote| vote.logits.0.len() / span.tokens.len()),
        );
        let runs = votes
            .into_iter()
            .map(|vote| (vote.logits.0, vote.draft_logits.0));
        let (logits, draft_logits) = runs.unzip();
        Answer {
            logits: side_by_side(logits, &widths),
            tokens,
            draft_logits: side_by_side(draft_logits, &widths),
            drafts,
        }
    };
    step.spans.iter().map(answer).collect()
}

/// A draw depends only on its position and its logits, so a guess is right if it is what is drawn.
fn drawn(span: &Span, votes: &[Vote]) -> Vec<u32> {
    let mut tokens = Vec::new();
    for (index, draw) in span.draws().enumerate() {
        let candidates: Option<Vec<_>> = votes.iter().map(|vote| vote.candidates[index]).collect();
        let Some(winner) = candidates.and_then(|all| draw.choose(all.into_iter())) else {
            break;
        };
        tokens.push(winner.id);
        if span.guesses().get(index) != Some(&winner.id) {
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

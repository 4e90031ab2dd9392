//! What each rank makes of a step, and how the engine puts that together.
//!
//! Where the vocabulary is split, each rank draws from its own run and the engine picks among the
//! winners. So no logit crosses between ranks unless top-k or top-p must see them all.

use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::backend::Step;
use crate::record::TapPlace;
use crate::sampling::Candidate;

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Reply {
    /// One for each span, from ranks that have logits which no lower rank has.
    pub votes: Vec<Vote>,
    pub taps: Vec<(TapPlace, Floats)>,
}

/// What one rank's run of the vocabulary says about one span.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Vote {
    /// A row for each token, if the span asked for them.
    pub logits: Floats,
    /// `None` if no draw was asked for, or if the logits overflowed.
    pub candidate: Option<Candidate>,
}

pub(crate) struct Answer {
    /// `[tokens, vocabulary]` if the span asked for them, or empty.
    pub logits: Vec<f32>,
    /// `None` if no draw was asked for, or if the logits overflowed.
    pub token: Option<u32>,
}

/// The answer to each span.
pub(crate) fn answers(step: &Step, replies: Vec<Reply>) -> Vec<Answer> {
    let mut voters = Vec::from_iter(replies.into_iter().map(|reply| reply.votes.into_iter()));
    let mut answers = Vec::new();
    for span in &step.spans {
        let votes = Vec::from_iter(voters.iter_mut().filter_map(Iterator::next));
        let candidates: Option<Vec<_>> = votes.iter().map(|vote| vote.candidate).collect();
        let token = span
            .draw
            .and_then(|draw| draw.choose(candidates?.into_iter()));
        let runs = votes.into_iter().map(|vote| vote.logits.0).collect();
        answers.push(Answer {
            logits: side_by_side(runs, span.tokens.len()),
            token: token.map(|winner| winner.id),
        });
    }
    answers
}

fn side_by_side(mut runs: Vec<Vec<f32>>, rows: usize) -> Vec<f32> {
    if runs.len() == 1 {
        return runs.remove(0);
    }
    let mut whole = Vec::with_capacity(runs.iter().map(Vec::len).sum());
    for row in 0..rows {
        for run in &runs {
            let width = run.len() / rows;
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

//! Log-probabilities, from a vocabulary that may be split. `logprobs.cu` does a shard's part on the device.

use serde::{Deserialize, Serialize};

use super::sampling::Candidate;

/// As in OpenAI's API.
pub(crate) const MAX_TOP_LOGPROBS: usize = 20;

/// The model's own distribution at one position, before any processor, mask or temperature.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Logprobs {
    /// The token that is there.
    pub token: u32,
    pub logprob: f32,
    /// The likeliest tokens with theirs, in falling order. Among equals the lowest id is first.
    pub top: Vec<(u32, f32)>,
}

/// What one rank's shard of the vocabulary says about a row.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct ShardLogprobs {
    pub log_sum_exp: f32,
    pub top: Vec<Candidate>,
    /// The prompt's next token if the shard has it, or else the token that the shard sampled.
    pub own: Option<Candidate>,
}

impl ShardLogprobs {
    /// The logits are those of the ids from `first_id` on.
    pub fn of(logits: &[f32], first_id: usize, top: usize, token: Option<u32>) -> Self {
        let all = (first_id as u32..).zip(logits);
        let all = all.map(|(id, &logit)| Candidate { id, logit });
        Self {
            log_sum_exp: log_sum_exp(logits.iter().copied()),
            own: all.clone().find(|candidate| Some(candidate.id) == token),
            top: likeliest(all.collect(), top),
        }
    }
}

impl Logprobs {
    /// `None` if the logits overflowed.
    pub(crate) fn merge(shards: &[&ShardLogprobs], token: u32, top: usize) -> Option<Self> {
        let total = log_sum_exp(shards.iter().map(|shard| shard.log_sum_exp));
        let own = shards
            .iter()
            .find_map(|shard| shard.own.filter(|own| own.id == token))?;
        let all = shards.iter().flat_map(|shard| shard.top.iter().copied());
        let top = likeliest(all.collect(), top).into_iter();
        total.is_finite().then(|| Self {
            token,
            logprob: own.logit - total,
            top: top
                .map(|Candidate { id, logit }| (id, logit - total))
                .collect(),
        })
    }
}

fn log_sum_exp(logits: impl Iterator<Item = f32> + Clone) -> f32 {
    let top = logits.clone().fold(f32::MIN, f32::max);
    top + logits
        .map(|logit| f64::from((logit - top).exp()))
        .sum::<f64>()
        .ln() as f32
}

fn likeliest(mut candidates: Vec<Candidate>, count: usize) -> Vec<Candidate> {
    // Adding zero makes the two zeros equal.
    let order = |a: &Candidate, b: &Candidate| {
        (b.logit + 0.0)
            .total_cmp(&(a.logit + 0.0))
            .then(a.id.cmp(&b.id))
    };
    if count < candidates.len() {
        candidates.select_nth_unstable_by(count, order);
        candidates = candidates[..count].to_vec();
    }
    candidates.sort_unstable_by(order);
    candidates
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shards_merge_into_the_whole_distribution() {
        let logits = [0.1f32, 0.3, 0.05, 0.3, 0.25].map(|share| share.ln() + 7.0);
        for cut in 0..=logits.len() {
            let shards = [(0, &logits[..cut]), (cut, &logits[cut..])]
                .map(|(first_id, logits)| ShardLogprobs::of(logits, first_id, 3, Some(2)));
            let Logprobs { logprob, top, .. } = Logprobs::merge(&shards.each_ref(), 2, 3).unwrap();
            assert!((logprob.exp() - 0.05).abs() < 1e-6);
            assert_eq!(Vec::from_iter(top.iter().map(|it| it.0)), [1, 3, 4]);
            assert!((top[2].1.exp() - 0.25).abs() < 1e-6);
        }
    }

    #[test]
    fn overflowed_logits_have_none() {
        for bad in [f32::NAN, f32::INFINITY] {
            let shard = ShardLogprobs::of(&[0.0, bad], 0, 1, Some(0));
            assert_eq!(Logprobs::merge(&[&shard], 0, 1), None);
        }
    }
}

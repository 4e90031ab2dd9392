//! Choosing the next token. `cuda/sampler/` samples the same tokens on the device.

use serde::{Deserialize, Serialize};

use super::error::{Error, Result};

/// How to choose each token. The default is greedy.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Sampling {
    /// Divides the logits; 0 always takes the likeliest token.
    pub temperature: f32,
    /// Keeps this many of the likeliest tokens; 0 keeps all.
    pub top_k: u32,
    /// Then keeps the fewest likeliest tokens that hold this share of what remains.
    pub top_p: f32,
    /// Then keeps the tokens that are at least this share as likely as the likeliest.
    pub min_p: f32,
    /// A sampled token depends on the seed, the position and the logits, never on the rest of the batch.
    pub seed: u64,
}

/// A token that may be sampled.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Candidate {
    pub id: u32,
    pub logit: f32,
}

impl Default for Sampling {
    fn default() -> Self {
        Self {
            temperature: 0.0,
            top_k: 0,
            top_p: 1.0,
            min_p: 0.0,
            seed: 0,
        }
    }
}

impl Sampling {
    pub(crate) fn check(&self) -> Result<()> {
        let Self {
            temperature,
            top_p,
            min_p,
            ..
        } = *self;
        if !(0.0..f32::INFINITY).contains(&temperature) {
            return Err(Error::Request(format!(
                "the temperature must be 0 or more, not {temperature}"
            )));
        }
        if !(top_p > 0.0 && top_p <= 1.0) {
            return Err(Error::Request(format!(
                "top-p must be above 0 and at most 1, not {top_p}"
            )));
        }
        if !(0.0..=1.0).contains(&min_p) {
            return Err(Error::Request(format!(
                "min-p must be from 0 to 1, not {min_p}"
            )));
        }
        Ok(())
    }

    /// The settings for the token at `position`.
    pub(crate) fn at(self, position: usize) -> Self {
        Self {
            seed: mix(self.seed, position as u64),
            ..self
        }
    }

    /// Whether a token's chance depends on the other logits by more than their sum.
    pub(crate) fn filters(&self) -> bool {
        self.temperature > 0.0 && (self.top_k > 0 || self.top_p < 1.0 || self.min_p > 0.0)
    }

    /// Samples from the logits of the ids from `first_id` on. `None` if one is NaN or infinitely
    /// large.
    pub(crate) fn sample(&self, logits: &[f32], first_id: usize) -> Option<Candidate> {
        if !logits.iter().all(|&logit| logit < f32::INFINITY) {
            return None;
        }
        let floor = if self.filters() {
            self.floor(logits, top(logits.iter().copied()))
        } else {
            f32::NEG_INFINITY
        };
        let all = (first_id as u32..).zip(logits);
        let all = all.map(|(id, &logit)| Candidate { id, logit });
        self.choose(all.filter(|candidate| candidate.logit >= floor))
    }

    /// The Gumbel-max trick. A token's noise depends only on its id, so the winner among the
    /// winners of some runs of the vocabulary is the winner of all of it.
    pub(crate) fn choose(
        &self,
        candidates: impl Iterator<Item = Candidate> + Clone,
    ) -> Option<Candidate> {
        let top = top(candidates.clone().map(|candidate| candidate.logit));
        let score = |Candidate { id, logit }| match self.temperature {
            0.0 => logit,
            temperature => (logit - top) / temperature - (-uniform(self.seed, id.into()).ln()).ln(),
        };
        let scored = candidates.map(|candidate| (score(candidate), candidate));
        let best = scored.reduce(|best, next| if next.0 > best.0 { next } else { best });
        best.map(|(_, candidate)| candidate)
    }

    /// The smallest logit that top-k, top-p and min-p keep.
    fn floor(&self, logits: &[f32], top: f32) -> f32 {
        let descending = |a: &f32, b: &f32| b.total_cmp(a);
        let mut kept = logits.to_vec();
        let mut floor = f32::NEG_INFINITY;
        if (1..kept.len()).contains(&(self.top_k as usize)) {
            floor = *kept
                .select_nth_unstable_by(self.top_k as usize - 1, descending)
                .1;
            kept.retain(|&logit| logit >= floor);
        }
        if self.top_p < 1.0 {
            let mass = |logit: f32| f64::from(((logit - top) / self.temperature).exp());
            let mut needed =
                f64::from(self.top_p) * kept.iter().map(|&logit| mass(logit)).sum::<f64>();
            kept.sort_unstable_by(descending);
            let last = kept.into_iter().find(|&logit| {
                needed -= mass(logit);
                needed <= 0.0
            });
            floor = last.unwrap_or(floor);
        }
        floor.max(top + self.min_p_depth())
    }

    /// How far from the top a logit may lie, which is 0 or less.
    pub(crate) fn min_p_depth(&self) -> f32 {
        match self.min_p {
            0.0 => f32::NEG_INFINITY,
            min_p => self.temperature * min_p.ln(),
        }
    }
}

fn top(logits: impl Iterator<Item = f32>) -> f32 {
    logits.fold(f32::MIN, f32::max)
}

/// Output `index` of SplitMix64, which needs no state and so suits threads and the GPU.
pub(crate) fn mix(seed: u64, index: u64) -> u64 {
    let z = seed.wrapping_add((index + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15));
    let z = (z ^ (z >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let z = (z ^ (z >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    z ^ (z >> 31)
}

/// A number strictly between 0 and 1.
pub(crate) fn uniform(seed: u64, index: u64) -> f32 {
    ((mix(seed, index) >> 41) as u32 as f32 + 0.5) / (1 << 23) as f32
}

#[cfg(test)]
mod tests {
    use super::*;

    fn shares(sampling: Sampling) -> [f32; 4] {
        let logits = [0.1f32, 0.4, 0.2, 0.3].map(f32::ln);
        let mut shares = [0.0; 4];
        for position in 0..20_000 {
            shares[sampling.at(position).sample(&logits, 0).unwrap().id as usize] += 1.0 / 20_000.0;
        }
        shares
    }

    #[test]
    fn draws_follow_the_filtered_distribution() {
        let plain = Sampling {
            temperature: 1.0,
            ..Sampling::default()
        };
        let cases = [
            (Sampling::default(), [0.0, 1.0, 0.0, 0.0]),
            (plain, [1.0, 4.0, 2.0, 3.0]),
            (
                Sampling {
                    temperature: 0.5,
                    ..plain
                },
                [1.0, 16.0, 4.0, 9.0],
            ),
            (
                Sampling {
                    min_p: 0.45,
                    ..plain
                },
                [0.0, 4.0, 2.0, 3.0],
            ),
            (
                Sampling {
                    min_p: 0.45,
                    temperature: 0.5,
                    ..plain
                },
                [0.0, 16.0, 0.0, 9.0],
            ),
            (Sampling { top_k: 2, ..plain }, [0.0, 4.0, 0.0, 3.0]),
            (
                Sampling {
                    top_p: 0.75,
                    ..plain
                },
                [0.0, 4.0, 2.0, 3.0],
            ),
            (
                Sampling {
                    top_k: 3,
                    top_p: 0.75,
                    ..plain
                },
                [0.0, 4.0, 0.0, 3.0],
            ),
        ];
        for (sampling, weights) in cases {
            let total: f32 = weights.iter().sum();
            for (share, weight) in shares(sampling).into_iter().zip(weights) {
                assert_eq!(share == 0.0, weight == 0.0, "{sampling:?}");
                assert!((share - weight / total).abs() < 0.01, "{sampling:?}");
            }
        }
    }

    #[test]
    fn overflowed_logits_give_no_token() {
        for bad in [f32::NAN, f32::INFINITY] {
            assert_eq!(Sampling::default().sample(&[0.0, bad], 0), None);
        }
    }
}

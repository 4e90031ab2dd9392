//! `--job mixed`: one step of a busy server, again and again.

use std::fmt;
use std::str::FromStr;

use anyhow::{Context, Result, ensure};
use itertools::Itertools;
use shardwright::SequenceId;

use super::traffic::{TOO_LARGE, Traffic};
use super::{Bench, REPEATS, profile, repeat};
use crate::command::work::median;

/// Until every step has the whole mix, and its graph has been captured.
const FIRST_STEPS: usize = 4;
const TIMED_STEPS: usize = 32;
/// That a step reads, under any usual budget.
const LEAST_PROMPT_TOKENS: usize = 256;
const MOST_SEQUENCES: usize = 1024;

/// As in `decode:508x197+prefill:4x128`: sequences times their context, and prompts times their length.
#[derive(Clone)]
pub struct Mix(Vec<Part>);

#[derive(Clone, Copy)]
struct Part {
    decodes: bool,
    count: usize,
    length: usize,
}

impl FromStr for Mix {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let part = |text: &str| {
            let (job, sizes) = text.split_once(':')?;
            let size = |text: &str| {
                text.parse::<u32>()
                    .ok()
                    .filter(|&size| size > 0)
                    .map(|size| size as usize)
            };
            let (count, length) = sizes.split_once('x')?;
            let decodes = match job {
                "decode" => true,
                "prefill" => false,
                _ => return None,
            };
            Some(Part {
                decodes,
                count: size(count)?,
                length: size(length)?,
            })
        };
        let parts: Option<Vec<Part>> = text.split('+').map(part).collect();
        let parts = parts.ok_or(
            "expected decode:SEQUENCESxCONTEXT, prefill:PROMPTSxLENGTH, or several joined by +",
        )?;
        match parts.iter().map(|part| part.count).sum::<usize>() {
            ..=MOST_SEQUENCES => Ok(Self(parts)),
            _ => Err(format!("a step has at most {MOST_SEQUENCES} sequences")),
        }
    }
}

impl fmt::Display for Mix {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let part = |Part {
                        decodes,
                        count,
                        length,
                    }: &Part| {
            format!(
                "{}:{count}x{length}",
                if *decodes { "decode" } else { "prefill" }
            )
        };
        f.write_str(&self.0.iter().map(part).join("+"))
    }
}

impl Mix {
    fn parts(&self, decodes: bool) -> impl Iterator<Item = Part> {
        self.0
            .iter()
            .copied()
            .filter(move |part| part.decodes == decodes)
    }

    fn count(&self, decodes: bool) -> usize {
        self.parts(decodes).map(|part| part.count).sum()
    }

    /// With those of the prompts that are under way while the next are scheduled.
    fn sequences(&self) -> usize {
        self.count(true) + 2 * self.count(false)
    }

    /// The most that a sequence generates. Those that start first decode while the others' prompts are read.
    fn new_tokens(&self, drafts: usize) -> usize {
        let prompts: usize = self.parts(true).map(|part| part.count * part.length).sum();
        let steps =
            prompts.div_ceil(LEAST_PROMPT_TOKENS) + 2 * (FIRST_STEPS + TIMED_STEPS + profile::RUNS);
        steps.saturating_mul(drafts.saturating_add(1))
    }

    fn add_prompts(&self, traffic: &mut Traffic) -> Result<Vec<SequenceId>> {
        let added = self
            .parts(false)
            .map(|part| traffic.add_many(part.count, part.length, 1));
        added.flatten_ok().collect()
    }

    /// Starts the sequences that decode, so that they have their contexts in the middle of the timed steps.
    fn start(&self, traffic: &mut Traffic, drafts: usize) -> Result<Vec<SequenceId>> {
        let mut started = Vec::new();
        for part in self.parts(true) {
            let length = part
                .length
                .saturating_sub(FIRST_STEPS + TIMED_STEPS / 2 + 2)
                .max(1);
            started.extend(
                traffic
                    .add_many(part.count, length, self.new_tokens(drafts))?
                    .into_iter()
                    .map(|id| (id, length)),
            );
        }
        let ids = Vec::from_iter(started.iter().map(|&(id, _)| id));
        traffic.step_until_each_has_a_token(ids.clone())?;
        // The first have been decoding while the prompts of the others were read.
        for (id, length) in started {
            traffic.roll_back(id, length + 1).context(TOO_LARGE)?;
        }
        traffic.step_until_each_has_a_token(ids.clone())?;
        Ok(ids)
    }

    /// Adds the prompts, and takes a step for each micro-batch. Says whether those held the whole mix.
    fn round(&self, traffic: &mut Traffic, stages: usize) -> Result<bool> {
        self.add_prompts(traffic)?;
        let mut served = 0;
        for _ in 0..stages {
            served += traffic
                .step()?
                .iter()
                .filter(|event| event.token.is_some())
                .map(|event| event.sequence)
                .dedup()
                .count();
        }
        Ok(served >= self.count(true) + self.count(false))
    }
}

impl Bench {
    pub(super) fn mixed(&self) -> Result<()> {
        let length = |mix: &Mix| {
            mix.0
                .iter()
                .map(|part| part.length)
                .fold(0, usize::max)
                .saturating_add(mix.new_tokens(self.load.draft))
        };
        let longest = self.step.iter().map(length).max().unwrap_or(1);
        let sequences = self.step.iter().map(Mix::sequences).max().unwrap_or(1);
        let options = self.options(sequences, longest);
        let stages = self.rank.map_or(self.load.mapping().pp, |_| 1);
        let mut engine = self.load.engine(&self.load.checkpoint()?, options)?;
        let summary = engine.summary().clone();
        let mut traffic = Traffic::new(&mut engine, &self.features);
        for mix in &self.step {
            let decoding = mix.start(&mut traffic, self.load.draft)?;
            let run = |traffic: &mut Traffic| match decoding.is_empty() {
                true => mix
                    .add_prompts(traffic)
                    .and_then(|ids| traffic.step_until_each_has_a_token(ids))
                    .map(|()| true),
                false => mix.round(traffic, stages),
            };
            let whole = |traffic: &mut Traffic| {
                ensure!(
                    run(traffic)?,
                    "{mix} does not fit in a step, the cache or the model's context"
                );
                Ok(())
            };
            for _ in (1..FIRST_STEPS).filter(|_| !decoding.is_empty()) {
                run(&mut traffic)?;
            }
            let steps = if decoding.is_empty() {
                REPEATS
            } else {
                TIMED_STEPS
            };
            let ms = 1e3
                * median(&mut repeat(steps, || whole(&mut traffic))?)
                    .context("nothing was timed")?
                    .as_secs_f64();
            let samples = traffic.samples();
            let profile = self.profile.rows(|| {
                traffic.engine.profile();
                run(&mut traffic)?;
                Ok(traffic.engine.profile())
            })?;
            traffic.engine.stop_profiling();
            decoding
                .into_iter()
                .try_for_each(|id| traffic.engine.cancel(id))?;
            while !traffic.engine.is_idle() {
                traffic.step()?;
            }

            let (device, dtype) = (summary.device.to_string(), summary.dtype.to_string());
            let line = match self.json {
                true => serde_json::json!({
                    "job": "mixed", "step": mix.to_string(), "device": device, "dtype": dtype, "ms": ms,
                    "rank": self.rank, "leaves_out_communication": self.rank.is_some(),
                    "weight_bytes": summary.weight_bytes, "samples": samples,
                    "profile": profile, "ceilings": self.profile.ceilings,
                })
                .to_string(),
                false => format!("{mix}, {device} {dtype}: {ms:.3} ms{}", self.alone()),
            };
            self.print(&line, &profile)?;
        }
        Ok(())
    }
}

mod profile;

use std::io::{Write, stdout};
use std::num::NonZero;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use clap::{Args, ValueEnum};
use itertools::Itertools;
use shardwright::{Denoising, Engine, Event, LogitsProcessors, Options, Request};

use self::profile::Profile;
use super::load::{Load, room_for};
use super::resolution::{PROMPT_TOKENS, Resolution};
use super::work::{Rate, acceptance, median, refuse_overflow};

const DECODE_STEPS: usize = 128;
const REPEATS: usize = 20;
/// Slow devices stop early, once this much time and this many runs are in.
const ENOUGH: (Duration, usize) = (Duration::from_secs(5), 3);

#[derive(Args)]
pub struct Bench {
    /// What to time
    #[arg(long)]
    job: Job,
    /// Sequences at once, or samples in a step
    #[arg(long, value_name = "N", default_value = "1")]
    batch: NonZero<u16>,
    /// Tokens in each prompt [default: 128 for decode, 2048 for prefill, 512 for step]
    #[arg(long, value_name = "N")]
    context: Option<NonZero<u32>>,
    /// Time only this rank's share of the mapping, on one device, leaving out communication
    #[arg(long, value_name = "R")]
    rank: Option<usize>,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    pub load: Load,
    #[command(flatten)]
    resolution: Resolution,
    #[command(flatten)]
    profile: Profile,
}

#[derive(Clone, Copy, ValueEnum)]
enum Job {
    /// One step that adds a token to each sequence, as the context grows by up to 128
    Decode,
    /// Reading each prompt, and sampling its first token
    Prefill,
    /// One run of a diffusion model for each sample, as `denoise` makes them
    Step,
}

impl Bench {
    /// Times `Engine::step` by the host's clock, so everything that `generate` waits for counts.
    pub fn run(self) -> Result<()> {
        let (job, usual_context) = match self.job {
            Job::Decode => ("decode", 128),
            Job::Prefill => ("prefill", 2048),
            Job::Step => return self.step(),
        };
        self.resolution.refuse_for_language()?;
        let batch = usize::from(self.batch.get());
        let context = self
            .context
            .map_or(usual_context, |context| context.get() as usize);
        let mapping = self.load.mapping();
        let (stages, own) = match self.rank {
            Some(_) => (1, batch.div_ceil(mapping.attention_dp)),
            None => (mapping.pp, batch),
        };
        // Sequences whose prompts were read first already decode while the others' are read.
        let head_start =
            batch * context.saturating_mul(stages.min(8)).div_ceil(1024) + 2 * stages.min(1024);
        let profiled = if self.profile.profile {
            profile::RUNS + 2
        } else {
            0
        };
        let steps = head_start + DECODE_STEPS + 1 + profiled;
        let length = context + steps.saturating_mul(self.load.draft.saturating_add(1));
        let mut options = room_for(batch, length);
        options.only_rank = self.rank;
        let mut engine = self.load.engine(&self.load.checkpoint()?, options)?;
        let summary = engine.summary().clone();
        self.profile.check(summary.device)?;
        ensure!(
            context <= summary.context,
            "--context is {context}, but the model's context holds {}",
            summary.context
        );

        let mut run = Run {
            engine: &mut engine,
            batch,
            context,
            stages,
        };
        let (mut times, positions) = match self.job {
            Job::Decode => {
                run.prefill(usize::MAX)?;
                // Micro-batches take a round or two to reach their sizes.
                for _ in 2..2 * stages {
                    run.step()?;
                }
                let times = repeat(DECODE_STEPS, || run.decode())?;
                let middle = context + times.len() / 2;
                (times, middle..middle + 1)
            }
            _ => (repeat(REPEATS, || run.prefill(1))?, 0..context),
        };
        let mut is_first = true;
        let profile = self.profile.rows(|| {
            run.engine.profile();
            match self.job {
                // What is already under way is not profiled.
                Job::Decode if std::mem::take(&mut is_first) => {
                    run.decode().and_then(|()| run.decode())
                }
                Job::Decode => run.decode(),
                _ => run.prefill(1),
            }?;
            Ok(run.engine.profile())
        })?;
        let rate = Rate::new(
            &summary,
            (own, batch),
            positions,
            median(&mut times).context("nothing was timed")?,
        );

        let groups = self.rank.map_or(self.load.mapping().attention_dp, |_| 1);
        let group_bytes = summary.cache_positions * summary.position_bytes
            + summary.state_sequences * summary.state_bytes;
        let drafts = engine.acceptance();
        let (device, dtype) = (summary.device.to_string(), summary.dtype.to_string());
        let line = if self.json {
            serde_json::json!({
                "job": job, "batch": batch, "context": context, "device": device, "dtype": dtype,
                "ms": rate.ms, "gb_per_s": rate.gb_per_s, "tflop_per_s": rate.tflop_per_s,
                "rank": self.rank, "leaves_out_communication": self.rank.is_some(),
                "drafted": drafts.drafted, "accepted": drafts.accepted,
                "weight_bytes": summary.weight_bytes, "profile": profile,
                "cache_bytes": groups * group_bytes,
            })
            .to_string()
        } else {
            let alone = self.alone();
            let drafts = acceptance(drafts)
                .map(|rate| format!(", {rate}"))
                .unwrap_or_default();
            format!(
                "{job}, batch {batch}, context {context}, {device} {dtype}: {rate}{drafts}{alone}"
            )
        };
        self.print(&line, &profile)
    }

    /// The time includes giving the model its inputs and fetching its result.
    fn step(&self) -> Result<()> {
        let (batch, denoising) = (
            usize::from(self.batch.get()),
            self.resolution.denoising(Resolution::USUAL_SIDE),
        );
        let context = (self.context).map_or(PROMPT_TOKENS, |context| context.get() as usize);
        let mut options = Options::default();
        options.only_rank = self.rank;
        let mut denoiser = self.load.denoiser(&self.load.checkpoint()?, options)?;
        self.profile.check(denoiser.summary().device)?;
        let mut trial = denoiser.trial(&denoising, batch, context)?;
        let mut times = repeat(REPEATS, || Ok(denoiser.run_trial(&trial).map(drop)?))?;
        let seconds = median(&mut times)
            .context("nothing was timed")?
            .as_secs_f64();
        let profile = self
            .profile
            .rows(|| Ok(denoiser.profile_trial(&mut trial)?))?;

        let (
            summary,
            Denoising {
                height,
                width,
                frames,
                ..
            },
        ) = (denoiser.summary(), denoising);
        let share = self.rank.map_or(1, |_| self.load.mapping().world());
        let rate = Rate {
            ms: seconds * 1e3,
            gb_per_s: (batch * summary.weight_bytes) as f64 / seconds / 1e9,
            tflop_per_s: trial.flops / share as f64 / seconds / 1e12,
        };
        let (device, dtype) = (summary.device.to_string(), summary.dtype.to_string());
        let line = if self.json {
            serde_json::json!({
                "job": "step", "batch": batch, "context": context, "device": device, "dtype": dtype,
                "height": height, "width": width, "frames": frames,
                "ms": rate.ms, "gb_per_s": rate.gb_per_s, "tflop_per_s": rate.tflop_per_s,
                "rank": self.rank, "leaves_out_communication": self.rank.is_some(),
                "weight_bytes": summary.weight_bytes, "profile": profile,
            })
            .to_string()
        } else {
            let alone = self.alone();
            format!(
                "step, batch {batch}, {width} x {height} x {frames}, context {context}, {device} {dtype}: {rate}{alone}"
            )
        };
        self.print(&line, &profile)
    }

    fn print(&self, line: &str, profile: &[profile::Row]) -> Result<()> {
        let tables = profile::tables(if self.json { &[] } else { profile });
        Ok(write!(stdout(), "{line}\n{tables}")?)
    }

    fn alone(&self) -> String {
        let note = |rank| format!(" (rank {rank} alone: this leaves out communication)");
        self.rank.map(note).unwrap_or_default()
    }
}

struct Run<'a> {
    engine: &'a mut Engine,
    batch: usize,
    context: usize,
    stages: usize,
}

impl Run<'_> {
    /// Adds the batch, and steps until each sequence has a token.
    fn prefill(&mut self, max_tokens: usize) -> Result<()> {
        let vocabulary = self.engine.summary().vocabulary;
        let mut waiting = Vec::new();
        for sequence in 0..self.batch {
            let prompt = (0..self.context)
                .map(|at| ((sequence * self.context + at) * 7919 % vocabulary) as u32);
            let mut request = Request::new(prompt.collect(), max_tokens);
            request.processors = Some(LogitsProcessors::default());
            waiting.push(self.engine.add(request)?);
        }
        while !waiting.is_empty() {
            let events = self.step()?;
            waiting.retain(|&id| {
                !events
                    .iter()
                    .any(|event| event.sequence == id && event.token.is_some())
            });
        }
        Ok(())
    }

    /// Adds a token to each sequence, which takes a step for each micro-batch.
    fn decode(&mut self) -> Result<()> {
        let mut served = 0;
        for _ in 0..self.stages {
            if served < self.batch {
                let drawn = self
                    .step()?
                    .into_iter()
                    .filter(|event| event.token.is_some());
                served += drawn.map(|event| event.sequence).dedup().count();
            }
        }
        ensure!(
            served >= self.batch,
            "the batch does not fit in a step, the cache or the model's context"
        );
        Ok(())
    }

    fn step(&mut self) -> Result<Vec<Event>> {
        let events = self.engine.step()?;
        events
            .iter()
            .try_for_each(|event| refuse_overflow(event, self.engine.summary().dtype))?;
        Ok(events)
    }
}

/// The times of up to `most` runs, after one that compiles and captures.
fn repeat(most: usize, mut run: impl FnMut() -> Result<()>) -> Result<Vec<Duration>> {
    run()?;
    let (started, mut times) = (Instant::now(), Vec::new());
    while times.len() < most && (started.elapsed() < ENOUGH.0 || times.len() < ENOUGH.1) {
        let before = Instant::now();
        run()?;
        times.push(before.elapsed());
    }
    Ok(times)
}

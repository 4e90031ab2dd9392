mod mixed;
mod profile;
mod throughput;
mod traffic;

use std::io::{Write, stdout};
use std::num::NonZero;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use clap::{Args, ValueEnum};
use itertools::Itertools;
use shardwright::{Denoising, Options};

use self::mixed::Mix;
use self::profile::Profile;
use self::traffic::{Features, TOO_LARGE, Traffic};
use super::load::{Load, room_for};
use super::resolution::{Resolution, prompt_tokens};
use super::work::{Rate, acceptance, median};

const DECODE_STEPS: usize = 128;
const REPEATS: usize = 20;
/// Slow devices stop early, once this much time and this many runs are in.
const ENOUGH: (Duration, usize) = (Duration::from_secs(5), 3);

#[derive(Args)]
pub struct Bench {
    /// What to time
    #[arg(long)]
    job: Job,
    /// Sequences at once, or samples in a step [default: 1, or for throughput all, of which 1024 run]
    #[arg(long, value_name = "N", conflicts_with = "step")]
    batch: Option<NonZero<u16>>,
    /// Tokens in each prompt [default: 128 for decode and throughput, 2048 for prefill, 512 for step]
    #[arg(long, value_name = "N", conflicts_with = "step")]
    context: Option<NonZero<u32>>,
    /// For mixed: a step, as in decode:508x197+prefill:4x128. May be repeated
    #[arg(long, value_name = "STEP", required_if_eq("job", "mixed"))]
    step: Vec<Mix>,
    /// For throughput: tokens that each request generates [default: 128]
    #[arg(long, value_name = "N")]
    output_tokens: Option<NonZero<u32>>,
    /// For throughput: how many requests there are [default: 1024]
    #[arg(long, value_name = "N")]
    requests: Option<NonZero<u32>>,
    /// Time only this rank's share of the mapping, on one device, leaving out communication
    #[arg(long, value_name = "R")]
    rank: Option<usize>,
    /// Print a JSON object for each result
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    features: Features,
    #[command(flatten)]
    pub load: Load,
    #[command(flatten)]
    resolution: Resolution,
    #[command(flatten)]
    profile: Profile,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Job {
    /// One step that adds a token to each sequence, as the context grows by up to 128
    Decode,
    /// Reading each prompt, and sampling its first token
    Prefill,
    /// One step that decodes some sequences and reads the prompts of others
    Mixed,
    /// Many requests from start to end, with the time to first token and between tokens
    Throughput,
    /// One run of a diffusion model, a VAE or an encoder, for each sample
    Step,
}

impl Bench {
    /// Times `Engine::step` by the host's clock, so everything that `generate` waits for counts.
    pub fn run(mut self) -> Result<()> {
        ensure!(
            self.job == Job::Mixed || self.step.is_empty(),
            "--step is for --job mixed"
        );
        ensure!(
            self.job == Job::Throughput || self.output_tokens.or(self.requests).is_none(),
            "--output-tokens and --requests are for --job throughput"
        );
        if self.job != Job::Step {
            self.resolution.refuse_for_language()?;
        }
        self.profile
            .measure_ceilings(&self.load.options(self.options(1, 1))?)?;
        let (job, usual_context) = match self.job {
            Job::Decode => ("decode", 128),
            Job::Prefill => ("prefill", 2048),
            Job::Mixed => return self.mixed(),
            Job::Throughput => return self.throughput(),
            Job::Step => return self.step(),
        };
        let batch = self.batch();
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
        let mut engine = self
            .load
            .engine(&self.load.checkpoint()?, self.options(batch, length))?;
        let summary = engine.summary().clone();
        ensure!(
            context <= summary.context,
            "--context is {context}, but the model's context holds {}",
            summary.context
        );

        let mut run = Run {
            traffic: Traffic::new(&mut engine, &self.features),
            batch,
            context,
            stages,
        };
        let (mut times, positions) = match self.job {
            Job::Decode => {
                run.prefill(usize::MAX)?;
                // Micro-batches take a round or two to reach their sizes.
                for _ in 2..2 * stages {
                    run.traffic.step()?;
                }
                let times = repeat(DECODE_STEPS, || run.decode())?;
                let middle = context + times.len() / 2;
                (times, middle..middle + 1)
            }
            _ => (repeat(REPEATS, || run.prefill(1))?, 0..context),
        };
        let mut is_first = true;
        let profile = self.profile.rows(|| {
            run.traffic.engine.profile();
            match self.job {
                // What is already under way is not profiled.
                Job::Decode if std::mem::take(&mut is_first) => {
                    run.decode().and_then(|()| run.decode())
                }
                Job::Decode => run.decode(),
                _ => run.prefill(1),
            }?;
            Ok(run.traffic.engine.profile())
        })?;
        let rate = Rate::new(
            &summary,
            (own, batch),
            positions,
            median(&mut times).context("nothing was timed")?,
        );

        let drafts = engine.acceptance();
        let (device, dtype) = (summary.device.to_string(), summary.dtype.to_string());
        let line = if self.json {
            serde_json::json!({
                "job": job, "batch": batch, "context": context, "device": device, "dtype": dtype,
                "ms": rate.ms, "gb_per_s": rate.gb_per_s, "tflop_per_s": rate.tflop_per_s,
                "rank": self.rank, "leaves_out_communication": self.rank.is_some(),
                "drafted": drafts.drafted, "accepted": drafts.accepted,
                "weight_bytes": summary.weight_bytes, "profile": profile,
                "cache_bytes": summary.cache_bytes, "ceilings": self.profile.ceilings,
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
            self.batch(),
            self.resolution.denoising(Resolution::USUAL_SIDE),
        );
        let mut options = Options::default();
        options.only_rank = self.rank;
        let mut denoiser = self.load.denoiser(&self.load.checkpoint()?, options)?;
        let context = prompt_tokens(self.context, denoiser.summary());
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
                "ceilings": self.profile.ceilings,
            })
            .to_string()
        } else {
            let alone = self.alone();
            let size = if trial.is_of_text() {
                String::new()
            } else {
                format!(" {width} x {height} x {frames},")
            };
            format!("step, batch {batch},{size} context {context}, {device} {dtype}: {rate}{alone}")
        };
        self.print(&line, &profile)
    }

    fn batch(&self) -> usize {
        self.batch.map_or(1, |batch| batch.get().into())
    }

    fn options(&self, sequences: usize, length: usize) -> Options {
        let mut options = room_for(sequences, length);
        options.only_rank = self.rank;
        options
    }

    fn print(&self, line: &str, profile: &[profile::Row]) -> Result<()> {
        let mut tables = profile::tables(if self.json { &[] } else { profile });
        if let Some(it) = self.profile.ceilings.filter(|_| !self.json) {
            tables += &format!(
                "\nThe ceilings are {:.0} GB/s and {:.0} TFLOP/s.\n",
                it.gb_per_s, it.tflop_per_s
            );
        }
        Ok(write!(stdout(), "{line}\n{tables}")?)
    }

    fn alone(&self) -> String {
        let note = |rank| format!(" (rank {rank} alone: this leaves out communication)");
        self.rank.map(note).unwrap_or_default()
    }
}

struct Run<'a> {
    traffic: Traffic<'a>,
    batch: usize,
    context: usize,
    stages: usize,
}

impl Run<'_> {
    /// Adds the batch, and steps until each sequence has a token.
    fn prefill(&mut self, max_tokens: usize) -> Result<()> {
        let ids = self
            .traffic
            .add_many(self.batch, self.context, max_tokens)?;
        self.traffic.step_until_each_has_a_token(ids)
    }

    /// Adds a token to each sequence, which takes a step for each micro-batch.
    fn decode(&mut self) -> Result<()> {
        let mut served = 0;
        for _ in 0..self.stages {
            if served < self.batch {
                let drawn = self
                    .traffic
                    .step()?
                    .into_iter()
                    .filter(|event| event.token.is_some());
                served += drawn.map(|event| event.sequence).dedup().count();
            }
        }
        ensure!(served >= self.batch, TOO_LARGE);
        Ok(())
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

//! `--job throughput`: many requests through a warmed-up engine.

use std::collections::HashMap;
use std::fmt;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use serde::Serialize;
use shardwright::Finish;

use super::Bench;
use super::traffic::Traffic;

const USUAL_TOKENS: usize = 128;
const USUAL_BATCH: usize = 1024;

/// In milliseconds.
#[derive(Serialize)]
struct Percentiles {
    p50: f64,
    p90: f64,
    p99: f64,
    max: f64,
}

impl Percentiles {
    fn of(mut times: Vec<Duration>) -> Option<Self> {
        times.sort_unstable();
        let last = times.len().checked_sub(1)?;
        let [p50, p90, p99, max] =
            [50, 90, 99, 100].map(|percent| 1e3 * times[last * percent / 100].as_secs_f64());
        Some(Self { p50, p90, p99, max })
    }
}

impl fmt::Display for Percentiles {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { p50, p90, p99, max } = self;
        write!(
            f,
            "median {p50:.2} ms, 90th percentile {p90:.2}, 99th {p99:.2}, longest {max:.2}"
        )
    }
}

impl Bench {
    pub(super) fn throughput(&self) -> Result<()> {
        ensure!(
            !self.profile.profile,
            "--profile needs steps that are alike; use --job mixed"
        );
        let [context, output] = [self.context, self.output_tokens]
            .map(|it| it.map_or(USUAL_TOKENS, |it| it.get() as usize));
        let requests = self.requests.map_or(USUAL_BATCH, |it| it.get() as usize);
        let at_once = self
            .batch
            .map_or(requests, |it| requests.min(it.get().into()));
        let mut options = self.options(
            self.batch.map_or(at_once.min(USUAL_BATCH), |_| at_once),
            context + output,
        );
        options.warm_up = true;
        let loading = Instant::now();
        let mut engine = self.load.engine(&self.load.checkpoint()?, options)?;
        let (summary, load_seconds) = (engine.summary().clone(), loading.elapsed().as_secs_f64());
        let mut traffic = Traffic::new(&mut engine, &self.features);

        // For each request in the engine: when it came or last had a token, and whether it has had one.
        let mut open = HashMap::new();
        let (mut to_first, mut between, mut added) = (Vec::new(), Vec::new(), 0);
        let started = Instant::now();
        while added < requests || !open.is_empty() {
            while added < requests && open.len() < at_once {
                open.insert(traffic.add(context, output)?, (Instant::now(), false));
                added += 1;
            }
            let (events, now) = (traffic.step()?, Instant::now());
            for event in events.iter().filter(|event| event.token.is_some()) {
                ensure!(
                    event.finish != Some(Finish::Full),
                    "{context} and {output} tokens do not fit in the cache or the model's context"
                );
                if let Some((last, has_begun)) = open.insert(event.sequence, (now, true)) {
                    if has_begun {
                        &mut between
                    } else {
                        &mut to_first
                    }
                    .push(now - last);
                }
                if event.finish.is_some() {
                    open.remove(&event.sequence);
                }
            }
        }
        let seconds = started.elapsed().as_secs_f64();
        let rate = (to_first.len() + between.len()) as f64 / seconds;
        let [to_first, between] = [to_first, between].map(Percentiles::of);

        let (device, dtype) = (summary.device.to_string(), summary.dtype.to_string());
        let line = if self.json {
            serde_json::json!({
                "job": "throughput", "requests": requests, "batch": at_once, "context": context,
                "output_tokens": output, "device": device, "dtype": dtype, "seconds": seconds,
                "output_tokens_per_s": rate, "time_to_first_token_ms": to_first,
                "time_between_tokens_ms": between, "load_seconds": load_seconds,
                "rank": self.rank, "leaves_out_communication": self.rank.is_some(),
            })
            .to_string()
        } else {
            let times = [("to first token", to_first), ("between tokens", between)];
            let times = times
                .iter()
                .filter_map(|(name, times)| Some(format!("\ntime {name}: {}", times.as_ref()?)));
            format!(
                "{requests} requests of {context}/{output} tokens, {device} {dtype}: {rate:.0} output tokens/s{}{}",
                self.alone(),
                String::from_iter(times)
            )
        };
        self.print(&line, &[])
    }
}

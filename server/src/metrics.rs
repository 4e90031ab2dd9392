//! Prometheus metrics, with vLLM's names, labels and buckets, so that its dashboards carry over.

use std::sync::atomic::AtomicU64;
use std::time::Instant;

use prometheus_client::encoding::text::encode;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::Histogram;
use prometheus_client::registry::{Metric, Registry};
use shardwright_runtime::Engine;

const REQUEST_SECONDS: &[f64] = &[
    0.3, 0.5, 0.8, 1.0, 1.5, 2.0, 2.5, 5.0, 10.0, 15.0, 20.0, 30.0, 40.0, 50.0, 60.0, 120.0, 240.0,
    480.0, 960.0, 1920.0, 7680.0,
];
const FIRST_TOKEN_SECONDS: &[f64] = &[
    0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75, 1.0, 2.5, 5.0, 7.5, 10.0,
    20.0, 40.0, 80.0, 160.0, 640.0, 2560.0,
];
const TOKEN_SECONDS: &[f64] = &[
    0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.75, 1.0, 2.5, 5.0, 7.5, 10.0, 20.0,
    40.0, 80.0,
];
const FINISH_REASONS: [&str; 4] = ["stop", "length", "abort", "error"];

pub struct Metrics {
    running: Gauge,
    waiting: Gauge,
    cache_usage: Gauge<f64, AtomicU64>,
    preemptions: Counter,
    drafted: Counter,
    accepted: Counter,
    prompt_tokens: Counter,
    cache_queries: Counter,
    cache_hits: Counter,
    generation_tokens: Counter,
    finished: Family<[(&'static str, &'static str); 1], Counter>,
    to_first_token: Histogram,
    between_tokens: Histogram,
    per_token: Histogram,
    whole: Histogram,
    queue: Histogram,
    inference: Histogram,
    prefill: Histogram,
    decode: Histogram,
    prompt_lengths: Histogram,
    generation_lengths: Histogram,
    longest_generations: Histogram,
    registry: Registry,
}

/// The course of one sequence.
pub struct Progress {
    pub prompt_tokens: usize,
    pub cached_tokens: usize,
    pub tokens: usize,
    arrived: Instant,
    /// When it left the queue, and when its first and its latest token came.
    times: Option<[Instant; 3]>,
}

impl Progress {
    pub fn new(prompt_tokens: usize, arrived: Instant) -> Self {
        Self {
            prompt_tokens,
            cached_tokens: 0,
            tokens: 0,
            arrived,
            times: None,
        }
    }
}

fn add<M: Metric + Clone>(registry: &mut Registry, name: &str, help: &str, metric: M) -> M {
    registry.register(format!("shardwright:{name}"), help, metric.clone());
    metric
}

impl Metrics {
    pub fn new(model: &str, max_length: usize) -> Self {
        let labels = [
            ("engine".into(), "0".into()),
            ("model_name".into(), model.to_owned().into()),
        ];
        let mut registry = Registry::with_labels(labels.into_iter());
        let counter = |registry: &mut _, name, help| add(registry, name, help, Counter::default());
        let histogram = |registry: &mut _, name, help, buckets: &[f64]| {
            add(
                registry,
                name,
                help,
                Histogram::new(buckets.iter().copied()),
            )
        };
        let lengths = (0..10).flat_map(|power| [1.0, 2.0, 5.0].map(|it| it * 10f64.powi(power)));
        let (lengths, to) = (
            Vec::from_iter(lengths.filter(|&it| it <= max_length as f64)),
            &mut registry,
        );
        let metrics = Self {
            running: add(
                to,
                "num_requests_running",
                "Sequences in the batch",
                Gauge::default(),
            ),
            waiting: add(
                to,
                "num_requests_waiting",
                "Sequences in the queue",
                Gauge::default(),
            ),
            cache_usage: add(
                to,
                "kv_cache_usage_perc",
                "The KV cache in use, from 0 to 1",
                Gauge::default(),
            ),
            preemptions: counter(to, "num_preemptions", "Sequences that lost their pages"),
            drafted: counter(
                to,
                "spec_decode_num_draft_tokens",
                "Draft tokens that were verified",
            ),
            accepted: counter(
                to,
                "spec_decode_num_accepted_tokens",
                "Draft tokens that were right",
            ),
            prompt_tokens: counter(to, "prompt_tokens", "Tokens of prompts"),
            cache_queries: counter(
                to,
                "prefix_cache_queries",
                "Tokens sought in the prefix cache",
            ),
            cache_hits: counter(to, "prefix_cache_hits", "Tokens found in the prefix cache"),
            generation_tokens: counter(to, "generation_tokens", "Tokens generated"),
            finished: add(
                to,
                "request_success",
                "Sequences that have ended",
                Family::default(),
            ),
            to_first_token: histogram(
                to,
                "time_to_first_token_seconds",
                "From arrival to the first token",
                FIRST_TOKEN_SECONDS,
            ),
            between_tokens: histogram(
                to,
                "inter_token_latency_seconds",
                "From one token to the next",
                TOKEN_SECONDS,
            ),
            per_token: histogram(
                to,
                "request_time_per_output_token_seconds",
                "A sequence's mean time between tokens",
                TOKEN_SECONDS,
            ),
            whole: histogram(
                to,
                "e2e_request_latency_seconds",
                "From arrival to the last token",
                REQUEST_SECONDS,
            ),
            queue: histogram(
                to,
                "request_queue_time_seconds",
                "From arrival to the first step",
                REQUEST_SECONDS,
            ),
            inference: histogram(
                to,
                "request_inference_time_seconds",
                "From the first step to the last token",
                REQUEST_SECONDS,
            ),
            prefill: histogram(
                to,
                "request_prefill_time_seconds",
                "From the first step to the first token",
                REQUEST_SECONDS,
            ),
            decode: histogram(
                to,
                "request_decode_time_seconds",
                "From the first token to the last",
                REQUEST_SECONDS,
            ),
            prompt_lengths: histogram(to, "request_prompt_tokens", "Tokens in a prompt", &lengths),
            generation_lengths: histogram(
                to,
                "request_generation_tokens",
                "Tokens in an answer",
                &lengths,
            ),
            longest_generations: histogram(
                to,
                "request_max_num_generation_tokens",
                "Tokens in a request's longest answer",
                &lengths,
            ),
            registry,
        };
        // A rate needs the zero before the first.
        for reason in FINISH_REASONS {
            metrics.finished(reason).inc_by(0);
        }
        metrics
    }

    fn finished(&self, reason: &'static str) -> Counter {
        self.finished
            .get_or_create_owned(&[("finished_reason", reason)])
    }

    pub fn text(&self) -> String {
        let mut text = String::new();
        encode(&mut text, &self.registry).expect("a string takes any text");
        text
    }

    pub fn observe_queue(&self, running: usize, waiting: usize) {
        self.running.set(running as i64);
        self.waiting.set(waiting as i64);
    }

    pub fn observe_engine(&self, engine: &Engine) {
        let (stats, acceptance) = (engine.stats(), engine.acceptance());
        self.observe_queue(stats.running, stats.waiting);
        self.cache_usage.set(stats.cache_usage);
        let totals = [
            (&self.preemptions, stats.preemptions),
            (&self.drafted, acceptance.drafted),
            (&self.accepted, acceptance.accepted),
        ];
        for (counter, total) in totals {
            counter.inc_by(total as u64 - counter.get());
        }
    }

    /// For each step after the prompt has been read. It may have given no token, or several.
    pub fn observe_step(
        &self,
        progress: &mut Progress,
        has_token: bool,
        started: Instant,
        at: Instant,
    ) {
        progress.tokens += usize::from(has_token);
        self.generation_tokens.inc_by(has_token.into());
        let Some([.., latest]) = &mut progress.times else {
            self.to_first_token
                .observe((at - progress.arrived).as_secs_f64());
            self.prompt_tokens.inc_by(progress.prompt_tokens as u64);
            self.cache_queries.inc_by(progress.prompt_tokens as u64);
            self.cache_hits.inc_by(progress.cached_tokens as u64);
            progress.times = Some([started, at, at]);
            return;
        };
        if at > *latest {
            self.between_tokens.observe((at - *latest).as_secs_f64());
            *latest = at;
        }
    }

    pub fn observe_end(&self, progress: &Progress, reason: &'static str) {
        self.finished(reason).inc();
        let Some([started, first, last]) = progress.times else {
            return;
        };
        for (histogram, from, to) in [
            (&self.whole, progress.arrived, last),
            (&self.queue, progress.arrived, started),
            (&self.inference, started, last),
            (&self.prefill, started, first),
            (&self.decode, first, last),
        ] {
            histogram.observe((to - from).as_secs_f64());
        }
        if progress.tokens > 1 {
            self.per_token
                .observe((last - first).as_secs_f64() / (progress.tokens - 1) as f64);
        }
        self.prompt_lengths.observe(progress.prompt_tokens as f64);
        self.generation_lengths.observe(progress.tokens as f64);
    }

    pub fn observe_request(&self, longest_generation: usize) {
        self.longest_generations.observe(longest_generation as f64);
    }
}

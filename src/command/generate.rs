use std::hash::{BuildHasher, RandomState};
use std::io::{Write, stdout};
use std::time::Instant;

use anyhow::Result;
use clap::Args;
use clap::builder::NonEmptyStringValueParser;
use shardwright::{Architecture, Checkpoint, Finish, GenerationConfig, Request, Tokenizer};
use shardwright_runtime::{launched_rank, while_busy};

use super::load::{Load, room_for};
use super::processors::ProcessorFlags;
use super::prompt::Prompt;
use super::work::{Rate, acceptance, median, refuse_overflow};

const USUAL_MAX_TOKENS: usize = 256;

#[derive(Args)]
pub struct Generate {
    #[command(flatten)]
    prompt: Prompt,
    /// The most tokens to generate [default: the checkpoint's limit, or 256]
    #[arg(long, value_name = "N")]
    max_tokens: Option<usize>,
    /// End just before this text, in place of the checkpoint's stop strings. May be repeated
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true, value_parser = NonEmptyStringValueParser::new())]
    stop: Vec<String>,
    /// 0 is greedy [default: 0, or 1 with --top-k, --top-p, --min-p or --seed]
    #[arg(long, value_name = "T")]
    temperature: Option<f32>,
    /// Sample from the K likeliest tokens
    #[arg(long, value_name = "K")]
    top_k: Option<u32>,
    /// Sample from the likeliest tokens that hold this share of the probability
    #[arg(long, value_name = "P")]
    top_p: Option<f32>,
    /// Sample from the tokens that are at least this share as likely as the likeliest
    #[arg(long, value_name = "P")]
    min_p: Option<f32>,
    /// Makes sampling repeatable
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
    #[command(flatten)]
    processors: ProcessorFlags,
    #[command(flatten)]
    pub load: Load,
}

impl Generate {
    pub fn run(self) -> Result<()> {
        // A launcher gives standard input to rank 0 alone, and the prompt's file may lie only there.
        let is_first = launched_rank()?.is_none_or(|rank| rank == 0);
        let prompt = is_first
            .then(|| while_busy(|| self.prompt.text()))
            .transpose()?;
        let checkpoint = self.load.trained_checkpoint(|checkpoint| {
            self.processors.applied_to(checkpoint)?;
            Tokenizer::open(checkpoint).map(drop)
        })?;
        let Some(prompt) = prompt else {
            // Rank 0 sizes the cache.
            return Ok(self
                .load
                .engine(&checkpoint, room_for(1, usize::MAX))
                .map(drop)?);
        };
        // That matters more than what may be wrong with its tokenizer.
        Architecture::serving(checkpoint.config(), super::architectures())?;
        let started = Instant::now();
        let (tokenizer, settings) = (
            Tokenizer::open(&checkpoint)?,
            self.processors.applied_to(&checkpoint)?,
        );
        let request = self.request(
            self.prompt.encode(&prompt, &tokenizer)?,
            &checkpoint,
            &settings,
        )?;
        let prompt = request.prompt.len();
        let mut text = match self.stop.is_empty() {
            true => tokenizer
                .stream(&request.prompt)
                .stop_after(settings.stop_strings),
            false => tokenizer
                .stream(&request.prompt)
                .stop_before(self.stop.clone()),
        };
        let options = room_for(1, prompt.saturating_add(request.max_tokens));
        let mut engine = self.load.engine(&checkpoint, options)?;
        let summary = engine.summary().clone();
        engine.add(request)?;

        let loading = started.elapsed();
        let (mut times, mut last, mut finish) = (Vec::new(), Instant::now(), None);
        let (mut out, mut generated) = (stdout().lock(), 0);
        while !engine.is_idle() && !text.has_stopped() {
            let mut drawn = 0;
            for event in engine.step()? {
                refuse_overflow(&event, summary.dtype)?;
                finish = event.finish;
                let Some(token) = event.token else { continue };
                if finish != Some(Finish::Stop) {
                    out.write_all(text.push(token)?.as_bytes())?;
                    out.flush()?;
                }
                drawn += 1;
            }
            if drawn > 0 {
                let time = std::mem::replace(&mut last, Instant::now()).elapsed();
                times.push(time);
                generated += drawn;
            }
        }
        let has_stopped = text.has_stopped();
        writeln!(out, "{}", text.finish()?)?;

        if finish == Some(Finish::Full) && !has_stopped {
            note!(
                "stopped: the context is full after {} tokens",
                prompt + generated
            );
        }
        let mut report = format!(
            "{} {}: loaded in {loading:.2?}",
            summary.device, summary.dtype
        );
        if let [first, rest @ ..] = &mut times[..] {
            report += &format!(", {prompt} prompt tokens in {first:.2?}");
            if let Some(time) = median(rest) {
                let middle = prompt + generated / 2;
                let rate = Rate::new(&summary, (1, 1), middle..middle + 1, time);
                report += &match generated - 1 {
                    more if more == rest.len() => format!(", {more} more tokens at {rate}"),
                    more => format!(", {more} more tokens in {} steps at {rate}", rest.len()),
                };
            }
        }
        report.extend(acceptance(engine.acceptance()).map(|rate| format!(", {rate}")));
        note!("{report}");
        Ok(())
    }

    fn request(
        &self,
        prompt: Vec<u32>,
        checkpoint: &Checkpoint,
        settings: &GenerationConfig,
    ) -> Result<Request> {
        let max_tokens = self.max_tokens.or(settings.max_tokens(prompt.len()));
        let mut request = Request::new(prompt, max_tokens.unwrap_or(USUAL_MAX_TOKENS));
        request.stop = checkpoint.stop_tokens()?;
        request.processors = Some(settings.processors.clone());
        let draws =
            self.top_k.is_some() || self.top_p.or(self.min_p).is_some() || self.seed.is_some();
        request.sampling.temperature = self.temperature.unwrap_or(f32::from(draws));
        request.sampling.top_k = self.top_k.unwrap_or(0);
        request.sampling.top_p = self.top_p.unwrap_or(1.0);
        request.sampling.min_p = self.min_p.unwrap_or(0.0);
        request.sampling.seed = self.seed.unwrap_or_else(|| RandomState::new().hash_one(()));
        Ok(request)
    }
}

use std::time::Instant;

use anyhow::Result;
use clap::Args;
use shardwright::{Architecture, Request, Sampling, Tokenizer};
use shardwright_runtime::{launched_rank, while_busy};

use super::load::{Load, room_for};
use super::prompt::Prompt;
use super::reply::{Reply, ReplyFlags, stream_reply};
use super::work::{Rate, acceptance, median};

const USUAL_MAX_TOKENS: usize = 256;

#[derive(Args)]
pub struct Generate {
    #[command(flatten)]
    prompt: Prompt,
    /// The most tokens to generate [default: the checkpoint's limit, or 256]
    #[arg(long, value_name = "N")]
    max_tokens: Option<usize>,
    #[command(flatten)]
    reply: ReplyFlags,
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
            self.reply.processors.applied_to(checkpoint)?;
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
            self.reply.processors.applied_to(&checkpoint)?,
        );
        let prompt = self.prompt.encode(&prompt, &tokenizer)?;
        let max_tokens = self.max_tokens.or(settings.max_tokens(prompt.len()));
        let mut request = Request::new(prompt, max_tokens.unwrap_or(USUAL_MAX_TOKENS));
        request.stop = checkpoint.stop_tokens()?;
        request.processors = Some(settings.processors.clone());
        request.sampling = self.reply.sampling(Sampling::default());
        let prompt = request.prompt.len();
        let text = self
            .reply
            .text_stream(&tokenizer, &request.prompt, &settings);
        let options = room_for(1, prompt.saturating_add(request.max_tokens));
        let mut engine = self.load.engine(&checkpoint, options)?;
        let summary = engine.summary().clone();
        let loading = started.elapsed();
        let Reply {
            generated,
            mut times,
            ..
        } = stream_reply(&mut engine, request, text)?;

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
}

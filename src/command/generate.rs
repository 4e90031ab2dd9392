use std::time::Instant;

use anyhow::{Result, ensure};
use clap::Args;
use shardwright::{Request, Sampling, Tokenizer};
use shardwright_runtime::while_busy;

use super::load::{Load, is_diffusion, is_later_rank, room_for};
use super::picture::PictureFlags;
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
    picture: PictureFlags,
    #[command(flatten)]
    pub load: Load,
}

impl Generate {
    pub fn run(self) -> Result<()> {
        // A launcher gives standard input to rank 0 alone, and the prompt's file may lie only there.
        let is_first = !is_later_rank()?;
        let prompt = is_first
            .then(|| while_busy(|| self.prompt.text()))
            .transpose()?;
        let checkpoint = self.load.trained_checkpoint(|checkpoint| {
            if is_diffusion(checkpoint)? {
                return self
                    .picture
                    .check(checkpoint, prompt.as_deref().unwrap_or_default())
                    .map(drop);
            }
            self.reply.processors.applied_to(checkpoint)?;
            Tokenizer::open(checkpoint).map(drop)
        })?;
        if is_diffusion(&checkpoint)? {
            ensure!(
                self.max_tokens.is_none() && !self.prompt.is_chat() && self.reply.has_only_seed(),
                "of the flags for sampling text, a pipeline takes only --seed"
            );
            let prompt = (
                prompt.as_deref().unwrap_or_default(),
                self.prompt.prompt_file.as_deref(),
            );
            return self.picture.run(
                &self.load,
                &checkpoint,
                prompt,
                self.reply.sampling(Sampling::default()).seed,
            );
        }
        self.picture.refuse_for_language()?;
        let Some(prompt) = prompt else {
            // Rank 0 sizes the cache.
            return Ok(self
                .load
                .engine(&checkpoint, room_for(1, usize::MAX))
                .map(drop)?);
        };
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

//! What `generate` and `chat` share: how a reply is sampled, and streaming it.

use std::hash::{BuildHasher, RandomState};
use std::io::{Write, stdout};
use std::time::{Duration, Instant};

use anyhow::Result;
use clap::Args;
use clap::builder::NonEmptyStringValueParser;
use shardwright::{Engine, Finish, GenerationConfig, Request, Sampling, TextStream, Tokenizer};

use super::overflow::refuse_overflow;
use super::processors::ProcessorFlags;

#[derive(Args, Default, PartialEq)]
pub struct ReplyFlags {
    /// End just before this text, in place of the checkpoint's stop strings. May be repeated
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true, value_parser = NonEmptyStringValueParser::new())]
    stop: Vec<String>,
    /// 0 is greedy [default: for chat the checkpoint's; else 0, or 1 with --top-k, --top-p, --min-p or --seed]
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
    /// Makes sampling, or the noise of a picture, repeatable
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
    #[command(flatten)]
    pub processors: ProcessorFlags,
}

impl ReplyFlags {
    /// The flags, over the `usual` settings.
    pub fn sampling(&self, mut usual: Sampling) -> Sampling {
        let draws =
            self.top_k.is_some() || self.top_p.or(self.min_p).is_some() || self.seed.is_some();
        if draws && usual.temperature == 0.0 {
            usual.temperature = 1.0;
        }
        usual.temperature = self.temperature.unwrap_or(usual.temperature);
        usual.top_k = self.top_k.unwrap_or(usual.top_k);
        usual.top_p = self.top_p.unwrap_or(usual.top_p);
        usual.min_p = self.min_p.unwrap_or(usual.min_p);
        usual.seed = self.seed.unwrap_or_else(|| RandomState::new().hash_one(()));
        usual
    }

    pub fn has_only_seed(&self) -> bool {
        *self
            == Self {
                seed: self.seed,
                ..Self::default()
            }
    }

    pub fn text_stream(
        &self,
        tokenizer: &Tokenizer,
        prompt: &[u32],
        settings: &GenerationConfig,
    ) -> TextStream {
        match self.stop.is_empty() {
            true => tokenizer
                .stream(prompt)
                .stop_after(settings.stop_strings.clone()),
            false => tokenizer.stream(prompt).stop_before(self.stop.clone()),
        }
    }
}

#[derive(Default)]
pub struct Reply {
    pub text: String,
    pub generated: usize,
    /// Of each step that gave a token.
    pub times: Vec<Duration>,
}

/// Writes the reply to standard output as it comes, and a newline. It leaves the engine idle.
pub fn stream_reply(engine: &mut Engine, request: Request, mut text: TextStream) -> Result<Reply> {
    let (prompt, dtype) = (request.prompt.len(), engine.summary().dtype);
    let id = engine.add(request)?;
    let (mut reply, mut last, mut finish) = (Reply::default(), Instant::now(), None);
    let mut out = stdout().lock();
    while finish.is_none() && !text.has_stopped() {
        let before = reply.generated;
        for event in engine.step()? {
            refuse_overflow(&event, dtype)?;
            finish = event.finish;
            let Some(token) = event.token else { continue };
            if finish != Some(Finish::Stop) {
                let piece = text.push(token)?;
                out.write_all(piece.as_bytes())?;
                out.flush()?;
                reply.text += &piece;
            }
            reply.generated += 1;
        }
        if reply.generated > before {
            reply
                .times
                .push(std::mem::replace(&mut last, Instant::now()).elapsed());
        }
    }
    let (has_stopped, rest) = (text.has_stopped(), text.finish()?);
    writeln!(out, "{rest}")?;
    reply.text += &rest;
    match finish {
        None => engine.cancel(id)?,
        Some(Finish::Full) if !has_stopped => {
            note!(
                "stopped: the context is full after {} tokens",
                prompt + reply.generated
            );
        }
        Some(_) => {}
    }
    Ok(reply)
}

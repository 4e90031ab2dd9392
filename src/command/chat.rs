use std::io::{BufRead, IsTerminal, Read, Write, stderr, stdin};

use anyhow::{Context, Result};
use clap::Args;
use shardwright::{Error, Message, Request, TemplateVariables, Tokenizer};

use super::load::{Load, room_for};
use super::prompt::{MAX_BYTES, read};
use super::reply::{ReplyFlags, stream_reply};

#[derive(Args)]
pub struct Chat {
    /// A system message
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    system: Option<String>,
    /// Variables for the template, as in '{"enable_thinking": false}'
    #[arg(long, value_name = "JSON", value_parser = super::json::<TemplateVariables>)]
    chat_template_kwargs: Option<TemplateVariables>,
    /// The most tokens in a reply [default: the checkpoint's limit, or what the context holds]
    #[arg(long, value_name = "N")]
    max_tokens: Option<usize>,
    #[command(flatten)]
    reply: ReplyFlags,
    #[command(flatten)]
    pub load: Load,
}

impl Chat {
    /// Each turn sends the whole conversation, of which the prefix cache has nearly all.
    pub fn run(self) -> Result<()> {
        let mut messages = Vec::from_iter(self.system.iter().map(Message::system));
        let variables = self.chat_template_kwargs.clone().unwrap_or_default();
        // What would fail at the first turn should not wait for the weights.
        let checkpoint = self.load.trained_checkpoint(|checkpoint| {
            self.reply.processors.applied_to(checkpoint)?;
            let first_turn = [&messages[..], &[Message::user("Hello")]].concat();
            Tokenizer::open(checkpoint)?
                .encode_chat_with(&first_turn, &variables)
                .map(drop)
        })?;
        let (tokenizer, settings) = (
            Tokenizer::open(&checkpoint)?,
            self.reply.processors.applied_to(&checkpoint)?,
        );
        let mut usual = Request::new(Vec::new(), 0);
        (usual.stop, usual.processors) =
            (checkpoint.stop_tokens()?, Some(settings.processors.clone()));
        usual.sampling = self
            .reply
            .sampling(self.reply.processors.usual_sampling(&checkpoint)?);
        let mut engine = self.load.engine(&checkpoint, room_for(1, usize::MAX))?;

        while let Some(line) = next_line().context("standard input")? {
            messages.push(Message::user(line));
            let mut request = usual.clone();
            request.prompt = tokenizer.encode_chat_with(&messages, &variables)?;
            let max_tokens = self
                .max_tokens
                .or(settings.max_tokens(request.prompt.len()));
            request.max_tokens = max_tokens.unwrap_or(usize::MAX);
            let text = self
                .reply
                .text_stream(&tokenizer, &request.prompt, &settings);
            match stream_reply(&mut engine, request, text) {
                Ok(reply) => messages.push(Message::assistant(reply.text)),
                // A person can try a shorter message, and keeps the conversation.
                Err(error)
                    if stdin().is_terminal()
                        && matches!(error.downcast_ref(), Some(Error::Request(_))) =>
                {
                    note!("error: {error}");
                    messages.pop();
                }
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }
}

/// The next line that is not blank.
fn next_line() -> Result<Option<String>> {
    loop {
        if stdin().is_terminal() {
            stderr().write_all(b"> ").ok();
        }
        let mut bytes = Vec::new();
        if stdin()
            .lock()
            .take(MAX_BYTES as u64 + 1)
            .read_until(b'\n', &mut bytes)?
            == 0
        {
            return Ok(None);
        }
        let line = read(&bytes[..])?;
        if !line.trim().is_empty() {
            return Ok(Some(line));
        }
    }
}

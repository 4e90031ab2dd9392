//! The flags that say what `generate` continues.

use std::fs::File;
use std::io::{IsTerminal, Read, stdin};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use clap::Args;
use clap::error::ErrorKind;
use shardwright::{Message, TemplateVariables, Tokenizer};

pub const MAX_BYTES: usize = 64 << 20;

#[derive(Args)]
#[group(skip)]
pub struct Prompt {
    /// The text to continue, or to make a picture of [default: what is piped to standard input]
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    prompt: Option<String>,
    /// Read the prompt from this file, or with - from standard input
    #[arg(long, value_name = "FILE", conflicts_with = "prompt")]
    pub prompt_file: Option<PathBuf>,
    /// Send the prompt as a user's message, in the checkpoint's chat template
    #[arg(long)]
    chat: bool,
    /// A system message before it. Implies --chat
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    system: Option<String>,
    /// Variables for the template, as in '{"enable_thinking": false}'. Implies --chat
    #[arg(long, value_name = "JSON", value_parser = super::json::<TemplateVariables>)]
    chat_template_kwargs: Option<TemplateVariables>,
}

impl Prompt {
    pub fn text(&self) -> Result<String> {
        match (&self.prompt, self.prompt_file.as_deref()) {
            (Some(text), _) => Ok(text.clone()),
            (_, Some(path)) => read_file(path),
            _ => match (!stdin().is_terminal())
                .then(|| read_file("-".as_ref()))
                .transpose()?
            {
                Some(text) if !text.is_empty() => Ok(text),
                _ => {
                    let cause =
                        "there is no prompt: give --prompt or --prompt-file, or pipe it in\n";
                    clap::Error::raw(ErrorKind::MissingRequiredArgument, cause).exit()
                }
            },
        }
    }

    pub fn is_chat(&self) -> bool {
        self.chat || self.system.is_some() || self.chat_template_kwargs.is_some()
    }

    pub fn encode(&self, text: &str, tokenizer: &Tokenizer) -> Result<Vec<u32>> {
        if !self.is_chat() {
            return Ok(tokenizer.encode(text)?);
        }
        let system = self.system.iter().map(Message::system);
        let messages = Vec::from_iter(system.chain([Message::user(text)]));
        let variables = self.chat_template_kwargs.clone().unwrap_or_default();
        Ok(tokenizer.encode_chat_with(&messages, &variables)?)
    }
}

/// `-` is standard input.
pub fn read_file(path: &Path) -> Result<String> {
    match path == Path::new("-") {
        true => read(stdin()).context("standard input"),
        false => File::open(path)
            .map_err(Into::into)
            .and_then(read)
            .with_context(|| path.display().to_string()),
    }
}

/// The text without what an editor adds: a byte-order mark, carriage returns, and the last line's end.
pub fn read(source: impl Read) -> Result<String> {
    let mut bytes = Vec::new();
    source.take(MAX_BYTES as u64 + 1).read_to_end(&mut bytes)?;
    ensure!(
        bytes.len() <= MAX_BYTES,
        "a prompt has at most {} MiB",
        MAX_BYTES >> 20
    );
    let (text, encoding, is_damaged) = encoding_rs::UTF_8.decode(&bytes);
    ensure!(!is_damaged, "the prompt is not {} text", encoding.name());
    let text = text.replace("\r\n", "\n").replace('\r', "\n");
    Ok(text.strip_suffix('\n').unwrap_or(&text).to_owned())
}

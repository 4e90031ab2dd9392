use std::io::{Write, stdout};
use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::Args;
use shardwright::{EmbeddingConfig, Options};
use shardwright_runtime::launched_rank;

use super::load::{Load, room_for};
use super::prompt;

#[derive(Args)]
pub struct Embed {
    /// A text to embed. May be repeated
    #[arg(
        long,
        value_name = "TEXT",
        allow_hyphen_values = true,
        required_unless_present = "prompt_file"
    )]
    prompt: Vec<String>,
    /// Embed each line of this file, or with - of standard input
    #[arg(long, value_name = "FILE", conflicts_with = "prompt")]
    prompt_file: Option<PathBuf>,
    #[command(flatten)]
    pub load: Load,
}

impl Embed {
    pub fn run(self) -> Result<()> {
        let checkpoint = self
            .load
            .trained_checkpoint(|checkpoint| EmbeddingConfig::open(checkpoint).map(drop))?;
        if launched_rank()?.is_some_and(|rank| rank > 0) {
            return Ok(self
                .load
                .embedder(&checkpoint, room_for(1, usize::MAX))
                .map(drop)?);
        }
        let file = self
            .prompt_file
            .as_deref()
            .map(prompt::read_file)
            .transpose()?;
        let texts = self
            .prompt
            .iter()
            .map(String::as_str)
            .chain(file.iter().flat_map(|text| text.split('\n')));
        let config = EmbeddingConfig::open(&checkpoint)?;
        let encode = |(text, number): (&str, usize)| {
            config
                .encode(text)
                .with_context(|| format!("text {number}"))
        };
        let sequences: Vec<_> = texts.zip(1..).map(encode).collect::<Result<_>>()?;
        let longest = sequences.iter().map(Vec::len).max().unwrap_or(1);
        let mut embedder = self.load.embedder(
            &checkpoint,
            room_for(sequences.len().min(Options::default().max_batch), longest),
        )?;
        let mut out = stdout().lock();
        for vector in embedder.embed_tokens(&sequences)? {
            writeln!(out, "{}", serde_json::to_string(&vector)?)?;
        }
        Ok(())
    }
}

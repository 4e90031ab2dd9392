use std::io::{Write, stdout};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use clap::Args;
use shardwright::{EmbeddingConfig, Options};

use super::load::{Load, is_later_rank, room_for};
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
        if is_later_rank()? {
            return Ok(self
                .load
                .embedder(&checkpoint, room_for(1, usize::MAX))
                .map(drop)?);
        }
        let texts = self.prompt_file.as_deref().map_or(Ok(self.prompt), lines)?;
        let config = EmbeddingConfig::open(&checkpoint)?;
        let encode = |(text, number): (&String, usize)| {
            config
                .encode(text)
                .with_context(|| format!("text {number}"))
        };
        let sequences: Vec<_> = texts.iter().zip(1..).map(encode).collect::<Result<_>>()?;
        let most = config.max_tokens();
        if let full @ 1.. = sequences.iter().filter(|it| it.len() == most).count() {
            note!(
                "warning: the model reads only the first {most} tokens of a text, and {full} of these have as many or more"
            );
        }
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

/// Blank lines count only before the last text, so that a vector has the number of its line.
fn lines(path: &Path) -> Result<Vec<String>> {
    let mut lines = Vec::from_iter(prompt::read_file(path)?.lines().map(String::from));
    let last = lines.iter().rposition(|line| !line.trim().is_empty());
    lines.truncate(last.with_context(|| format!("{}: there is no text", path.display()))? + 1);
    Ok(lines)
}

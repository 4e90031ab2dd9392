use std::io::{Write, stdout};
use std::path::PathBuf;

use anyhow::Result;
use clap::Args;

#[derive(Args)]
pub struct Check {
    #[arg(value_name = "FILE.model")]
    file: PathBuf,
    /// Print the hints that `@shard(auto)` stands for
    #[arg(long)]
    hints: bool,
}

impl Check {
    pub fn run(self) -> Result<()> {
        let model = shardwright_dsl::check_file(&self.file)?;
        for warning in shardwright_codegen::warnings(&model)?.render(true) {
            note!("{warning}\n");
        }
        note!("{}: no errors", self.file.display());
        if self.hints {
            if model.auto.is_none() {
                note!("no hints are inferred without `@shard(auto)` before `model`");
            }
            for hint in shardwright_codegen::inferred_hints(&model)? {
                writeln!(stdout(), "{hint}")?;
            }
        }
        Ok(())
    }
}

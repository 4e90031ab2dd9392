use std::path::PathBuf;

use anyhow::Result;
use clap::Args;
use shardwright_codegen::Pass;

#[derive(Args)]
pub struct Check {
    #[arg(value_name = "FILE.model")]
    file: PathBuf,
}

impl Check {
    pub fn run(self) -> Result<()> {
        let model = shardwright_dsl::check_file(&self.file)?;
        // Sharding and fusion hints are checked by the passes that act on them.
        shardwright_codegen::ir(&model, Pass::Fuse)?;
        eprintln!("{}: no errors", self.file.display());
        Ok(())
    }
}

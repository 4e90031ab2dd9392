use std::io::{Write, stdout};
use std::path::PathBuf;

use anyhow::Result;
use clap::Args;
use shardwright_codegen::{DEFAULT_RUNTIME, Pass};

#[derive(Args)]
pub struct Emit {
    #[arg(value_name = "FILE.model")]
    file: PathBuf,
    /// Print the compiler's own form after this pass, which may change between releases
    #[arg(long, value_name = "PASS", value_parser = pass)]
    ir: Option<Pass>,
}

impl Emit {
    pub fn run(self) -> Result<()> {
        let model = shardwright_dsl::check_file(&self.file)?;
        let text = match self.ir {
            Some(pass) => shardwright_codegen::ir(&model, pass)?,
            None => shardwright_codegen::rust(&model, DEFAULT_RUNTIME)?,
        };
        Ok(stdout().write_all(text.as_bytes())?)
    }
}

fn pass(name: &str) -> Result<Pass, String> {
    let pass = Pass::ALL.into_iter().find(|pass| pass.name() == name);
    pass.ok_or_else(|| format!("expected one of {}", Pass::ALL.map(Pass::name).join(", ")))
}

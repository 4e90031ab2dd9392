//! `build` and `--model`: this command again, compiled with a user's model in it.

mod cargo;

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use clap::Args;

use super::output;

/// Set for the program that was built for `--model`, which therefore has nothing to build.
const BUILT: &str = "SHARDWRIGHT_BUILT";

#[derive(Args)]
pub struct ModelFlag {
    /// Use this architecture in place of the built-in ones. Cargo builds it when it has changed
    #[arg(long = "model", value_name = "FILE.model")]
    pub file: Option<PathBuf>,
}

impl ModelFlag {
    pub fn files(&self) -> Result<Vec<PathBuf>> {
        self.file.as_deref().map_or(Ok(Vec::new()), with_imports)
    }
}

fn with_imports(file: &Path) -> Result<Vec<PathBuf>> {
    let model = shardwright_dsl::check_file(file)?;
    Ok(model.sources.paths().map(Path::to_owned).collect())
}

#[derive(Args)]
pub struct Build {
    #[arg(value_name = "FILE.model")]
    file: PathBuf,
    /// Where to write the program
    #[arg(long, value_name = "BIN")]
    output: PathBuf,
}

impl Build {
    pub fn run(self) -> Result<()> {
        output::check(&[&self.output], &with_imports(&self.file)?)?;
        output::copy(&cargo::program_for(&self.file)?, &self.output)
    }
}

/// Hands the command line over to the program for this model. It returns only in that program.
pub fn switch_to(model: &Path) -> Result<()> {
    if env::var_os(BUILT).is_some() {
        return Ok(());
    }
    let program = shardwright_runtime::while_busy(|| cargo::program_for(model))?;
    let mut command = Command::new(&program);
    command.args(env::args_os().skip(1)).env(BUILT, "1");
    // Taking over the process keeps its signals, and its place under a launcher.
    #[cfg(unix)]
    let error = std::os::unix::process::CommandExt::exec(&mut command);
    #[cfg(not(unix))]
    let error = match command.status() {
        Ok(status) => std::process::exit(status.code().unwrap_or(1)),
        Err(error) => error,
    };
    Err(error).with_context(|| program.display().to_string())
}

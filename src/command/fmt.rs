use std::fs;
use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use clap::Args;
use shardwright_dsl::Diagnostics;
use tempfile::NamedTempFile;

#[derive(Args)]
pub struct Fmt {
    #[arg(value_name = "FILE.model", required = true)]
    files: Vec<PathBuf>,
    /// Change nothing, and fail if a file would change
    #[arg(long)]
    check: bool,
}

impl Fmt {
    pub fn run(self) -> Result<()> {
        let mut failures = 0;
        for error in self.files.iter().filter_map(|file| self.format(file).err()) {
            failures += 1;
            match error.downcast_ref::<Diagnostics>() {
                Some(errors) => anstream::eprintln!("{}\n", errors.render(true).join("\n\n")),
                None => eprintln!("error: {error:#}"),
            }
        }
        match failures {
            0 => Ok(()),
            1 => bail!("1 file is not formatted"),
            _ => bail!("{failures} files are not formatted"),
        }
    }

    fn format(&self, file: &Path) -> Result<()> {
        let shown = file.display();
        let text =
            shardwright_dsl::read_file(file).with_context(|| format!("cannot read `{shown}`"))?;
        let tidy = shardwright_dsl::format(file, &text)?;
        if tidy == text {
            return Ok(());
        }
        if self.check {
            let lines = text.split_inclusive('\n').zip(tidy.split_inclusive('\n'));
            let line = lines.take_while(|(old, new)| old == new).count() + 1;
            bail!("{shown}:{line}: the layout is not canonical");
        }
        // Reading replaces any bytes that are not UTF-8, and writing that back would lose them.
        ensure!(fs::read(file)? == text.as_bytes(), "`{shown}` is not UTF-8");
        replace(file, &tidy).with_context(|| format!("cannot write `{shown}`"))
    }
}

/// Changes the whole file or none of it. It keeps its permissions, and any symbolic link to it.
fn replace(file: &Path, text: &str) -> io::Result<()> {
    let file = fs::canonicalize(file)?;
    let permissions = fs::metadata(&file)?.permissions();
    if permissions.readonly() {
        return Err(ErrorKind::PermissionDenied.into());
    }
    let mut new = NamedTempFile::new_in(file.with_file_name(""))?;
    new.write_all(text.as_bytes())?;
    new.as_file().set_permissions(permissions)?;
    new.as_file().sync_all()?;
    new.persist(file)?;
    Ok(())
}

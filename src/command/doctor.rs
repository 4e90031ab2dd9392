use std::io::{Write, stdout};

use anyhow::Result;
use shardwright_runtime::Finding;

pub fn run() -> Result<()> {
    let mut out = stdout().lock();
    let models: Vec<_> = super::architectures()
        .iter()
        .flat_map(|model| model.model_types())
        .collect();
    writeln!(out, "ok       models: {}", models.join(", "))?;
    writeln!(
        out,
        "ok       CPU: {} threads",
        std::thread::available_parallelism()?
    )?;
    for Finding { subject, found } in shardwright_runtime::doctor() {
        match found {
            Ok(found) => writeln!(out, "ok       {subject}: {found}")?,
            Err(error) => writeln!(out, "missing  {subject}: {error}")?,
        }
    }
    Ok(())
}

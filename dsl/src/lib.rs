//! The shardwright model language: text in, a checked [`Model`] out.
//!
//! This crate knows nothing of Rust or CUDA. `docs/language.md` describes the language.

mod ast;
mod check;
mod diagnostic;
mod dimension;
pub mod fixed;
pub mod graph;
mod limits;
mod load;
pub mod model;
mod parse;
mod source;

use std::io::{self, Read};
use std::path::Path;
use std::{fs, panic, thread};

pub use diagnostic::{Diagnostic, Diagnostics};
pub use model::Model;
pub use source::{Sources, Span};

/// Enough for the deepest input that the limits allow, in a build without optimisation.
const STACK_BYTES: usize = 256 << 20;

/// Checks the model in a file, with its imports.
pub fn check_file(path: impl AsRef<Path>) -> Result<Model, Diagnostics> {
    check(path, |path| {
        let mut bytes = Vec::new();
        fs::File::open(path)?
            .take(limits::FILE_BYTES as u64 + 1)
            .read_to_end(&mut bytes)?;
        Ok(String::from_utf8_lossy(&bytes).into_owned())
    })
}

/// Checks the model at `path`, with `read` giving the text of that file and of each import.
pub fn check(
    path: impl AsRef<Path>,
    read: impl Fn(&Path) -> io::Result<String> + Sync,
) -> Result<Model, Diagnostics> {
    let path = path.as_ref();
    let run = || {
        let mut sources = Sources::default();
        match load::load(path, &read, &mut sources).and_then(|modules| check::check(&modules)) {
            Ok(model) => Ok(Model { sources, ..model }),
            Err(errors) => Err(Diagnostics::new(sources, errors)),
        }
    };
    // On a thread of its own, so that the limits hold whatever stack the caller has left.
    thread::scope(|scope| {
        match thread::Builder::new()
            .stack_size(STACK_BYTES)
            .spawn_scoped(scope, run)
        {
            Ok(checker) => checker
                .join()
                .unwrap_or_else(|payload| panic::resume_unwind(payload)),
            Err(_) => run(),
        }
    })
}

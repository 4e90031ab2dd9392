//! The shardwright model language: text in, a checked [`Model`] out.
//!
//! This crate knows nothing of Rust or CUDA. `docs/language.md` describes the language.
//! Its items serve shardwright's other crates, and may change in any release.

mod ast;
mod check;
mod diagnostic;
mod dimension;
#[doc(hidden)]
pub mod editor;
pub mod fixed;
pub mod graph;
mod ids;
mod layout;
mod limits;
mod load;
mod maths;
pub mod model;
mod parse;
pub mod presets;
pub mod primitive;
pub mod primitives;
mod show;
mod source;
mod tokens;
mod warnings;

use std::io::{self, Read};
use std::path::Path;
use std::{fs, panic, thread};

use encoding_rs::{Encoding, UTF_8};

pub use diagnostic::{Diagnostic, Diagnostics};
pub use model::Model;
pub use source::{Sources, Span};
#[doc(hidden)]
pub use warnings::warnings;

/// Enough for the deepest input that the limits allow, in a build without optimisation.
const STACK_BYTES: usize = 256 << 20;

/// Checks the model in a file, with its imports.
pub fn check_file(path: impl AsRef<Path>) -> Result<Model, Diagnostics> {
    check(path, read_file)
}

/// A file's text with any byte-order mark, or enough of it to tell that it is too large.
#[doc(hidden)]
pub fn read_file(path: &Path) -> io::Result<String> {
    let mut bytes = Vec::new();
    fs::File::open(path)?
        .take(2 * (limits::FILE_BYTES as u64 + 1))
        .read_to_end(&mut bytes)?;
    let encoding = Encoding::for_bom(&bytes).map_or(UTF_8, |(encoding, _)| encoding);
    Ok(encoding.decode_without_bom_handling(&bytes).0.into_owned())
}

/// Checks the model at `path`, with `read` giving the text of that file and of each import.
pub fn check(
    path: impl AsRef<Path>,
    read: impl Fn(&Path) -> io::Result<String> + Sync,
) -> Result<Model, Diagnostics> {
    load_and_check(path.as_ref(), &read, check::check)
}

fn load_and_check(
    path: &Path,
    read: load::Resolver,
    check: impl Fn(&[load::Module], &'static [check::Function]) -> Result<Model, Vec<Diagnostic>> + Sync,
) -> Result<Model, Diagnostics> {
    with_stack(|| {
        let mut sources = Sources::default();
        match load::load(path, read, &mut sources)
            .and_then(|modules| check(&modules, primitives::FUNCTIONS))
        {
            Ok(model) => Ok(Model { sources, ..model }),
            Err(errors) => Err(Diagnostics::new(sources, errors)),
        }
    })
}

/// The text of the file at `path` in the canonical layout, or its syntax errors. It keeps a
/// byte-order mark, and the kind of line ending that the first line has.
#[doc(hidden)]
pub fn format(path: &Path, text: &str) -> Result<String, Diagnostics> {
    with_stack(|| {
        let mut sources = Sources::default();
        let file = sources.add(path, text);
        let fail = |errors| Diagnostics::new(sources.clone(), errors);
        let refuse = |message| Err(fail(vec![Diagnostic::unplaced(message)]));
        if text.len() > limits::FILE_BYTES {
            return refuse(load::too_large(path));
        }
        let plain = &sources.files[file].text;
        parse::recover::parse_all(file, plain).map_err(fail)?;
        let tree = parse::recover::tree(file, plain).expect("it was parsed");
        let mut tidy = layout::lay_out(plain, &parse::roles::roles(tree));
        if text
            .split_once('\n')
            .is_some_and(|(first, _)| first.ends_with('\r'))
        {
            tidy = tidy.replace('\n', "\r\n");
        }
        if text.starts_with('\u{feff}') {
            tidy.insert(0, '\u{feff}');
        }
        if tidy.len() > limits::FILE_BYTES {
            return refuse(format!("once laid out, {}", load::too_large(path)));
        }
        Ok(tidy)
    })
}

/// Runs on a thread of its own, so that the limits hold whatever stack the caller has left.
fn with_stack<T: Send>(run: impl Fn() -> T + Sync) -> T {
    thread::scope(|scope| {
        match thread::Builder::new()
            .stack_size(STACK_BYTES)
            .spawn_scoped(scope, &run)
        {
            Ok(worker) => worker
                .join()
                .unwrap_or_else(|payload| panic::resume_unwind(payload)),
            Err(_) => run(),
        }
    })
}

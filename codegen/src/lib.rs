//! The shardwright compiler: a checked model in, Rust out.
//!
//! This crate does no I/O and does not link the runtime. It only writes calls to it.
//! Its items serve shardwright's other crates, and may change in any release.

mod auto;
mod driver;
mod emit;
mod fuse;
mod hover;
mod ir;
mod logit_rows;
mod logits;
mod lower;
mod names;
mod pipeline;
mod print;
mod rules;
mod shard;
mod splits;
mod unfused;
mod warnings;

use shardwright_dsl::{Diagnostics, Model};

pub use crate::driver::Pass;
use crate::driver::compile;
pub use crate::emit::DEFAULT_RUNTIME;
#[doc(hidden)]
pub use crate::hover::hover;
pub use crate::unfused::unfused;
pub use crate::warnings::warnings;

/// The items of a Rust module that runs the model. `runtime` is the path of a crate with a
/// `generated` module, such as [`DEFAULT_RUNTIME`].
pub fn rust(model: &Model, runtime: &str) -> Result<String, Diagnostics> {
    Ok(emit::emit(&compile(model, Pass::Fuse)?, runtime))
}

/// The program as text, as it stands after a pass.
pub fn ir(model: &Model, after: Pass) -> Result<String, Diagnostics> {
    Ok(compile(model, after)?.to_string())
}

/// Checks all that [`rust`] does, and lists the hints that `@shard(auto)` stands for, each as
/// `file:line: hint`.
pub fn inferred_hints(model: &Model) -> Result<Vec<String>, Diagnostics> {
    let inferred = compile(model, Pass::Fuse)?.inferred.into_iter();
    Ok(Vec::from_iter(inferred.map(|(span, hint)| {
        format!("{}: {hint}", model.sources.cite(span))
    })))
}

//! The shardwright compiler: a checked model in, Rust out.
//!
//! This crate does no I/O and does not link the runtime. It only writes calls to it.
//! Its items serve shardwright's other crates, and may change in any release.

mod auto;
mod emit;
mod fuse;
mod hover;
mod ir;
mod logits;
mod lower;
mod names;
mod pipeline;
mod primitives;
mod print;
mod shard;
mod splits;
mod unfused;
mod wanted;
mod warnings;

use shardwright_dsl::{Diagnostic, Diagnostics, Model};

#[doc(hidden)]
pub use crate::hover::hover;
use crate::ir::Program;
pub use crate::unfused::unfused;
pub use crate::warnings::warnings;

/// A step of the compiler, after which [`ir`] can show the program.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pass {
    /// Drops unused code, and connects the entry function to its input and output.
    Lower,
    /// Keeps only the rows whose logits are wanted, once tokens no longer mix.
    Wanted,
    /// Cuts the `@pipeline` loops into stages.
    Pipeline,
    /// Infers hints for `@shard(auto)`, gives each value a sharding type, and inserts the
    /// collectives that follow from them.
    Shard,
    /// Merges linear layers, and turns pointwise and row operations into kernels.
    Fuse,
}

impl Pass {
    /// In the order in which they run.
    pub const ALL: [Pass; 5] = [
        Pass::Lower,
        Pass::Wanted,
        Pass::Pipeline,
        Pass::Shard,
        Pass::Fuse,
    ];

    pub fn name(self) -> &'static str {
        match self {
            Pass::Lower => "lower",
            Pass::Wanted => "wanted",
            Pass::Pipeline => "pipeline",
            Pass::Shard => "shard",
            Pass::Fuse => "fuse",
        }
    }
}

/// The crate that generated code calls, unless another is named.
pub const DEFAULT_RUNTIME: &str = "::shardwright";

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

fn compile(model: &Model, last: Pass) -> Result<Program<'_>, Diagnostics> {
    let mut program = Program::new(model);
    for pass in Pass::ALL {
        let mut errors: Vec<Diagnostic> = Vec::new();
        match pass {
            Pass::Lower => lower::run(&mut program),
            Pass::Wanted => wanted::run(&mut program),
            Pass::Pipeline => pipeline::run(&mut program, &mut errors),
            Pass::Shard => {
                auto::run(&mut program);
                shard::run(&mut program, &mut errors);
            }
            Pass::Fuse => {
                fuse::run(&mut program, &mut errors);
                errors.extend(logits::check(model).filter(|_| errors.is_empty()));
            }
        }
        if !errors.is_empty() {
            return Err(Diagnostics::new(model.sources.clone(), errors));
        }
        if pass == last {
            break;
        }
    }
    Ok(program)
}

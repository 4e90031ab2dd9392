//! The passes, in order.

use shardwright_dsl::{Diagnostic, Diagnostics, Model};

use crate::ir::Program;
use crate::{auto, fuse, logit_rows, logits, lower, pipeline, shard};

/// A step of the compiler, after which [`ir`] can show the program.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pass {
    /// Drops unused code, and connects the entry function to its input and output.
    Lower,
    /// Keeps only the rows whose logits are wanted, once tokens no longer mix.
    LogitRows,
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
        Pass::LogitRows,
        Pass::Pipeline,
        Pass::Shard,
        Pass::Fuse,
    ];

    pub fn name(self) -> &'static str {
        match self {
            Pass::Lower => "lower",
            Pass::LogitRows => "wanted",
            Pass::Pipeline => "pipeline",
            Pass::Shard => "shard",
            Pass::Fuse => "fuse",
        }
    }
}

pub fn compile(model: &Model, last: Pass) -> Result<Program<'_>, Diagnostics> {
    let mut program = Program::new(model);
    for pass in Pass::ALL {
        let mut errors: Vec<Diagnostic> = Vec::new();
        match pass {
            Pass::Lower => lower::run(&mut program),
            Pass::LogitRows => logit_rows::run(&mut program),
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

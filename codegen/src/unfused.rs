//! A model's twin in which each operation runs by itself, for testing fusion against.

use shardwright_dsl::graph::Fusion;
use shardwright_dsl::model::Contents;
use shardwright_dsl::{Diagnostics, Model};

use crate::driver::{Pass, compile};
use crate::ir::Body;
use crate::{emit, fuse};

/// The items of [`crate::rust`] with no fusion, as `pub mod unfused`, which stands beside them. Only
/// the last pass differs, so each block takes and returns what its fused twin does.
pub fn unfused(model: &Model, runtime: &str) -> Result<String, Diagnostics> {
    let mut program = compile(model, Pass::Shard)?;
    for function in program.functions.values_mut() {
        forbid_fusion(&mut function.body);
    }
    // No `@fuse` is left to break.
    fuse::run(&mut program, &mut Vec::new());
    let items = emit::emit(&program, runtime);
    // The items name an `extern` block's type as `super::Name`.
    let mut fields = model.blocks.iter().flat_map(|block| &block.fields);
    let externs = match fields.any(|field| matches!(field.contents, Contents::Extern(_))) {
        true => "use super::super::*;\n",
        false => "",
    };
    Ok(format!(
        "
#[allow(unused_imports)]
pub use twin::unfused;

#[allow(dead_code, unused_imports)]
mod twin {{
{externs}/// The same model, with each operation by itself.
pub mod unfused {{
{items}}}
}}
"
    ))
}

fn forbid_fusion(body: &mut Body) {
    for statement in &mut body.statements {
        statement.origin.fusion = Fusion::Forbidden(statement.origin.span);
        statement.bodies.iter_mut().for_each(forbid_fusion);
    }
}

//! What compiles, but is probably a mistake.

use shardwright_dsl::{Diagnostic, Diagnostics, Model};

use crate::driver::{Pass, compile};

/// Checks all that [`rust`](crate::rust) does, and gives the model's warnings.
pub fn warnings(model: &Model) -> Result<Diagnostics, Diagnostics> {
    let mut warnings = Vec::new();
    if model.has_entry()
        && compile(model, Pass::Fuse)?.inferred.is_empty()
        && let Some(auto) = model.auto
    {
        let warning = Diagnostic::warning(auto, "this `@shard` has no effect");
        warnings.push(warning.label("the written hints leave nothing to infer"));
    }
    warnings.extend(shardwright_dsl::warnings(model));
    Ok(Diagnostics::new(model.sources.clone(), warnings))
}

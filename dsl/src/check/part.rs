//! A file without a `model` line, which only its importers run.

use super::{Checker, Function};
use crate::diagnostic::Diagnostic;
use crate::load::Module;
use crate::model::Model;

/// Checks the last of the modules, whether or not it names a model. If it names none, the result
/// has no name and no entry.
pub fn check(
    modules: &[Module],
    primitives: &'static [Function],
) -> Result<Model, Vec<Diagnostic>> {
    let main = modules.last().expect("the file itself is loaded");
    if !main.syntax.headers.is_empty() {
        return super::check(modules, primitives);
    }
    let mut checker = Checker {
        primitives,
        ..Checker::default()
    };
    for module in modules {
        checker.module(module, None);
    }
    checker.finish(main)
}

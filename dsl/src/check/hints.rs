//! Which hints exist, and where each may stand.

use super::{Checker, Outcome, Reported};
use crate::ast::Hint;
use crate::diagnostic::Diagnostic;
use crate::graph::{Fusion, Op, Statement};
use crate::source::Span;

const PLACES: [(&str, &str); 4] = [
    ("shard", "an `axis` at the top level"),
    ("pipeline", "a `for` loop over layers"),
    ("fuse", "an expression, a `let`, a block or a function"),
    ("nofuse", "an expression, a `let`, a block or a function"),
];

const PLANNED: [&str; 4] = ["overlap", "replicated", "schedule", "stage"];

impl Checker<'_> {
    /// Reports every hint but one of the `allowed` ones, which it returns.
    pub(super) fn one_hint<'h>(&mut self, hints: &'h [Hint], allowed: &[&str]) -> Option<&'h Hint> {
        let mut found: Option<&Hint> = None;
        for hint in hints {
            let name = hint.name.text.as_str();
            let error = |message: String| Diagnostic::new(hint.span, message);
            self.report(
                match (PLACES.iter().find(|(known, _)| *known == name), found) {
                    (None, _) if PLANNED.contains(&name) => {
                        error(format!("`@{name}` is not implemented yet"))
                    }
                    (None, _) => error(format!("unknown hint `@{name}`"))
                        .suggest(name, PLACES.map(|(known, _)| known)),
                    (Some((_, place)), _) if !allowed.contains(&name) => {
                        error(format!("`@{name}` does not belong here"))
                            .help(format!("it goes before {place}"))
                    }
                    _ if name != "shard" && !hint.arguments.is_empty() => {
                        error(format!("`@{name}` takes no arguments"))
                    }
                    (_, Some(first)) => error("only one hint may stand here".into())
                        .related(first.span, "the first"),
                    (_, None) => {
                        found = Some(hint);
                        continue;
                    }
                },
            );
        }
        found
    }

    /// The place of the `@shard(tp)` among them.
    pub(super) fn axis_hints(&mut self, hints: &[Hint]) -> Option<Span> {
        let hint = self.one_hint(hints, &["shard"])?;
        let message = match hint.arguments.as_slice() {
            [mesh] if mesh.text == "tp" => return Some(hint.span),
            [mesh] if ["ep", "sp", "auto"].contains(&mesh.text.as_str()) => {
                format!("`@shard({})` is not implemented yet", mesh.text)
            }
            _ => "expected `@shard(tp)`".to_owned(),
        };
        self.report(Diagnostic::new(hint.span, message));
        None
    }

    /// Runs `inner` under any `@fuse` or `@nofuse` among the hints.
    pub(super) fn with_fusion<T>(
        &mut self,
        hints: &[Hint],
        inner: impl FnOnce(&mut Self) -> Outcome<T>,
    ) -> Outcome<T> {
        let Some(hint) = self.one_hint(hints, &["fuse", "nofuse"]) else {
            return inner(self);
        };
        let (outer, start) = (self.draft.fusion, self.draft.statements.len());
        let fuse = hint.name.text == "fuse";
        match outer {
            Fusion::Automatic if fuse => {
                self.draft.fusion = Fusion::Required(hint.span, self.model.values.len())
            }
            Fusion::Automatic => self.draft.fusion = Fusion::Forbidden(hint.span),
            Fusion::Required(other, _) | Fusion::Forbidden(other) if fuse != outer.is_allowed() => {
                let error =
                    Diagnostic::new(hint.span, "`@fuse` and `@nofuse` contradict each other");
                self.report(error.related(other, "this one covers it"));
            }
            _ => {}
        }
        let outcome = inner(self);
        self.draft.fusion = outer;
        let mut added = self.draft.statements[start..]
            .iter()
            .flat_map(Statement::walk);
        if fuse && outcome.is_ok() && !added.any(|s| matches!(s.op, Op::Math(_) | Op::Reduce(..))) {
            let error = Diagnostic::new(hint.span, "there is nothing here for `@fuse` to fuse");
            self.report(error.help("it is about pointwise maths and row reductions"));
            return Err(Reported);
        }
        outcome
    }
}

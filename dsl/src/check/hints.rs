//! Which hints exist, and where each may stand.

use std::collections::HashSet;
use std::mem;

use super::{Checker, Outcome, Reported};
use crate::ast::Hint;
use crate::diagnostic::Diagnostic;
use crate::graph::{Fusion, Op, Statement, ValueId};

const PLACES: [(&str, &str); 10] = [
    (
        "shard",
        "`model`, an `axis` at the top level, a layer or a weight",
    ),
    ("replicated", "a block, a layer or a weight"),
    ("collectives", "a block"),
    ("passes", "an `extern` block"),
    ("sums", "an `extern` block"),
    ("pipeline", "a `for` loop over layers"),
    ("fuse", "an expression, a `let`, a block or a function"),
    ("nofuse", "an expression, a `let`, a block or a function"),
    ("overlap", "an expression or a `let`"),
    ("tune", "an expression or a `let`"),
];
const STRATEGIES: [&str; 4] = ["independent", "broadcast", "merge", "parallel"];

pub const FUSION: [&str; 2] = ["fuse", "nofuse"];
const OPPOSITES: [[&str; 2]; 2] = [FUSION, ["shard", "replicated"]];

/// The first hint with one of these names.
pub fn find<'h>(hints: &'h [Hint], names: &[&str]) -> Option<&'h Hint> {
    hints
        .iter()
        .find(|hint| names.contains(&hint.name.text.as_str()))
}

impl Checker<'_> {
    /// Reports each hint that is not `allowed` here, or that clashes with an earlier one.
    pub(super) fn check_hints(&mut self, hints: &[Hint], allowed: &[&str]) {
        let mut accepted: Vec<&Hint> = Vec::new();
        for hint in hints {
            let name = hint.name.text.as_str();
            let error = |message: String| Diagnostic::new(hint.span, message);
            let rival = accepted.iter().find(|earlier| {
                let other = earlier.name.text.as_str();
                other == name
                    || OPPOSITES
                        .iter()
                        .any(|pair| pair.contains(&name) && pair.contains(&other))
            });
            let number = hint
                .arguments
                .iter()
                .find_map(|argument| argument.number.as_ref());
            self.report(
                match (PLACES.iter().find(|(known, _)| *known == name), rival) {
                    (None, _) => error(format!("unknown hint `@{name}`"))
                        .help(format!(
                            "the hints are `@{}`",
                            PLACES.map(|(known, _)| known).join("`, `@")
                        ))
                        .suggest(name, PLACES.map(|(known, _)| known)),
                    (Some((_, place)), _) if !allowed.contains(&name) => {
                        error(format!("`@{name}` does not belong here"))
                            .help(format!("it goes before {place}"))
                    }
                    _ if !["shard", "collectives", "passes", "sums", "tune"].contains(&name)
                        && !hint.arguments.is_empty() =>
                    {
                        error(format!("`@{name}` takes no arguments"))
                    }
                    _ if name != "collectives"
                        && let Some(number) = number =>
                    {
                        Diagnostic::new(number.span, format!("`@{name}` takes no number"))
                    }
                    (_, Some(first)) if first.name.text == name => {
                        error(format!("`@{name}` is given twice")).related(first.span, "the first")
                    }
                    (_, Some(first)) => error(format!(
                        "`@{name}` and `@{}` contradict each other",
                        first.name.text
                    ))
                    .related(first.span, "the other"),
                    (_, None) => {
                        accepted.push(hint);
                        continue;
                    }
                },
            );
        }
    }

    /// Runs `inner` under the hints of an expression or a `let`.
    pub(super) fn hinted<T>(
        &mut self,
        hints: &[Hint],
        inner: impl FnOnce(&mut Self) -> Outcome<T>,
    ) -> Outcome<T> {
        self.check_hints(hints, &[&FUSION[..], &["overlap", "tune"]].concat());
        let Some(hint) = find(hints, &["tune"]) else {
            return self.with_overlap(hints, inner);
        };
        let named = match &hint.arguments[..] {
            [only] => only.name.text.as_str(),
            _ => "",
        };
        let strategy = STRATEGIES.into_iter().find(|&known| known == named);
        if strategy.is_none() {
            let error = Diagnostic::new(hint.span, "`@tune` takes one strategy");
            let help = format!("the strategies are `{}`", STRATEGIES.join("`, `"));
            self.report(error.help(help).suggest(named, STRATEGIES));
        }
        let start = self.draft.statements.len();
        let outer = mem::replace(&mut self.draft.strategy, strategy);
        let outcome = self.with_overlap(hints, inner);
        self.draft.strategy = outer;
        let mut added = (self.draft.statements[start..].iter()).flat_map(Statement::walk);
        if outcome.is_ok() && added.all(|statement| statement.op.is_maths()) {
            let error = Diagnostic::new(hint.span, "there is nothing here for `@tune` to tune");
            return self.fail(error.help("it is about layers, attention and experts"));
        }
        outcome
    }

    fn with_overlap<T>(
        &mut self,
        hints: &[Hint],
        inner: impl FnOnce(&mut Self) -> Outcome<T>,
    ) -> Outcome<T> {
        let Some(hint) = find(hints, &["overlap"]) else {
            return self.with_fusion(hints, inner);
        };
        let start = self.draft.statements.len();
        let outer = mem::replace(&mut self.draft.overlaps, true);
        let outcome = self.with_fusion(hints, inner);
        self.draft.overlaps = outer;
        if outcome.is_ok() && !has_branches(&self.draft.statements[start..]) {
            let error =
                Diagnostic::new(hint.span, "there is nothing here for `@overlap` to overlap");
            return self
                .fail(error.help("it is about layers that do not read each other's results"));
        }
        outcome
    }

    /// Runs `inner` under any `@fuse` or `@nofuse` among the hints.
    pub(super) fn with_fusion<T>(
        &mut self,
        hints: &[Hint],
        inner: impl FnOnce(&mut Self) -> Outcome<T>,
    ) -> Outcome<T> {
        let Some(hint) = find(hints, &FUSION) else {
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

/// Whether any statement that is more than maths could run beside the last such one before it.
fn has_branches(statements: &[Statement]) -> bool {
    // The values that wait for that last one.
    let mut waiting = HashSet::<ValueId>::new();
    for statement in statements {
        let inside = statement.walk();
        let mut reads = inside.iter().flat_map(|inner| {
            let results = inner.bodies.iter().flat_map(|body| &body.results);
            inner.inputs.iter().chain(results)
        });
        let waits = reads.any(|value| waiting.contains(value));
        let is_work = !inside.iter().all(|inner| inner.op.is_maths());
        let mut bodies = statement.bodies.iter();
        if is_work && !waits && !waiting.is_empty()
            || bodies.any(|body| has_branches(&body.statements))
        {
            return true;
        }
        if is_work {
            waiting.clear();
        }
        if is_work || waits {
            waiting.extend(&statement.outputs);
        }
    }
    false
}

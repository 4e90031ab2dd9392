//! Checks `@collectives`, and says where each of a block's collectives comes from.

use std::collections::HashMap;

use shardwright_dsl::graph::ValueId;
use shardwright_dsl::{Diagnostic, Span};

use crate::ir::{self, Body, Function, Op, Program, is_route};

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Reduce,
    Gather,
}

struct Collective {
    /// What needs it. `None` for a sum that the block leaves pending.
    reader: Option<Span>,
    /// The sum that it completes, or the hint whose split it undoes.
    cause: Option<Span>,
}

/// `function` takes no pending sum, so that what it does for its caller is not counted.
pub fn check(program: &Program, function: &Function, errors: &mut Vec<Diagnostic>) {
    let block = &program.model[function.block];
    let Some(pin) = block.pin else { return };
    for (kind, name, pinned) in [
        (Kind::Reduce, "all-reduce", pin.all_reduces),
        (Kind::Gather, "all-gather", pin.all_gathers),
    ] {
        let mut census = Census {
            program,
            kind,
            causes: HashMap::new(),
        };
        let mut found = census.body(&function.body);
        let pending = (function.body.results.iter())
            .filter(|&&result| kind == Kind::Reduce && program[result].is_partial());
        found.extend(pending.map(|result| Collective {
            reader: None,
            cause: census.causes.get(result).copied(),
        }));
        if found.len() == pinned {
            continue;
        }
        let plural = if found.len() == 1 { "" } else { "s" };
        let message = format!(
            "`{}` takes {} {name}{plural}, but is pinned at {pinned}",
            block.name,
            found.len()
        );
        let mut error = Diagnostic::new(pin.span, message);
        for (n, Collective { reader, cause }) in (1..).zip(found) {
            if let Some(cause) = cause {
                let what = if kind == Kind::Reduce {
                    "completes this sum"
                } else {
                    "undoes this split"
                };
                error = error.related(cause, format!("{name} {n} {what}"));
            }
            if let Some(reader) = reader.filter(|&reader| Some(reader) != cause) {
                error = error.related(reader, format!("this needs {name} {n}"));
            }
        }
        errors.push(error);
    }
}

struct Census<'a> {
    program: &'a Program<'a>,
    kind: Kind,
    /// Where each partial value's first term is summed.
    causes: HashMap<ValueId, Span>,
}

impl Census<'_> {
    /// Of an `if`, the arm with more counts. A loop counts as one iteration.
    fn body(&mut self, body: &Body) -> Vec<Collective> {
        let program = self.program;
        let mut found = Vec::new();
        for statement in &body.statements {
            // An expert's own sum is a term of its route's.
            let callee = ir::callee(statement).filter(|_| !is_route(statement));
            let called = callee.map(|callee| &program.functions[&callee].body);
            let arms = statement.bodies.iter().chain(called).map(|inner| {
                self.inherit(&inner.parameters, &statement.inputs);
                let found = self.body(inner);
                self.inherit(&statement.outputs, &inner.results);
                found
            });
            if let Some(longest) = arms.max_by_key(Vec::len) {
                found.extend(longest);
                continue;
            }
            let span = statement.origin.span;
            let sum = statement
                .inputs
                .iter()
                .find_map(|input| self.causes.get(input).copied());
            let cause = match (&statement.op, self.kind) {
                (Op::AllReduce, Kind::Reduce) => sum,
                (Op::AllMax, Kind::Gather) => None,
                (Op::AllGather, Kind::Gather) => {
                    (program[statement.inputs[0]].split()).map(|split| program.splits[split].span)
                }
                _ => {
                    let partial = statement
                        .outputs
                        .iter()
                        .filter(|&&output| program[output].is_partial());
                    self.causes
                        .extend(partial.map(|&output| (output, sum.unwrap_or(span))));
                    continue;
                }
            };
            found.push(Collective {
                reader: Some(span),
                cause,
            });
        }
        found
    }

    fn inherit(&mut self, heirs: &[ValueId], values: &[ValueId]) {
        for (&heir, value) in heirs.iter().zip(values) {
            if let Some(&cause) = self.causes.get(value) {
                self.causes.insert(heir, cause);
            }
        }
    }
}

//! Cuts the entry function at its `@pipeline` loop:
//!
//! ```text
//! live = if first stage { what precedes the loop } else { receive }
//! live = this stage's iterations
//! if last stage { what follows the loop } else { send live }
//! ```
//!
//! It runs before sharding, which then settles any pending sum because a send needs whole values.

use shardwright_dsl::graph::{Loop, Op as Written, Sequence};
use shardwright_dsl::model::Place;
use shardwright_dsl::{Diagnostic, Span};

use crate::ir::{self, End, Op, Program, Statement};

pub fn run(program: &mut Program, errors: &mut Vec<Diagnostic>) {
    // The checker inlines every block that holds a pipeline, so the hints are all in the entry.
    let statements = &program.body_of(program.entry).statements;
    let cut = statements
        .iter()
        .enumerate()
        .find_map(|(n, statement)| Some((n, pipeline(statement)?)));
    let hints = statements
        .iter()
        .flat_map(Statement::walk)
        .filter_map(pipeline)
        .map(|(hint, _)| hint);
    let mut others: Vec<Span> = hints.collect();
    let Some((position, (hint, layers))) = cut else {
        errors.extend(others.into_iter().map(|hint| {
            Diagnostic::new(
                hint,
                "a `@pipeline` loop cannot be inside an `if` or another loop",
            )
        }));
        return;
    };
    others.remove(others.iter().position(|&other| other == hint).unwrap_or(0));
    let second = |other| {
        Diagnostic::new(other, "a model has one `@pipeline` loop").related(hint, "the first")
    };
    errors.extend(others.into_iter().map(second));
    divide(program, position, layers, hint);
}

/// The hint and the layers of a `@pipeline` loop.
pub fn pipeline(statement: &Statement) -> Option<(Span, Place)> {
    match &statement.op {
        Op::Written(Written::For(Loop {
            pipeline: Some(hint),
            over: Sequence::Layers(layers),
            ..
        })) => Some((*hint, layers.clone())),
        _ => None,
    }
}

fn divide(program: &mut Program, position: usize, layers: Place, span: Span) {
    let mut before = std::mem::take(&mut program.body_of(program.entry).statements);
    let mut rest = before.split_off(position);
    // Every stage has the token ids and their positions.
    let (mut statements, before): (Vec<_>, Vec<_>) = before.into_iter().partition(|statement| {
        matches!(statement.op, Op::Input | Op::Written(Written::Positions(_)))
    });

    // What crosses a cut: the values that the loop carries, then any that pass by it unchanged.
    let first = std::mem::take(&mut rest[0].inputs);
    let passing = ir::live_between(&before, &rest);
    let leaving = [first.as_slice(), &passing].concat();
    let [arrived, received] =
        [(); 2].map(|()| Vec::from_iter(leaving.iter().map(|&value| program.value_like(value))));
    let (carried, passed) = arrived.split_at(first.len());
    ir::replace(&mut rest, &passing, passed);
    let after = rest.split_off(1);
    let mut iterations = rest.remove(0);
    iterations.inputs = carried.to_vec();

    let receive = ir::statement(Op::Receive, &[], &received, span);
    let send = ir::statement(
        Op::Send,
        &[iterations.outputs.as_slice(), passed].concat(),
        &[],
        span,
    );
    let start = Statement {
        bodies: vec![ir::body(before, leaving), ir::body(vec![receive], received)],
        ..ir::statement(Op::IfStage(End::First), &[], &arrived, span)
    };
    let end = Statement {
        bodies: vec![
            ir::body(after, Vec::new()),
            ir::body(vec![send], Vec::new()),
        ],
        ..ir::statement(Op::IfStage(End::Last), &[], &[], span)
    };
    statements.extend([
        ir::statement(Op::Stage(layers), &[], &[], span),
        start,
        iterations,
        end,
    ]);
    program.body_of(program.entry).statements = statements;
}

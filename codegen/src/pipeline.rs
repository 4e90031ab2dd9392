//! Cuts each entry function at its `@pipeline` loop:
//!
//! ```text
//! live = if first stage { what precedes the loop } else { receive }
//! live = this stage's iterations
//! if last stage { what follows the loop } else { send live }
//! ```
//!
//! With several loops, the stages share all their iterations in order. What lies between two runs on
//! the stage that ends the first. A stage sends and receives only at the loop in which it ends or
//! starts; a loop that it has no part in gets zeros, and does not iterate.
//!
//! It runs before sharding, which then settles any pending sum because a send needs whole values.

use std::mem;

use shardwright_dsl::graph::{Element, Loop, Op as Written, Sequence, ValueId};
use shardwright_dsl::model::Place;
use shardwright_dsl::{Diagnostic, Span};

use crate::ir::{self, Body, End, Op, Program, Statement};

pub fn run(program: &mut Program, errors: &mut Vec<Diagnostic>) {
    // The checker inlines every block that holds a pipeline, so the hints are all in the entries.
    for entry in program.entries.clone() {
        let statements = mem::take(&mut program.body_of(entry).statements);
        let bodies = statements.iter().flat_map(|statement| &statement.bodies);
        let nested = bodies.flat_map(Body::walk).filter_map(pipeline);
        errors.extend(nested.map(|(hint, _)| {
            Diagnostic::new(
                hint,
                "a `@pipeline` loop cannot be inside an `if` or another loop",
            )
        }));
        program.body_of(entry).statements = divide(program, statements);
    }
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

fn divide(program: &mut Program, statements: Vec<Statement>) -> Vec<Statement> {
    let (hints, lists): (Vec<_>, Vec<_>) = statements.iter().filter_map(pipeline).unzip();
    if lists.is_empty() {
        return statements;
    }
    // Every stage has the token ids and their positions.
    let (mut done, mut rest): (Vec<_>, Vec<_>) = statements.into_iter().partition(|statement| {
        statement.inputs.is_empty()
            && statement.bodies.is_empty()
            && ir::callee(statement).is_none()
            && matches!(statement.outputs[..], [ids] if program[ids].ty.element == Element::TokenId)
    });
    let mut live = Vec::new();
    for (index, &span) in hints.iter().enumerate() {
        done.push(ir::statement(
            Op::Stage(lists.clone(), index),
            &[],
            &[],
            span,
        ));
        done.extend(enter(program, &mut live, &mut rest, span));
        let send = ir::statement(Op::Send, &live, &[], span);
        done.push(if index + 1 < lists.len() {
            send
        } else {
            let arms = [mem::take(&mut rest), vec![send]];
            Statement {
                bodies: arms.map(|arm| ir::body(arm, Vec::new())).into(),
                ..ir::statement(Op::IfStage(End::Last), &[], &[], span)
            }
        });
    }
    done
}

/// Takes the statements up to the end of the next loop. `live` is what crosses a cut in the last
/// loop taken: the values that it carries, then any that pass by it unchanged.
fn enter(
    program: &mut Program,
    live: &mut Vec<ValueId>,
    rest: &mut Vec<Statement>,
    span: Span,
) -> [Statement; 2] {
    let length = rest.iter().take_while(|it| pipeline(it).is_none()).count();
    let before = Vec::from_iter(rest.drain(..length));
    let first = mem::take(&mut rest[0].inputs);
    let read = ir::reads(rest);
    live.retain(|value| read.contains(value));
    let passing = [&live[..], &ir::live_between(&before, rest)].concat();
    let leaving = [first.as_slice(), &passing].concat();
    let [arrived, received] =
        [(); 2].map(|()| Vec::from_iter(leaving.iter().map(|&value| program.value_like(value))));
    let (carried, passed) = arrived.split_at(first.len());
    ir::replace(rest, &passing, passed);
    let mut iterations = rest.remove(0);
    iterations.inputs = carried.to_vec();
    *live = [iterations.outputs.as_slice(), passed].concat();

    let receive = ir::statement(Op::Receive, &[], &received, span);
    let start = Statement {
        bodies: vec![ir::body(before, leaving), ir::body(vec![receive], received)],
        ..ir::statement(Op::IfStage(End::First), &[], &arrived, span)
    };
    [start, iterations]
}

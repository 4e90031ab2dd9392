//! The checked model as a program: only what the logits depend on, with a name for each value.

use std::collections::BTreeSet;
use std::mem;

use heck::ToSnakeCase;
use shardwright_dsl::graph::{self, Op as Written, ValueId};
use shardwright_dsl::model::{FunctionId, Place, Step, Task};
use shardwright_dsl::{Model, Span};

use crate::ir::{self, Body, Function, Op, Program, Statement, Value};
use crate::pipeline;

pub fn run(program: &mut Program) {
    let model = program.model;
    let value = |value: &graph::Value| Value {
        name: value.name.clone().unwrap_or_default(),
        ty: value.ty.clone(),
        sharding: None,
    };
    program.values = model.values.iter().map(value).collect();
    for (id, function) in model.functions.iter().enumerate() {
        let body = lower(program, &function.body, &mut BTreeSet::new());
        program.functions.insert(
            FunctionId(id),
            Function {
                block: function.block,
                is_traced: body.results.len() == 1 && FunctionId(id) != model.entry,
                body,
            },
        );
    }
    // A pinned block is checked by itself, even where its calls were inlined.
    program.drop_uncalled_functions(&program.pinned_functions());

    // The entries of a diffusion model have their own statements for inputs and results.
    for entry in program
        .entries()
        .into_iter()
        .filter(|_| model.task == Task::CausalLm)
    {
        let span = model[program.functions[&entry].block].span;
        connect(program.body_of(entry), span);
    }
}

/// Makes statements of an entry's inputs and results: ids and logits, and then any state.
fn connect(body: &mut Body, start: Span) {
    let (inputs, results) = (
        mem::take(&mut body.parameters),
        mem::take(&mut body.results),
    );
    let statements = &mut body.statements;
    let end = statements.last().map_or(start, |last| last.origin.span);
    let take = |(op, input)| ir::statement(op, &[], &[input], start);
    statements.splice(
        ..0,
        [Op::Input, Op::Resume].into_iter().zip(inputs).map(take),
    );
    // The state is kept as early as the last stage can, since it needs every token until then.
    if let Some(state) = results.get(1) {
        let before = statements.iter().rposition(|statement| {
            statement.outputs.contains(state) || pipeline::pipeline(statement).is_some()
        });
        let keep = ir::statement(Op::KeepState, &[*state], &[], end);
        statements.insert(before.map_or(0, |n| n + 1), keep);
    }
    statements.push(ir::statement(Op::Output, &results[..1], &[], end));
}

/// Goes backwards, adding to `needed` what the statements that are kept read.
fn lower(program: &mut Program, body: &graph::Body, needed: &mut BTreeSet<ValueId>) -> Body {
    needed.extend(&body.results);
    let mut statements = Vec::new();
    for statement in body.statements.iter().rev() {
        let is_needed = statement
            .outputs
            .iter()
            .any(|output| needed.contains(output));
        if !is_needed && !matches!(statement.op, Written::Output(_)) {
            continue;
        }
        needed.extend(&statement.inputs);
        for output in &statement.outputs {
            if program[*output].name.is_empty() {
                program.values[output.0].name = default_name(program.model, statement);
            }
        }
        statements.push(Statement {
            op: Op::Written(statement.op.clone()),
            inputs: statement.inputs.clone(),
            outputs: statement.outputs.clone(),
            bodies: statement
                .bodies
                .iter()
                .map(|inner| lower(program, inner, needed))
                .collect(),
            origin: statement.origin.clone(),
        });
    }
    statements.reverse();
    Body {
        parameters: body.parameters.clone(),
        statements,
        results: body.results.clone(),
    }
}

fn default_name(model: &Model, statement: &graph::Statement) -> String {
    match (&statement.op, &statement.origin.inlined) {
        (
            Written::Weight(place)
            | Written::Embed(place, _)
            | Written::Linear(place)
            | Written::Product(place, _)
            | Written::Extern(place)
            | Written::Convolve(place)
            | Written::Route(place, ..)
            | Written::Call(place, _),
            _,
        ) => last_name(model, place),
        (Written::Reduce(reduction, _), _) => format!("{reduction:?}").to_snake_case(),
        (Written::Positions(_) | Written::Position(_), _) => "positions".into(),
        (Written::JoinTokens | Written::Merge, _) => "joined".into(),
        (Written::Rotate(_) | Written::RotateAt(_), _) => "rotated".into(),
        (Written::Scan, _) => "scanned".into(),
        (Written::Cache, _) => "cache".into(),
        (Written::Attend(_) | Written::AttendLatent(..) | Written::AttendAll(_), _) => {
            "attended".into()
        }
        (_, Some(inlined)) => inlined.to_snake_case(),
        (Written::Math(graph::Math::Add), _) => "sum".into(),
        (Written::Math(graph::Math::Multiply), _) => "product".into(),
        _ => "value".into(),
    }
}

pub fn last_name(model: &Model, place: &Place) -> String {
    let field = place.steps.iter().rev().find_map(|step| match step {
        Step::Field(block, field) => Some(&model[*block].fields[*field].name),
        Step::Item(_) | Step::Part(_) => None,
    });
    field
        .or(place.root.map(|root| &model.variables[root.0]))
        .cloned()
        .unwrap_or_default()
}

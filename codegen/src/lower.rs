//! The checked model as a program: only what the logits depend on, with a name for each value.

use std::collections::BTreeSet;
use std::mem;

use heck::ToSnakeCase;
use shardwright_dsl::graph::{self, Op as Written, Port, ValueId};
use shardwright_dsl::model::{FunctionId, Place, Step};
use shardwright_dsl::presets::Ports;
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
                is_traced: body.results.len() == 1 && FunctionId(id) != model.entries[0].function,
                body,
            },
        );
    }
    // A pinned block is checked by itself, even where its calls were inlined.
    program.drop_uncalled_functions(&program.pinned_functions());

    for entry in &model.entries {
        // Declared ports are statements already.
        if let Ports::Fixed { inputs, results } = entry.preset.ports {
            let span = model[program.functions[&entry.function].block].span;
            connect(program.body_of(entry.function), [inputs, results], span);
        }
    }
}

/// Makes statements of an entry's parameters and results.
fn connect(body: &mut Body, [input_ports, result_ports]: [&[Port]; 2], start: Span) {
    let (inputs, results) = (
        mem::take(&mut body.parameters),
        mem::take(&mut body.results),
    );
    let statements = &mut body.statements;
    let end = statements.last().map_or(start, |last| last.origin.span);
    let take = |(port, input): (&Port, _)| {
        ir::statement(
            Op::Written(Written::Input(port.clone())),
            &[],
            &[input],
            start,
        )
    };
    statements.splice(..0, input_ports.iter().zip(inputs).map(take));
    for (port, result) in result_ports.iter().zip(results).rev() {
        let give = ir::statement(
            Op::Written(Written::Output(port.clone())),
            &[result],
            &[],
            end,
        );
        let is_before =
            |it: &Statement| it.outputs.contains(&result) || pipeline::pipeline(it).is_some();
        // A state is kept as early as the last stage can, since it needs every token until then.
        let place = match port {
            Port::DraftState => statements.iter().rposition(is_before).map_or(0, |n| n + 1),
            _ => statements.len(),
        };
        statements.insert(place, give);
    }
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
        if !is_needed && !statement.gives_output() {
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
            | Written::Linear(place)
            | Written::Extern(place)
            | Written::Route(place, ..)
            | Written::Call(place, _),
            _,
        ) => last_name(model, place),
        (Written::Primitive(call), _) => match call.primitive.result {
            Some(name) => name.into(),
            None => last_name(model, call.layer().expect("it has a name or a layer")),
        },
        (Written::Reduce(reduction, _), _) => format!("{reduction:?}").to_snake_case(),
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

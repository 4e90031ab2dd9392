//! Turns groups of statements into single calls. Each body is fused by itself.

mod gelu;
mod groups;
mod kernel;
mod mixes;
mod promises;
mod regions;

use std::mem;

use shardwright_dsl::Diagnostic;
use shardwright_dsl::graph::{Element, Op as Written, ValueId};
use shardwright_dsl::primitive::{Call, Primitive};
use shardwright_dsl::primitives::{CACHE, ROTATE};

use self::groups::Groups;
use self::promises::Promises;
use crate::ir::{Body, Op, Program, Statement};

pub fn run(program: &mut Program, errors: &mut Vec<Diagnostic>) {
    let mut functions = mem::take(&mut program.functions);
    for function in functions.values_mut() {
        let mut promises = Promises::default();
        fuse(program, &mut function.body, &mut promises);
        errors.extend(promises.broken());
    }
    program.functions = functions;
}

fn fuse(program: &mut Program, body: &mut Body, promises: &mut Promises) {
    for inner in body
        .statements
        .iter_mut()
        .flat_map(|statement| &mut statement.bodies)
    {
        fuse(program, inner, promises);
    }
    mixes::add(program, body);
    let mut groups = Groups::new(body);
    merge_rotations(body, &mut groups);
    regions::grow(program, body, &mut groups);
    merge_linears(program, body, &mut groups);
    promises.check(program, body, &groups);

    let mut statements = Vec::new();
    for members in groups.in_order() {
        let parts: Vec<_> = members.iter().map(|&n| &body.statements[n]).collect();
        statements.push(match parts.as_slice() {
            // Kernels take these as arguments.
            [only] if matches!(only.op, Op::Written(Written::Scalar(_))) => continue,
            _ if parts.iter().any(|part| regions::is_maths(part)) => {
                kernel::call(program, body, &groups, &members)
            }
            [only] => (*only).clone(),
            &[a, b, cache] if as_call(cache, &CACHE).is_some() => rotate_and_cache([a, b], cache),
            _ => linears(&parts),
        });
    }
    body.statements = statements;
}

fn merge_linears(program: &Program, body: &Body, groups: &mut Groups) {
    let mut firsts: Vec<(ValueId, usize)> = Vec::new();
    for (n, statement) in body.statements.iter().enumerate() {
        if matches!(statement.op, Op::Written(Written::Linear(_)))
            && statement.origin.fusion.is_allowed()
            && program[statement.outputs[0]].ty.element == Element::Narrow
            && !applies_gelu(program, body, groups, statement.outputs[0])
        {
            match firsts
                .iter()
                .find(|(input, _)| *input == statement.inputs[0])
            {
                Some(&(_, first)) => _ = groups.merge(&[first, n]),
                None => firsts.push((statement.inputs[0], n)),
            }
        }
    }
}

/// A sample has many tokens, so merging gains a layer less than having its matmul apply the GELU.
fn applies_gelu(program: &Program, body: &Body, groups: &Groups, result: ValueId) -> bool {
    program.model.token_axis(&program[result].ty.axes).is_some()
        && gelu::feeds_gelu(body, groups, result)
}

fn linears(parts: &[&Statement]) -> Statement {
    let layers = parts.iter().filter_map(|part| match &part.op {
        Op::Written(Written::Linear(layer)) => Some(layer.clone()),
        _ => None,
    });
    let outputs = parts.iter().map(|part| part.outputs[0]).collect();
    let mut merged = Statement {
        op: Op::Linears(layers.collect()),
        outputs,
        ..parts[0].clone()
    };
    merged.origin.strategy = parts.iter().find_map(|part| part.origin.strategy);
    merged
}

/// Finds attention whose queries and keys are rotated alike, the keys for the cache alone.
fn merge_rotations(body: &Body, groups: &mut Groups) {
    let statements = &body.statements;
    for attend in statements
        .iter()
        .filter(|it| it.inputs.len() > 1 && it.bodies.is_empty())
    {
        if let Some(cache) = groups.producer(attend.inputs[1])
            && as_call(&statements[cache], &CACHE).is_some()
            && let Some(q) = groups.producer(attend.inputs[0])
            && let Some(k) = groups.producer(statements[cache].inputs[0])
            && as_call(&statements[q], &ROTATE).is_some()
            && statements[q].op == statements[k].op
            && !groups.escapes(statements[k].outputs[0], &[cache])
            && !statements[cache].inputs[1..]
                .iter()
                .chain(&statements[k].inputs)
                .any(|&input| [Some(q), Some(k)].contains(&groups.producer(input)))
            && q.max(k) < cache
            && [q, k, cache]
                .iter()
                .all(|&n| statements[n].origin.fusion.is_allowed() && groups.members(n) == [n])
        {
            groups.merge(&[q, k, cache]);
        }
    }
}

fn as_call<'a>(statement: &'a Statement, primitive: &Primitive) -> Option<&'a Call> {
    match &statement.op {
        Op::Written(op) => op.as_call(primitive),
        _ => None,
    }
}

fn rotate_and_cache([a, b]: [&Statement; 2], cache: &Statement) -> Statement {
    let (q, k) = if b.outputs[0] == cache.inputs[0] {
        (a, b)
    } else {
        (b, a)
    };
    let rope = as_call(q, &ROTATE).expect("the queries are rotated");
    Statement {
        op: Op::RotateAndCache(rope.settings.clone()),
        inputs: vec![q.inputs[0], k.inputs[0], cache.inputs[1]],
        outputs: vec![q.outputs[0], cache.outputs[0]],
        ..cache.clone()
    }
}

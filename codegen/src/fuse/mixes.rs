//! Ends each route with a mix. Where the route is added to another partial sum, such as a shared
//! expert's, the mix takes the place of that addition, and the two branches meet only there.

use std::slice;

use shardwright_dsl::graph::{Element, Math, Op as Written, ValueId};

use crate::ir::{self, Body, Op, Program, is_route};

pub fn add(program: &mut Program, body: &mut Body) {
    for n in (0..body.statements.len()).rev() {
        if !is_route(&body.statements[n]) {
            continue;
        }
        let (sum, span) = (
            body.statements[n].outputs[0],
            body.statements[n].origin.span,
        );
        let routed = program.value_like(sum);
        program.values[routed.0].name = "routed".into();
        body.statements[n].outputs[0] = routed;
        match only_addition(program, body, sum) {
            Some((at, other)) => {
                let addition = &mut body.statements[at];
                (addition.op, addition.inputs) = (Op::Mix, vec![routed, other]);
            }
            None => {
                (body.statements).insert(n + 1, ir::statement(Op::Mix, &[routed], &[sum], span))
            }
        }
    }
}

/// The place of the addition of partial sums that alone reads `sum`, and its other term.
fn only_addition(program: &Program, body: &Body, sum: ValueId) -> Option<(usize, ValueId)> {
    let statements = body.statements.iter().enumerate();
    let mut readers = statements.filter(|(_, it)| ir::reads(slice::from_ref(it)).contains(&sum));
    let (Some((at, reader)), None) = (readers.next(), readers.next()) else {
        return None;
    };
    let other = *reader.inputs.iter().find(|&&input| input != sum)?;
    let total = &program[*reader.outputs.first()?];
    let is_addition = reader.op == Op::Written(Written::Math(Math::Add))
        && total.is_partial()
        && total.ty.element == Element::Narrow
        && reader.origin.fusion.is_allowed();
    (is_addition && !body.results.contains(&sum)).then_some((at, other))
}

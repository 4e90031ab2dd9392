//! Recognises the one activation that cuBLASLt can apply to a matmul, by its maths.

use shardwright_dsl::fixed::{Literal, Term};
use shardwright_dsl::graph::{Op as Written, ValueId};

use super::groups::Groups;
use crate::ir::{Body, Op};

/// The standard library's `gelu_tanh`.
const GELU: &str = "multiply(multiply(0.5, x), add(1, tanh(multiply(0.7978845608028654, \
    add(x, multiply(multiply(multiply(0.044715, x), x), x))))))";
const OPERATIONS: usize = 9;

/// Whether these statements give the GELU of one value, and nothing else.
pub fn is_gelu(body: &Body, groups: &Groups, members: &[usize]) -> bool {
    let output = |n: &usize| body.statements[*n].outputs[0];
    let Some((last, others)) = members.split_last().filter(|_| members.len() == OPERATIONS) else {
        return false;
    };
    let mut inputs = Vec::new();
    spell(body, groups, members, output(last), &mut inputs) == GELU
        && inputs.iter().all(|&input| input == inputs[0])
        && !others
            .iter()
            .any(|other| groups.escapes(output(other), members))
}

/// Whether a region that is just GELU is all that reads the value.
pub fn feeds_gelu(body: &Body, groups: &Groups, value: ValueId) -> bool {
    let members = groups
        .readers(value)
        .first()
        .map(|&reader| groups.members(reader));
    members.is_some_and(|members| !groups.escapes(value, members) && is_gelu(body, groups, members))
}

fn spell(
    body: &Body,
    groups: &Groups,
    members: &[usize],
    value: ValueId,
    inputs: &mut Vec<ValueId>,
) -> String {
    if let Some(n) = groups.producer(value) {
        let statement = &body.statements[n];
        match &statement.op {
            Op::Written(Written::Scalar(scalar))
                if let Term::Literal(Literal::Float(number)) = scalar.term =>
            {
                return number.to_string();
            }
            Op::Written(Written::Math(math)) if members.contains(&n) => {
                let operands = statement
                    .inputs
                    .iter()
                    .map(|&input| spell(body, groups, members, input, inputs));
                return format!("{}({})", math.name(), Vec::from_iter(operands).join(", "));
            }
            _ => {}
        }
    }
    inputs.push(value);
    "x".into()
}

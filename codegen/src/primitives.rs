//! What the passes need to know about each operation. No pass has rules of its own for a primitive.
//!
//! A new primitive has its types in the `dsl` crate, its rule here, and its call in `emit/calls.rs`.

use shardwright_dsl::graph::{Op as Written, Reduction};
use shardwright_dsl::model::AxisId;

use crate::ir::{Op, Program, Statement};

/// Axes that a rule does not mention pass through: each rank works on its own run of them.
#[derive(Default)]
pub struct Rule {
    /// What error messages call the operation.
    pub name: &'static str,
    /// If these axes are split, the result is a partial sum.
    pub sums_over: Vec<AxisId>,
    /// These axes must not be split.
    pub needs_whole: Vec<AxisId>,
    /// It reads other tokens, or a token's position, so it must see every row.
    pub needs_every_token: bool,
}

pub fn rule(program: &Program, statement: &Statement) -> Rule {
    let Op::Written(op) = &statement.op else {
        return Rule::default();
    };
    let axes = || &program[statement.inputs[0]].ty.axes;
    let along_heads = |name| Rule {
        name,
        needs_whole: Vec::from_iter(axes().last().copied()),
        needs_every_token: true,
        ..Rule::default()
    };
    match op {
        Written::Embed(_, vocab) => Rule {
            name: "an embedding",
            sums_over: vec![*vocab],
            needs_every_token: true,
            ..Rule::default()
        },
        Written::Linear(_) => Rule {
            name: "a linear layer",
            sums_over: axes()[1..].to_vec(),
            ..Rule::default()
        },
        Written::Reduce(Reduction::Sum, over) => Rule {
            name: "a sum",
            sums_over: over.clone(),
            ..Rule::default()
        },
        Written::Reduce(Reduction::Max, over) => Rule {
            name: "`max`",
            needs_whole: over.clone(),
            ..Rule::default()
        },
        Written::Relabel => {
            let pairs = axes().iter().zip(&program[statement.outputs[0]].ty.axes);
            let needs_whole = pairs
                .filter(|(old, new)| old != new)
                .flat_map(|(&old, &new)| [old, new])
                .collect();
            Rule {
                name: "renaming",
                needs_whole,
                ..Rule::default()
            }
        }
        Written::Rotate(_) => along_heads("`rotate`"),
        Written::Cache | Written::Attend(_) => along_heads("attention"),
        Written::Scalar(_)
        | Written::Weight(_)
        | Written::Math(_)
        | Written::Call(..)
        | Written::If(_)
        | Written::For(_) => Rule::default(),
    }
}

/// Something that an operation does besides giving its outputs. No pass reorders effects.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Effect {
    /// Every tensor-parallel rank must take part.
    Collective,
    /// It talks to another stage, or decides which one this is.
    Pipeline,
    /// It writes sequence state.
    State,
    Output,
}

/// The operation's own effect, not counting its bodies or its callee.
pub fn effect(op: &Op) -> Option<Effect> {
    match op {
        Op::AllReduce | Op::AllGather(_) => Some(Effect::Collective),
        Op::Fused(fused) if fused.reduces_first => Some(Effect::Collective),
        Op::Stage(_) | Op::Send | Op::Receive => Some(Effect::Pipeline),
        Op::Written(Written::Cache) | Op::RotateAndCache(_) => Some(Effect::State),
        Op::Output => Some(Effect::Output),
        _ => None,
    }
}

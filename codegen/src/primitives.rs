//! What the passes need to know about each operation. No pass has rules of its own for a primitive.
//!
//! A new primitive has its types in the `dsl` crate, its rule here, and its call in `emit/calls.rs`.

use shardwright_dsl::Model;
use shardwright_dsl::graph::{Op as Written, Reduction};
use shardwright_dsl::model::{AxisId, Contents, Extern, FieldId, Place};

use crate::ir::{Op, Program, Statement};

/// Axes that a rule does not mention pass through: each rank works on its own run of them.
#[derive(Default)]
pub struct Rule {
    /// If these axes are split, the result is a partial sum.
    pub sums_over: Vec<AxisId>,
    /// If these axes are split, the result is the largest of the ranks' results.
    pub maximises_over: Vec<AxisId>,
    /// A value that is split along these axes is gathered first.
    pub needs_whole: Vec<AxisId>,
    /// It reads other tokens, or a token's position, so it must see every row.
    pub needs_every_token: bool,
    /// The weight that it reads, whose split decides how it runs.
    pub weight: Option<Weight>,
}

#[derive(Clone, Copy)]
pub struct Weight {
    pub field: FieldId,
    /// Whether it goes from the summed axes to the result's, which are then different axes even if
    /// they have the same names.
    pub has_sides: bool,
}

pub fn rule(program: &Program, statement: &Statement) -> Rule {
    let Op::Written(op) = &statement.op else {
        return Rule {
            needs_every_token: matches!(statement.op, Op::KeepState | Op::Resume),
            ..Rule::default()
        };
    };
    let axes = || &program[statement.inputs[0]].ty.axes;
    let widths = || {
        let values = statement.inputs.iter().chain(&statement.outputs);
        Vec::from_iter(values.filter_map(|&value| program[value].ty.axes.last().copied()))
    };
    let weight = |place, has_sides| {
        let field = program.model.field_at(place);
        Some(Weight { field, has_sides })
    };
    match op {
        Written::Weight(place) => Rule {
            weight: weight(place, false),
            ..Rule::default()
        },
        Written::Product(place, over) => Rule {
            sums_over: over.clone(),
            weight: weight(place, false),
            ..Rule::default()
        },
        Written::Embed(place, vocab) => Rule {
            weight: weight(place, true),
            sums_over: vec![*vocab],
            needs_every_token: true,
            ..Rule::default()
        },
        Written::Linear(place) => Rule {
            weight: weight(place, true),
            sums_over: program.model.rows_and_columns(axes()).1.to_vec(),
            ..Rule::default()
        },
        Written::Extern(place) => {
            let layer = external(program.model, place);
            Rule {
                weight: weight(place, false),
                sums_over: layer.sums.clone(),
                needs_whole: layer.needs_whole.clone(),
                needs_every_token: true,
                ..Rule::default()
            }
        }
        // Groups of attention DP exchange rows for their experts, so each must have as many.
        Written::Positions(_) | Written::Zeros | Written::Route(..) => Rule {
            needs_every_token: true,
            ..Rule::default()
        },
        Written::Reduce(Reduction::Sum, over) => Rule {
            sums_over: over.clone(),
            ..Rule::default()
        },
        Written::Reduce(Reduction::Max, over) => Rule {
            maximises_over: over.clone(),
            ..Rule::default()
        },
        Written::Reduce(Reduction::Top, over) => Rule {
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
                needs_whole,
                ..Rule::default()
            }
        }
        Written::Pick(axis, _) => Rule {
            needs_whole: vec![*axis],
            ..Rule::default()
        },
        Written::Merge => {
            let values = statement.inputs.iter().chain(&statement.outputs);
            Rule {
                needs_whole: values
                    .flat_map(|&value| program[value].ty.axes.clone())
                    .collect(),
                ..Rule::default()
            }
        }
        Written::Rotate(_)
        | Written::RotateAt(_)
        | Written::Cache
        | Written::Attend(_)
        | Written::AttendAll(_) => Rule {
            needs_whole: widths(),
            needs_every_token: true,
            ..Rule::default()
        },
        Written::AttendLatent(place, _) => Rule {
            weight: weight(place, false),
            needs_whole: widths(),
            needs_every_token: true,
            ..Rule::default()
        },
        Written::Convolve(place) => Rule {
            weight: weight(place, false),
            needs_every_token: true,
            ..Rule::default()
        },
        Written::Scan => Rule {
            needs_whole: Vec::from_iter(program[statement.inputs[3]].ty.axes.last().copied()),
            needs_every_token: true,
            ..Rule::default()
        },
        Written::Scalar(_)
        | Written::Position(_)
        | Written::JoinTokens
        | Written::Input(_)
        | Written::Output(_)
        | Written::Math(_)
        | Written::Call(..)
        | Written::If(_)
        | Written::For(_) => Rule::default(),
    }
}

/// The layer that an [`Written::Extern`] calls.
pub fn external<'m>(model: &'m Model, place: &Place) -> &'m Extern {
    match &model[model.field_at(place)].contents {
        Contents::Extern(layer) => layer,
        other => unreachable!("{other:?} is not an `extern` block"),
    }
}

/// Something that an operation does besides giving its outputs. No pass reorders effects.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Effect {
    /// Other ranks of the stage must take part.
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
        Op::AllReduce
        | Op::AllMax
        | Op::AllGather
        | Op::Mix
        | Op::Written(Written::AttendAll(_)) => Some(Effect::Collective),
        Op::Fused(fused) if fused.reduces_first => Some(Effect::Collective),
        Op::Stage(..) | Op::Send | Op::Receive => Some(Effect::Pipeline),
        Op::Written(Written::Cache | Written::Convolve(_) | Written::Scan)
        | Op::RotateAndCache(_)
        | Op::KeepState => Some(Effect::State),
        Op::Output | Op::Written(Written::Output(_)) => Some(Effect::Output),
        _ => None,
    }
}

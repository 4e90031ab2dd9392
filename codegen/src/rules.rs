//! The sharding rule of each statement. A primitive brings its own.

use shardwright_dsl::Model;
use shardwright_dsl::graph::{Op as Written, Reduction};
use shardwright_dsl::model::{Contents, Extern, FieldId, Place, Side};
use shardwright_dsl::primitive::{Rule, Shapes};

use crate::ir::{Op, Program, Statement};

pub fn rule(program: &Program, statement: &Statement) -> Rule {
    let Op::Written(op) = &statement.op else {
        return Rule::default();
    };
    let (model, axes) = (program.model, |&value| &program[value].ty.axes[..]);
    match op {
        Written::Primitive(call) => (call.primitive.rule)(&Shapes {
            call,
            operands: statement.inputs.iter().map(axes).collect(),
            result: axes(&statement.outputs[0]),
            layer_inputs: (weight(program, statement)).map_or(Vec::new(), |field| {
                model[field].contents.side(Side::From).axes()
            }),
        }),
        Written::Linear(_) => Rule {
            sums_over: model
                .rows_and_columns(axes(&statement.inputs[0]))
                .1
                .to_vec(),
            weight_has_sides: true,
            ..Rule::default()
        },
        Written::Extern(place) => Rule {
            sums_over: external(model, place).sums.clone(),
            ..Rule::needing_whole(external(model, place).needs_whole.clone())
        },
        Written::Reduce(Reduction::Sum, over) => Rule {
            sums_over: over.clone(),
            ..Rule::default()
        },
        Written::Reduce(Reduction::Max, over) => Rule {
            maximises_over: over.clone(),
            ..Rule::default()
        },
        Written::Reduce(Reduction::Top, over) => Rule::needing_whole(over.clone()),
        Written::Scalar(_)
        | Written::Weight(_)
        | Written::Math(_)
        | Written::Input(_)
        | Written::Output(_)
        | Written::Call(..)
        | Written::Route(..)
        | Written::If(_)
        | Written::For(_) => Rule::default(),
    }
}

/// The weight that it reads, whose split decides how it runs.
pub fn weight(program: &Program, statement: &Statement) -> Option<FieldId> {
    let place = match &statement.op {
        Op::Written(Written::Weight(place) | Written::Linear(place) | Written::Extern(place)) => {
            place
        }
        Op::Written(Written::Primitive(call)) => call.layer()?,
        _ => return None,
    };
    Some(program.model.field_at(place))
}

/// The layer that an [`Written::Extern`] calls.
pub fn external<'m>(model: &'m Model, place: &Place) -> &'m Extern {
    match &model[model.field_at(place)].contents {
        Contents::Extern(layer) => layer,
        other => unreachable!("{other:?} is not an `extern` block"),
    }
}

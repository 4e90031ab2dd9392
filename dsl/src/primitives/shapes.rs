//! Making a tensor, and taking one apart.

use crate::check::{Arguments, Checker, Function, Item, Outcome, every};
use crate::diagnostic::Diagnostic;
use crate::fixed::{Literal, Term};
use crate::graph::{Element, Type};
use crate::limits;
use crate::model::AxisId;
use crate::primitive::{Operands, Primitive, Reads, Rule, Setting};

pub(super) const ZEROS: Function = Function {
    name: "zeros",
    required: &["axes"],
    optional: &[],
    check: zeros,
};

pub(super) const UNSTACK: Function = Function {
    name: "unstack",
    required: &["x", "axis"],
    optional: &[],
    check: unstack,
};

static FILL: Primitive = Primitive {
    name: "zeros",
    operands: Operands::Named(&[]),
    result: Some("value"),
    reads: Reads::EveryRow,
    effect: None,
    computes: false,
    rule: |_| Rule::default(),
};

fn zeros(cx: &mut Checker, given: &Arguments) -> Outcome<Item> {
    let operand = &given["axes"];
    let axes = cx.axes(operand)?;
    let axes = cx.plain(axes, operand.span)?;
    let (rows, columns) = cx.model.rows_and_columns(&axes);
    let tokens = rows.strip_prefix(&[AxisId::TOKENS]).unwrap_or(rows);
    if tokens.len() > 1 || cx.unsized_among(columns).is_some() {
        let first = &cx.model[AxisId::TOKENS].name;
        let message = format!(
            "a tensor's axes are `{first}`, then at most one token axis, then those with sizes"
        );
        return cx.error(operand.span, message);
    }
    let element = Element::Narrow;
    cx.primitive(
        &FILL,
        &[],
        [Setting::Held(axes.clone())],
        Type { element, axes },
        given.span,
    )
    .map(Item::Tensor)
}

/// A value for each index of an axis.
fn unstack(cx: &mut Checker, given: &Arguments) -> Outcome<Item> {
    let (x, over) = (&given["x"], &given["axis"]);
    let (value, axis) = (cx.floats(x), cx.one_axis(over));
    let (value, axis) = (value?, axis?);
    let (mut ty, name) = (cx.ty(value), &cx.model[axis].name);
    if !ty.axes.contains(&axis) {
        return cx.error(
            over.span,
            format!("`{}` has no axis `{name}`", cx.shape(value)),
        );
    }
    let count = match cx.model[axis].size.as_ref().map(|size| &size.term) {
        Some(&Term::Literal(Literal::Int(count @ 2..))) if count <= limits::TERMS as i64 => {
            count as usize
        }
        _ => {
            let message = format!(
                "the size of `{name}` is not written as a number from 2 to {}",
                limits::TERMS
            );
            let error = Diagnostic::new(over.span, message);
            return cx.fail(error.related(cx.model[axis].span, "it is declared here"));
        }
    };
    ty.axes.retain(|&other| other != axis);
    let picks = (0..count).map(|n| cx.pick(value, (axis, n), ty.clone(), given.span));
    Ok(Item::Tuple(
        every(picks)?.into_iter().map(Item::Tensor).collect(),
    ))
}

//! Taking an element by its index, and making a tensor of a list.

use crate::check::{Arguments, Checker, Function, Item, LOOKUP, Outcome};
use crate::diagnostic::Diagnostic;
use crate::fixed::Kind;
use crate::graph::{Element, Type};
use crate::primitive::{Operands, Primitive, Reads, Rule, Setting};

pub(super) const FUNCTION: Function = Function {
    name: "lookup",
    required: &["table", "axis", "index"],
    optional: &[],
    check: lookup,
};
pub(super) const TENSOR: Function = Function {
    name: "tensor",
    required: &["list", "axis"],
    optional: &[],
    check: tensor,
};

static LIST: Primitive = Primitive {
    name: "list",
    operands: Operands::Named(&[]),
    result: Some("list"),
    reads: Reads::OwnRow,
    effect: None,
    computes: false,
    rule: |_| Rule::default(),
};

/// The result has the index's axes, and then those of the table's others that the index lacks.
fn lookup(cx: &mut Checker, given: &Arguments) -> Outcome<Item> {
    let (table, axis, index) = (
        cx.floats(&given["table"]),
        cx.one_axis(&given["axis"]),
        &given["index"],
    );
    let (table, axis) = (table?, axis?);
    let mut ty = cx.ty(table);
    if !ty.axes.contains(&axis) || cx.model[axis].size.is_none() {
        let message = format!(
            "`{}` has no axis `{}` with a size",
            cx.shape(table),
            cx.model[axis].name
        );
        return cx.error(given["axis"].span, message);
    }
    ty.axes.retain(|&other| other != axis);
    if !index.item.is_tensor() {
        let index = cx.fixed(index, &Kind::Int)?;
        return cx
            .pick_at(table, axis, index, ty, given.span)
            .map(Item::Tensor);
    }
    let indices = cx.floats(index)?;
    let own = cx.ty(indices).axes;
    ty.axes.retain(|axis| !own.contains(axis));
    if let Some(rows) = cx.unsized_among(&ty.axes) {
        let error = Diagnostic::new(
            index.span,
            format!("the table has the axis `{rows}`, so the index needs it too"),
        );
        return cx.fail(error);
    }
    ty.axes.splice(..0, own);
    cx.primitive(
        &LOOKUP,
        &[table, indices],
        [Setting::Axis(axis)],
        ty,
        given.span,
    )
    .map(Item::Tensor)
}

fn tensor(cx: &mut Checker, given: &Arguments) -> Outcome<Item> {
    let of_ints = Kind::List(Box::new(Kind::Int));
    let kind = match &given["list"].item {
        Item::Fixed(list) if list.required().kind == of_ints => of_ints,
        _ => Kind::List(Box::new(Kind::Float)),
    };
    let (list, axis) = (
        cx.setting(given, "list", kind, None),
        cx.one_axis(&given["axis"])?,
    );
    if let Some(name) = cx.unsized_among(&[axis]) {
        return cx.error(given["axis"].span, format!("`{name}` has no fixed size"));
    }
    let ty = Type {
        element: Element::Wide,
        axes: vec![axis],
    };
    cx.primitive(&LIST, &[], [list?, Setting::Axis(axis)], ty, given.span)
        .map(Item::Tensor)
}

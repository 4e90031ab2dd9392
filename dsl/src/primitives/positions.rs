//! Positions: of tokens in their sequences, and of elements along an axis.

use crate::check::{Arguments, Checker, Function, Item, Outcome};
use crate::fixed::{Kind, Literal};
use crate::graph::{Element, Type};
use crate::model::{AxisId, Makeup};
use crate::presets::Batching;
use crate::primitive::{Operands, Primitive, Reads, Rule, Setting};

pub(super) const OF_TOKENS: Function = Function {
    name: "positions",
    required: &["ids"],
    optional: &["offset"],
    check: of_tokens,
};

pub(super) const ALONG_AXIS: Function = Function {
    name: "position",
    required: &["axis"],
    optional: &["grid"],
    check: along_axis,
};

static POSITIONS: Primitive = Primitive {
    name: "positions",
    operands: Operands::Named(&[]),
    result: Some("positions"),
    reads: Reads::EveryRow,
    effect: None,
    computes: false,
    rule: |_| Rule::default(),
};

static TOKEN_POSITION: Primitive = Primitive {
    name: "token_position",
    operands: Operands::Named(&[]),
    result: Some("position"),
    reads: Reads::Sequence,
    effect: None,
    computes: true,
    rule: |_| Rule::default(),
};

static POSITION: Primitive = Primitive {
    name: "position",
    operands: Operands::Named(&[]),
    result: Some("positions"),
    reads: Reads::OwnRow,
    effect: None,
    computes: false,
    rule: |_| Rule::default(),
};

fn of_tokens(cx: &mut Checker, given: &Arguments) -> Outcome<Item> {
    let offset = cx.setting(given, "offset", Kind::Int, Some(Literal::Int(0)));
    let ids = cx.ids(&given["ids"])?;
    cx.primitive(&POSITIONS, &[], [offset?], cx.ty(ids), given.span)
        .map(Item::Tensor)
}

fn along_axis(cx: &mut Checker, given: &Arguments) -> Outcome<Item> {
    let (axis, grid, span) = (&given["axis"], given.get("grid"), given.span);
    let in_sequence = Type {
        element: Element::Wide,
        axes: vec![AxisId::TOKENS],
    };
    if cx.model.preset.batching == Batching::Packed
        && grid.is_none()
        && cx.axes(axis)?.axes() == in_sequence.axes
    {
        return cx
            .primitive(&TOKEN_POSITION, &[], [], in_sequence, span)
            .map(Item::Tensor);
    }
    let side = cx.one_axis(axis)?;
    let along = grid.map_or(Ok(side), |grid| cx.one_axis(grid))?;
    match cx.makeup(along) {
        Some(Makeup::Joined(_)) => {
            return cx.error(span, "join the positions of each token axis instead");
        }
        Some(Makeup::Grid(sides)) if sides.contains(&side) => {}
        _ if along == side => {}
        _ => {
            let [side, along] = [side, along].map(|axis| &cx.model[axis].name);
            return cx.error(
                span,
                format!("`{along}` is not a grid with the side `{side}`"),
            );
        }
    }
    // Each sample counts from its own start.
    let is_ragged = cx.batching == Some(Batching::Ragged) && cx.makeup(along).is_some();
    let ty = Type {
        element: Element::Wide,
        axes: is_ragged
            .then_some(AxisId::TOKENS)
            .into_iter()
            .chain([along])
            .collect(),
    };
    cx.primitive(&POSITION, &[], [side, along].map(Setting::Axis), ty, span)
        .map(Item::Tensor)
}

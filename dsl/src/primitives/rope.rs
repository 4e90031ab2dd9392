//! RoPE, by a token's position in its sequence or by its coordinates.

use crate::check::{Arguments, Checker, Function, Item, Outcome, every};
use crate::fixed::{Kind, Literal};
use crate::graph::Element;
use crate::model::AxisId;
use crate::primitive::{Operands, Primitive, Reads, Rule, Setting};

pub(super) const BY_POSITION: Function = Function {
    name: "rotate",
    required: &["x", "rope"],
    optional: &["interleaved", "width", "magnitude"],
    check: by_position,
};

pub(super) const BY_COORDINATES: Function = Function {
    name: "rotate_at",
    required: &["x", "places", "widths", "theta"],
    optional: &["interleaved"],
    check: by_coordinates,
};

pub static ROTATE: Primitive = Primitive {
    name: "rotate",
    operands: Operands::Named(&["x"]),
    result: Some("rotated"),
    reads: Reads::Sequence,
    effect: None,
    computes: true,
    rule: Rule::whole_heads,
};

static ROTATE_BY: Primitive = Primitive {
    name: "rotate_by",
    operands: Operands::Named(&["x", "frequencies"]),
    result: Some("rotated"),
    reads: Reads::Sequence,
    effect: None,
    computes: true,
    rule: Rule::whole_heads,
};

static ROTATE_AT: Primitive = Primitive {
    name: "rotate_at",
    operands: Operands::Named(&["x", "places"]),
    result: Some("rotated"),
    reads: Reads::EveryRow,
    effect: None,
    computes: true,
    rule: Rule::whole_heads,
};

fn interleaved(cx: &mut Checker, given: &Arguments) -> Outcome<Setting> {
    cx.setting(given, "interleaved", Kind::Bool, Some(Literal::Bool(false)))
}

fn by_position(cx: &mut Checker, given: &Arguments) -> Outcome<Item> {
    if given["rope"].item.is_tensor() {
        return by_frequencies(cx, given);
    }
    if let Some(magnitude) = given.get("magnitude") {
        return cx.error(
            magnitude.span,
            "a `Rope` has its own magnitude; this one goes with a tensor of frequencies",
        );
    }
    let (x, rope) = (cx.rows(&given["x"]), cx.fixed(&given["rope"], &Kind::Rope));
    let width = given.get("width").map(|width| cx.fixed(width, &Kind::Int));
    let interleaved = interleaved(cx, given)?;
    let settings = [Setting::Rope(rope?, width.transpose()?), interleaved];
    cx.primitive(&ROTATE, &[x?], settings, cx.ty(x?), given.span)
        .map(Item::Tensor)
}

fn by_frequencies(cx: &mut Checker, given: &Arguments) -> Outcome<Item> {
    let (x, frequencies) = (cx.rows(&given["x"]), cx.floats(&given["rope"]));
    let settings = [
        interleaved(cx, given),
        cx.setting(given, "magnitude", Kind::Float, Some(Literal::Float(1.0))),
    ];
    let (x, frequencies, settings) = (x?, frequencies?, every(settings)?);
    if let Some(width) = given.get("width") {
        return cx.error(width.span, "the width is twice the number of frequencies");
    }
    let axes = cx.ty(frequencies).axes;
    if cx.model.rows_and_columns(&axes).1.len() != 1 {
        return cx.expected(
            "a `Rope`, or frequencies `[pairs]` or `[tokens, pairs]`",
            &given["rope"],
        );
    }
    cx.primitive(
        &ROTATE_BY,
        &[x, frequencies],
        settings,
        cx.ty(x),
        given.span,
    )
    .map(Item::Tensor)
}

fn by_coordinates(cx: &mut Checker, given: &Arguments) -> Outcome<Item> {
    let places = &given["places"];
    let (value, coordinates) = (cx.sample_rows(&given["x"]), cx.floats(places));
    let widths = cx.setting(given, "widths", Kind::List(Box::new(Kind::Int)), None);
    let theta = cx.setting(given, "theta", Kind::Float, None);
    let interleaved = interleaved(cx, given);
    let (value, coordinates) = (value?, coordinates?);
    let (tokens, found) = (cx.ty(value).axes[1], cx.ty(coordinates));
    let per_token = found
        .axes
        .strip_prefix(&[AxisId::TOKENS])
        .unwrap_or(&found.axes);
    if !matches!(*per_token, [own, _] if own == tokens) || found.element != Element::Wide {
        let message = format!(
            "expected places `f32[{}, coordinates]`, found `{}`",
            cx.model[tokens].name,
            cx.shape(coordinates)
        );
        return cx.error(places.span, message);
    }
    let settings = [widths?, theta?, interleaved?];
    cx.primitive(
        &ROTATE_AT,
        &[value, coordinates],
        settings,
        cx.ty(value),
        given.span,
    )
    .map(Item::Tensor)
}

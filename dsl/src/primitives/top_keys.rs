//! The indexer of sparse attention, which chooses the keys that each token sees.

use crate::check::{Arguments, Checker, Function, Item, Outcome};
use crate::graph::{Element, Type};
use crate::model::AxisId;
use crate::primitive::{Effect, Operands, Primitive, Reads, Rule, Setting};

pub(super) const FUNCTION: Function = Function {
    name: "top_keys",
    required: &["q", "k", "weights", "picks"],
    optional: &[],
    check,
};

static TOP_KEYS: Primitive = Primitive {
    name: "top_keys",
    operands: Operands::Named(&["q", "k", "weights"]),
    result: Some("keys"),
    reads: Reads::Sequence,
    effect: Some(Effect::State),
    computes: true,
    rule: |shapes| Rule::needing_whole(shapes.all().flatten().copied()),
};

fn check(cx: &mut Checker, given: &Arguments) -> Outcome<Item> {
    let (q, k) = (cx.rows(&given["q"]), cx.rows(&given["k"]));
    let (weights, picks) = (cx.floats(&given["weights"]), cx.one_axis(&given["picks"]));
    let (q, k, weights, picks) = (q?, k?, weights?, picks?);
    let queries = cx.ty(q).axes;
    let (&width, heads) = queries.split_last().expect("a row has an axis");
    cx.expect_axes(k, &[AxisId::TOKENS, width], given["k"].span)?;
    cx.expect_axes(weights, heads, given["weights"].span)?;
    let ty = Type {
        element: Element::Wide,
        axes: vec![AxisId::TOKENS, picks],
    };
    cx.primitive(
        &TOP_KEYS,
        &[q, k, weights],
        [Setting::Axis(picks)],
        ty,
        given.span,
    )
    .map(Item::Tensor)
}

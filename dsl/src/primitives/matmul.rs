//! `linear`: a matmul with a plain weight, batched over the other axes that it shares with the input.

use crate::check::{Arguments, Checker, Function, Item, Outcome};
use crate::diagnostic::Diagnostic;
use crate::graph::{Element, Op};
use crate::model::{Contents, Dimension};
use crate::primitive::{Call, Operands, Primitive, Reads, Rule, Setting};

pub(super) const FUNCTION: Function = Function {
    name: "linear",
    required: &["x", "weight"],
    optional: &["over"],
    check,
};

static MATMUL: Primitive = Primitive {
    name: "matmul",
    operands: Operands::Named(&["x"]),
    result: None,
    reads: Reads::OwnRow,
    effect: None,
    computes: true,
    rule: |shapes| Rule {
        sums_over: shapes.named_axes(),
        ..Rule::default()
    },
};

/// `x` is `[tokens, batch.., over..]`, and the weight has those axes and more, in any order.
fn check(cx: &mut Checker, given: &Arguments) -> Outcome<Item> {
    let (x, weight, over, span) = (&given["x"], &given["weight"], given.get("over"), given.span);
    let value = cx.rows(x)?;
    let Item::Weight(place, ty) = &weight.item else {
        return cx.expected("a weight", weight);
    };
    if ty.element == Element::Wide {
        return cx.error(
            weight.span,
            "a matmul with an `f32` weight is not implemented yet",
        );
    }
    let summed = match (over, &cx.model[cx.model.field_at(place)].contents) {
        (Some(over), _) => {
            let axes = cx.axes(over)?;
            cx.plain(axes, over.span)?
        }
        (None, Contents::Weight { shape, .. }) => {
            let last = shape.last().into_iter().flat_map(Dimension::axes);
            ty.axes
                .iter()
                .copied()
                .filter(|axis| last.clone().any(|other| other == *axis))
                .collect()
        }
        (None, _) => unreachable!("a weight is declared as one"),
    };
    let shared = cx.ty(value).axes.split_off(cx.rows_of(value).len());
    let batch = shared.strip_suffix(&summed[..]);
    let Some(batch) = batch.filter(|_| shared.iter().all(|axis| ty.axes.contains(axis))) else {
        let [weight, summed] = [&ty.axes, &summed].map(|axes| cx.model.show_axes(axes));
        let message = format!(
            "cannot multiply `{}` by `{weight}` over `{summed}`",
            cx.shape(value)
        );
        let help = "the input ends in the axes that are summed over, and the weight has all its axes but `tokens`";
        return cx.fail(Diagnostic::new(span, message).help(help));
    };
    let new = ty.axes.iter().filter(|axis| !shared.contains(axis));
    let axes = Vec::from_iter(batch.iter().chain(new).copied());
    let call = Call {
        primitive: &MATMUL,
        settings: vec![Setting::Layer(place.clone()), Setting::Over(summed)],
    };
    cx.weighted(Op::Primitive(call), value, &axes, span)
}

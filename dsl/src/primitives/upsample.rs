//! Nearest-neighbour upsampling, from one grid to a finer one.

use crate::check::{Arguments, Checker, Function, Item, Outcome};
use crate::diagnostic::Diagnostic;
use crate::graph::Type;
use crate::model::Makeup;
use crate::primitive::{Operands, Primitive, Reads, Rule, Setting};

pub(super) const FUNCTION: Function = Function {
    name: "upsample",
    required: &["x", "grid"],
    optional: &[],
    check: upsample,
};

static UPSAMPLE: Primitive = Primitive {
    name: "upsample",
    operands: Operands::Named(&["x"]),
    result: Some("upsampled"),
    reads: Reads::EveryRow,
    effect: None,
    computes: true,
    rule: |_| Rule::default(),
};

fn upsample(cx: &mut Checker, given: &Arguments) -> Outcome<Item> {
    let (x, grid) = (cx.sample_rows(&given["x"]), cx.one_axis(&given["grid"]));
    let (x, grid, span) = (x?, grid?, given["grid"].span);
    let ty = cx.ty(x);
    let (coarse, fine) = (
        cx.sides_of(ty.axes[1], given["x"].span)?,
        cx.sides_of(grid, span)?,
    );
    let is_finer = |(fine, coarse)| matches!(cx.makeup(fine), Some(&Makeup::Scaled(base, _)) if base == coarse);
    if !fine.into_iter().zip(coarse).all(is_finer) {
        let [fine, coarse] = [grid, ty.axes[1]].map(|axis| &cx.model[axis].name);
        let error = Diagnostic::new(
            span,
            format!("the sides of `{fine}` are not multiples of those of `{coarse}`"),
        );
        return cx.fail(error.help("declare each as in `axis fine_row = 2 * row`"));
    }
    let ty = Type {
        axes: cx.with_tokens(&ty.axes, grid),
        ..ty
    };
    cx.primitive(&UPSAMPLE, &[x], [Setting::Axis(grid)], ty, given.span)
        .map(Item::Tensor)
}

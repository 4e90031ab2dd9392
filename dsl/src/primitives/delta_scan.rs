//! The gated delta rule.

use crate::check::{Arguments, Checker, Function, Item, Outcome, every};
use crate::diagnostic::Diagnostic;
use crate::primitive::{Effect, Operands, Primitive, Reads, Rule};

const OPERANDS: [&str; 5] = ["q", "k", "v", "decay", "beta"];
const AXES: &str = "for `q` and `k` `[tokens, heads, key]`, `v` is `[tokens, heads, group, value]`, `beta` \
                    `[tokens, heads, group]`, and `decay` that or `[tokens, heads, group, key]`; `group` may be left out";

pub(super) const FUNCTION: Function = Function {
    name: "delta_scan",
    required: &OPERANDS,
    optional: &[],
    check,
};

static SCAN: Primitive = Primitive {
    name: "delta_scan",
    operands: Operands::Named(&OPERANDS),
    result: Some("scanned"),
    reads: Reads::Sequence,
    effect: Some(Effect::State),
    computes: true,
    rule: |shapes| {
        Rule::needing_whole(
            ["k", "v"]
                .into_iter()
                .filter_map(|name| shapes.of(name).last().copied()),
        )
    },
};

fn check(cx: &mut Checker, given: &Arguments) -> Outcome<Item> {
    let operands = OPERANDS.map(|name| &given[name]);
    let values = every(operands.iter().enumerate().map(|(n, operand)| match n {
        0..=2 => cx.rows(operand),
        _ => cx.floats(operand),
    }))?;
    let [q, k, v, decay, beta] = [0, 1, 2, 3, 4].map(|n| cx.ty(values[n]).axes);
    let ((key, key_heads), heads) = (
        k.split_last().expect("a row has an axis"),
        &v[..v.len() - 1],
    );
    let fits = [
        (0, 1, q == k),
        (2, 1, heads.starts_with(key_heads)),
        (
            3,
            2,
            decay == heads || decay.split_last() == Some((key, heads)),
        ),
        (4, 2, beta == heads),
    ];
    if let Some((odd, other, _)) = fits.into_iter().find(|it| !it.2) {
        let [found, wanted] = [odd, other].map(|n| cx.shape(values[n]));
        let error = Diagnostic::new(
            operands[odd].span,
            format!("`{found}` does not fit `{wanted}`"),
        );
        return cx.fail(
            error
                .related(operands[other].span, format!("`{wanted}`"))
                .help(AXES),
        );
    }
    cx.primitive(&SCAN, &values, [], cx.ty(values[2]), given.span)
        .map(Item::Tensor)
}

//! Mamba's selective scan.

use crate::check::{Arguments, Checker, Function, Item, Outcome, every};
use crate::diagnostic::Diagnostic;
use crate::primitive::{Effect, Operands, Primitive, Reads, Rule};

const OPERANDS: [&str; 6] = ["x", "dt", "a_log", "b", "c", "d"];
const SCAN_AXES: &str = "for `x` `[tokens, groups, heads, dim]`, `dt` is `[tokens, groups, heads]` and `b` \
    `[tokens, groups, state]`; any of `groups`, `heads` and `dim` may be left out";

pub(super) const FUNCTION: Function = Function {
    name: "selective_scan",
    required: &OPERANDS,
    optional: &[],
    check,
};

static SCAN: Primitive = Primitive {
    name: "selective_scan",
    operands: Operands::Named(&OPERANDS),
    result: Some("scanned"),
    reads: Reads::Sequence,
    effect: Some(Effect::State),
    computes: true,
    rule: |shapes| Rule::needing_whole(shapes.of("b").last().copied()),
};

fn check(cx: &mut Checker, given: &Arguments) -> Outcome<Item> {
    let operands = OPERANDS.map(|name| &given[name]);
    let values = every(operands.iter().enumerate().map(|(n, operand)| match n {
        0 | 3 | 4 => cx.rows(operand),
        _ => cx.floats(operand),
    }))?;
    let [x, dt, a_log, b] = [0, 1, 2, 3].map(|n| cx.ty(values[n]).axes);
    let (state, groups) = b.split_last().expect("a row has an axis");
    let misfit = if dt.len() < 2 || !x.starts_with(&dt) {
        Some((1, 0))
    } else if x.contains(state) {
        Some((3, 0))
    } else {
        (!dt.starts_with(groups)).then_some((3, 1))
    };
    if let Some((odd, other)) = misfit {
        let [found, wanted] = [odd, other].map(|n| cx.shape(values[n]));
        let error = Diagnostic::new(
            operands[odd].span,
            format!("`{found}` does not fit `{wanted}`"),
        );
        return cx.fail(
            error
                .related(operands[other].span, format!("`{wanted}`"))
                .help(SCAN_AXES),
        );
    }
    let heads = &dt[1..];
    let rates = match a_log.last() == Some(state) {
        true => [heads, &[*state]].concat(),
        false => heads.to_vec(),
    };
    let expected = [(2, &rates[..]), (4, &b), (5, heads)];
    every(expected.map(|(n, axes)| cx.expect_axes(values[n], axes, operands[n].span)))?;
    cx.primitive(&SCAN, &values, [], cx.ty(values[0]), given.span)
        .map(Item::Tensor)
}

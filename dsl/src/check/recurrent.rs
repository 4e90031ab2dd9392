//! `CausalConv` and `selective_scan`, which carry a state from token to token.

use super::calls::Argument;
use super::item::{Item, Operand};
use super::joins::Nesting;
use super::products::per_token;
use super::{Checker, Outcome, every};
use crate::ast::{Instance, Literal};
use crate::diagnostic::Diagnostic;
use crate::fixed::Kind;
use crate::graph::{Op, ValueId};
use crate::model::{Contents, Dimension, Place, Step};
use crate::source::Span;

const SCAN_AXES: &str = "for `x` `[tokens, groups, heads, dim]`, `dt` is `[tokens, groups, heads]` and `b` \
    `[tokens, groups, state]`; any of `groups`, `heads` and `dim` may be left out";

impl Checker<'_> {
    pub(super) fn convolution(
        &mut self,
        Instance {
            name, axes, span, ..
        }: &Instance,
        arguments: Vec<Argument>,
    ) -> Outcome<Contents> {
        if axes.is_empty() {
            return self.error(*span, "expected `CausalConv[channels](taps)`");
        }
        let channels = self.product(axes).and_then(|axes| self.stored(axes, *span));
        let given = self.match_arguments(name, &["taps", "bias"], 1, arguments, *span)?;
        let [taps, bias] = [(0, Kind::Int), (1, Kind::Bool)].map(|(n, kind)| match &given[n] {
            Some(given) => self.fixed(given, &kind),
            None => Ok(Literal::Bool(false).into()),
        });
        Ok(Contents::CausalConv {
            channels: channels?,
            taps: taps?,
            bias: bias?,
        })
    }

    pub(super) fn convolve(
        &mut self,
        channels: &Dimension,
        layer: &Place,
        x: &Operand,
        span: Span,
    ) -> Outcome<Item> {
        let parts = self
            .parts_for(x, channels)?
            .into_iter()
            .zip(channels.parts());
        let results = every(parts.enumerate().map(|(n, (part, axes))| {
            let value = self.rows(&part)?;
            self.expect_axes(value, &per_token(&axes), x.span)?;
            let layer = match channels.is_joined() {
                true => layer.then(Step::Part(n)),
                false => layer.clone(),
            };
            self.operation(Op::Convolve(layer), &[value], self.ty(value), span)
        }))?;
        Ok(Nesting::of_axes(channels).fill(&mut results.into_iter().map(Item::Tensor)))
    }

    pub(super) fn scan(&mut self, operands: [&Operand; 6], span: Span) -> Outcome<ValueId> {
        let values = every(operands.iter().enumerate().map(|(n, operand)| match n {
            0 | 3 | 4 => self.rows(operand),
            _ => self.floats(operand),
        }))?;
        let [x, dt, a_log, b] = [0, 1, 2, 3].map(|n| self.ty(values[n]).axes);
        let (state, groups) = b.split_last().expect("a row has an axis");
        let misfit = if dt.len() < 2 || !x.starts_with(&dt) {
            Some((1, 0))
        } else if x.contains(state) {
            Some((3, 0))
        } else {
            (!dt.starts_with(groups)).then_some((3, 1))
        };
        if let Some((odd, other)) = misfit {
            let [found, wanted] = [odd, other].map(|n| self.shape(values[n]));
            let error = Diagnostic::new(
                operands[odd].span,
                format!("`{found}` does not fit `{wanted}`"),
            );
            return self.fail(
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
        every(expected.map(|(n, axes)| self.expect_axes(values[n], axes, operands[n].span)))?;
        self.operation(Op::Scan, &values, self.ty(values[0]), span)
    }
}

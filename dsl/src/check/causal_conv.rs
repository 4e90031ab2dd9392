//! `CausalConv`, a layer that carries its last inputs from token to token.

use super::calls::Argument;
use super::item::{Item, Operand};
use super::joins::Nesting;
use super::layer_calls::per_token;
use super::{Checker, Outcome, every};
use crate::ast::Instance;
use crate::fixed::Kind;
use crate::fixed::Literal;
use crate::model::{Contents, Dimension, Place, Step};
use crate::primitive::{Effect, Operands, Primitive, Reads, Rule, Setting};
use crate::source::Span;

static CAUSAL_CONV: Primitive = Primitive {
    name: "causal_conv",
    operands: Operands::Named(&["x"]),
    result: None,
    reads: Reads::Sequence,
    effect: Some(Effect::State),
    computes: true,
    rule: |_| Rule::default(),
};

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
            self.primitive(
                &CAUSAL_CONV,
                &[value],
                [Setting::Layer(layer)],
                self.ty(value),
                span,
            )
        }))?;
        Ok(Nesting::of_axes(channels).fill(&mut results.into_iter().map(Item::Tensor)))
    }
}

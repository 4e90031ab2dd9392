//! What goes along a sample's token axis: its length, reductions and running sums.

use crate::check::{Arguments, Checker, Function, Item, Outcome};
use crate::fixed::Kind;
use crate::graph::{Element, Op, Reduction, Type, ValueId};
use crate::model::AxisId;
use crate::primitive::{Operands, Primitive, Reads, Rule, Setting};
use crate::source::Span;

pub(super) const RUNNING_SUM: Function = Function {
    name: "cumsum",
    required: &["x", "axis"],
    optional: &[],
    check: cumsum,
};

pub(super) const MOST_TOKENS: Function = Function {
    name: "limit",
    required: &["x", "axis", "most"],
    optional: &[],
    check: limit,
};

const SUM_TOKENS: Primitive = Primitive {
    name: "sum_tokens",
    operands: Operands::Named(&["x"]),
    result: Some("total"),
    reads: Reads::EveryRow,
    effect: None,
    computes: true,
    rule: |_| Rule::default(),
};

const MAX_TOKENS: Primitive = Primitive {
    name: "max_tokens",
    result: Some("largest"),
    ..SUM_TOKENS
};
const CUMSUM: Primitive = Primitive {
    name: "cumsum",
    ..SUM_TOKENS
};
const LIMIT: Primitive = Primitive {
    name: "limit",
    result: Some("limited"),
    computes: false,
    ..SUM_TOKENS
};
const TOKEN_COUNT: Primitive = Primitive {
    name: "token_count",
    operands: Operands::Named(&[]),
    result: Some("count"),
    ..LIMIT
};

impl Checker<'_> {
    /// `f32[batch]`, since samples may differ in it.
    pub fn token_count(&mut self, axis: AxisId, span: Span) -> Outcome<Item> {
        let ty = Type {
            element: Element::Wide,
            axes: vec![AxisId::TOKENS],
        };
        self.primitive(&TOKEN_COUNT, &[], [Setting::Axis(axis)], ty, span)
            .map(Item::Tensor)
    }

    pub fn reduce_tokens(
        &mut self,
        reduction: Reduction,
        x: ValueId,
        tokens: AxisId,
        span: Span,
    ) -> Outcome<ValueId> {
        self.along_tokens(x, tokens, span)?;
        // What only this reads is not rounded first, so a square cannot overflow f16.
        let is_own =
            self.model.values[x.0].name.is_none() && matches!(self.source_of(x), Some(Op::Math(_)));
        let x = if is_own {
            self.cast(x, Element::Wide, span)?
        } else {
            x
        };
        let mut axes = self.ty(x).axes;
        axes.remove(1);
        let primitive = if reduction == Reduction::Sum {
            &SUM_TOKENS
        } else {
            &MAX_TOKENS
        };
        self.primitive(
            primitive,
            &[x],
            [],
            Type {
                element: Element::Wide,
                axes,
            },
            span,
        )
    }

    fn along_tokens(&mut self, x: ValueId, tokens: AxisId, span: Span) -> Outcome<()> {
        if self.makeup(tokens).is_none() {
            return self.error(
                span,
                format!("`{}` is not a sample's token axis", self.model[tokens].name),
            );
        }
        if !self.ty(x).axes.starts_with(&[AxisId::TOKENS, tokens]) {
            let (name, found) = (&self.model[tokens].name, self.shape(x));
            return self.error(
                span,
                format!("expected `[batch, {name}, ..]`, found `{found}`"),
            );
        }
        self.whole_tokens(tokens, span)
    }

    fn x_along_axis(&mut self, given: &Arguments) -> Outcome<ValueId> {
        let (x, axis) = (self.floats(&given["x"]), self.one_axis(&given["axis"]));
        let (x, axis) = (x?, axis?);
        self.along_tokens(x, axis, given.span).map(|()| x)
    }
}

fn cumsum(cx: &mut Checker, given: &Arguments) -> Outcome<Item> {
    let x = cx.x_along_axis(given)?;
    let ty = Type {
        element: Element::Wide,
        ..cx.ty(x)
    };
    cx.primitive(&CUMSUM, &[x], [], ty, given.span)
        .map(Item::Tensor)
}

fn limit(cx: &mut Checker, given: &Arguments) -> Outcome<Item> {
    let (x, most) = (
        cx.x_along_axis(given),
        cx.setting(given, "most", Kind::Int, None),
    );
    let x = x?;
    cx.primitive(&LIMIT, &[x], [most?], cx.ty(x), given.span)
        .map(Item::Tensor)
}

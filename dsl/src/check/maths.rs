//! Pointwise maths and reductions, which the compiler fuses into kernels.

use super::builtins::Function;
use super::item::{Item, Operand};
use super::{Checker, Outcome, Reported, every};
use crate::diagnostic::Diagnostic;
use crate::fixed::Kind;
use crate::graph::{Element, Math, Op, Reduction, Type, ValueId};
use crate::model::AxisId;
use crate::source::Span;

pub(super) static FUNCTIONS: [Function; 2] = [
    Function {
        name: "sum",
        required: &["x", "over"],
        optional: &[],
        check: |cx, given| cx.reduce_parts(Reduction::Sum, &given["x"], &given["over"], given.span),
    },
    Function {
        name: "top",
        required: &["x", "over", "count"],
        optional: &[],
        check: |cx, given| {
            cx.top(&given["x"], &given["over"], &given["count"], given.span)
                .map(Item::Tensor)
        },
    },
];

impl Checker<'_> {
    /// `max` of a tensor and axes is a reduction.
    pub(super) fn call_math(
        &mut self,
        math: Math,
        operands: &[Operand],
        span: Span,
    ) -> Outcome<Item> {
        match (math, operands) {
            (Math::Max, [x, over]) if matches!(over.item, Item::Axes(_)) => {
                self.reduce_parts(Reduction::Max, x, over, span)
            }
            _ => self.math(math, operands, span),
        }
    }

    fn scalar(&mut self, number: &Operand, span: Span) -> Outcome<ValueId> {
        let number = self.number(number, &Kind::Float)?;
        let ty = Type {
            element: Element::Narrow,
            axes: Vec::new(),
        };
        self.operation(Op::Scalar(number), &[], ty, span)
    }

    /// One operand has every axis, and the others have some of them, in the same order.
    pub(super) fn pointwise(
        &mut self,
        math: Math,
        operands: &[Operand],
        span: Span,
    ) -> Outcome<ValueId> {
        let inputs = every(operands.iter().map(|operand| {
            if operand.item.is_tensor() {
                return self.floats(operand);
            }
            self.scalar(operand, span)
        }))?;
        let types: Vec<Type> = inputs.iter().map(|&input| self.ty(input)).collect();
        let widest = (0..types.len())
            .rev()
            .max_by_key(|&n| types[n].axes.len())
            .ok_or(Reported)?;
        if let Some(outer) = self.outer_product(&types) {
            return self.operation(Op::Math(math), &inputs, outer, span);
        }
        let axes = types[widest].axes.clone();
        if let Some(odd) = types.iter().position(|ty| !is_subsequence(&ty.axes, &axes)) {
            let [(a, first), (b, second)] = [widest.min(odd), widest.max(odd)]
                .map(|n| (self.shape(inputs[n]), operands[n].span));
            let error = Diagnostic::new(second, format!("cannot combine `{a}` with `{b}`"))
                .label(format!("`{b}`"))
                .related(first, format!("`{a}`"))
                .help("one side must have all the axes of the other, in the same order");
            return self.fail(self.explain_axes(error, &axes, &types[odd].axes));
        }
        // A statistic is wide, but does not widen the rows that it scales.
        let is_wide = types
            .iter()
            .any(|ty| ty.element == Element::Wide && ty.axes == axes);
        let element = Element::of_floats(is_wide);
        self.operation(Op::Math(math), &inputs, Type { element, axes }, span)
    }

    /// A number for each row meets a tensor without rows, such as a timestep and some frequencies.
    fn outer_product(&self, types: &[Type]) -> Option<Type> {
        let [a, b] = types else { return None };
        let axes = match [a, b].map(|ty| self.model.rows_and_columns(&ty.axes)) {
            [(rows @ [_, ..], []), ([], columns @ [_, ..])]
            | [([], columns @ [_, ..]), (rows @ [_, ..], [])] => [rows, columns].concat(),
            _ => return None,
        };
        let element = if a.element == Element::Wide {
            a.element
        } else {
            b.element
        };
        Some(Type { element, axes })
    }

    pub(super) fn reduce(
        &mut self,
        reduction: Reduction,
        x: &Operand,
        mut axes: Vec<AxisId>,
        axes_span: Span,
        span: Span,
    ) -> Outcome<ValueId> {
        let mut value = self.floats(x)?;
        if let Some(tokens) = self.model.token_axis(&axes) {
            value = self.reduce_tokens(reduction, value, tokens, span)?;
            axes.retain(|&axis| axis != tokens);
            if axes.is_empty() {
                return Ok(value);
            }
        }
        let (over, axes) = self.divide_axes(value, &axes, axes_span)?;
        let ty = Type {
            element: Element::Wide,
            axes,
        };
        self.operation(Op::Reduce(reduction, over), &[value], ty, span)
    }

    fn top(
        &mut self,
        x: &Operand,
        over: &Operand,
        count: &Operand,
        span: Span,
    ) -> Outcome<ValueId> {
        let (value, axes) = (self.floats(x), self.axes(over));
        self.fixed(count, &Kind::Int)?;
        let (value, axes) = (value?, self.plain(axes?, over.span)?);
        let (axes, _) = self.divide_axes(value, &axes, over.span)?;
        let inputs = [value, self.scalar(count, span)?];
        let ty = Type {
            element: Element::Narrow,
            ..self.ty(value)
        };
        self.operation(Op::Reduce(Reduction::Top, axes), &inputs, ty, span)
    }

    /// The value's axes that a row operation runs over, and the others.
    fn divide_axes(
        &mut self,
        value: ValueId,
        axes: &[AxisId],
        axes_span: Span,
    ) -> Outcome<(Vec<AxisId>, Vec<AxisId>)> {
        match self.unsized_among(axes).as_deref() {
            Some("tokens") => {
                return self.error(
                    axes_span,
                    "cannot reduce over `tokens`, which holds many sequences",
                );
            }
            Some(name) => {
                return self.error(
                    axes_span,
                    format!("cannot reduce over `{name}`: samples do not meet, and only `sum` and `max` take a token axis"),
                );
            }
            None => {}
        }
        let found = self.ty(value).axes;
        if let Some(&absent) = axes.iter().find(|axis| !found.contains(axis)) {
            let message = format!(
                "`{}` has no axis `{}`",
                self.shape(value),
                self.model[absent].name
            );
            return self.fail(self.explain_axes(Diagnostic::new(axes_span, message), axes, &found));
        }
        Ok(found.into_iter().partition(|axis| axes.contains(axis)))
    }
}

fn is_subsequence(part: &[AxisId], whole: &[AxisId]) -> bool {
    let mut whole = whole.iter();
    part.iter().all(|axis| whole.any(|other| other == axis))
}

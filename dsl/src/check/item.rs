//! What an expression evaluates to, and its conversion to what a place expects.

use super::builtins::Builtin;
use super::names::Sought;
use super::{Checker, Outcome, every};
use crate::ast::{AxisExpr, Expr, Shape};
use crate::fixed::{Fixed, Kind, Term};
use crate::graph::{Element, Math, Op, Type, ValueId};
use crate::limits;
use crate::model::{AxisId, BlockId, Dimension, Place};
use crate::source::Span;

#[derive(Clone, Debug, PartialEq)]
pub enum Item {
    /// The value of a name whose definition had an error.
    Failed,
    Nothing,
    Fixed(Fixed),
    Tensor(ValueId),
    /// It becomes a tensor anew at each use, so that it never crosses a loop or a pipeline cut.
    Weight(Place, Type),
    /// A tensor with a joined axis. It exists only as its parts, which may be split differently.
    Joined(Vec<Item>),
    Axes(Dimension),
    Tuple(Vec<Item>),
    Layer(Layer),
    Layers(Layer),
    /// The first layer if the condition holds, else the second.
    Either(Fixed, Box<[Layer; 2]>),
    /// A `block` or an `fn`, with the axes that it has been given.
    Definition(usize, Vec<Dimension>),
    Builtin(Builtin),
}

#[derive(Clone, Debug, PartialEq)]
pub struct Layer {
    pub place: Place,
    pub owner: BlockId,
    pub field: usize,
}

/// An item, with the place of the expression that gave it.
#[derive(Clone, Debug)]
pub struct Operand {
    pub item: Item,
    pub span: Span,
}

impl Item {
    pub fn at(self, span: Span) -> Operand {
        Operand { item: self, span }
    }

    pub fn is_tensor(&self) -> bool {
        matches!(self, Item::Tensor(_) | Item::Weight(..) | Item::Joined(_))
    }
}

impl Checker<'_> {
    pub(super) fn describe(&self, item: &Item) -> String {
        match item {
            Item::Failed | Item::Nothing => "nothing".to_owned(),
            Item::Fixed(Fixed {
                term: Term::Absent, ..
            }) => "`none`".to_owned(),
            Item::Fixed(fixed) => format!("`{}`", fixed.kind),
            Item::Tensor(value) if self.ty(*value).element == Element::TokenId => {
                "token ids".to_owned()
            }
            Item::Tensor(value) => format!("a tensor `{}`", self.shape(*value)),
            Item::Weight(_, ty) => format!("a weight `{}`", self.model.show_axes(&ty.axes)),
            Item::Joined(parts) => format!("a tensor of {} joined parts", parts.len()),
            Item::Axes(axes) if axes.is_joined() => "joined axes".to_owned(),
            Item::Axes(_) => "an axis".to_owned(),
            Item::Tuple(items) => format!("{} values", items.len()),
            Item::Layer(_) | Item::Either(..) => "a layer".to_owned(),
            Item::Layers(_) => "a list of layers".to_owned(),
            Item::Definition(n, _) if self.definitions[*n].is_block => "a block".to_owned(),
            Item::Builtin(builtin) if builtin.is_layer() => "a block".to_owned(),
            Item::Definition(..) | Item::Builtin(_) => "a function".to_owned(),
        }
    }

    pub fn fixed(&mut self, operand: &Operand, kind: &Kind) -> Outcome<Fixed> {
        match &operand.item {
            Item::Fixed(fixed) if let Some(converted) = fixed.convert(kind) => {
                self.check_ratio(fixed, &converted, operand.span)?;
                Ok(converted)
            }
            _ => self.expected_value(&format!("`{kind}`"), Some(kind), operand),
        }
    }

    pub(super) fn evaluate_fixed(&mut self, expr: &Expr, kind: &Kind) -> Outcome<Fixed> {
        let operand = self.operand(expr)?;
        self.fixed(&operand, kind)
    }

    /// A `bool`, or whether an optional is present.
    pub(super) fn condition(&mut self, expr: &Expr) -> Outcome<Fixed> {
        let operand = self.operand(expr)?;
        match &operand.item {
            Item::Fixed(fixed) if matches!(fixed.kind, Kind::Optional(_)) => Ok(fixed.is_present()),
            _ => self.fixed(&operand, &Kind::Bool),
        }
    }

    pub(super) fn bounded(&mut self, fixed: Fixed, span: Span) -> Outcome<Item> {
        if fixed.size > limits::TERMS {
            return self.error(
                span,
                format!("this value has more than {} terms", limits::TERMS),
            );
        }
        Ok(Item::Fixed(fixed))
    }

    /// Any tensor, token ids included.
    pub(super) fn tensor(&mut self, operand: &Operand) -> Outcome<ValueId> {
        match &operand.item {
            Item::Tensor(value) => Ok(*value),
            Item::Weight(place, ty) => {
                self.operation(Op::Weight(place.clone()), &[], ty.clone(), operand.span)
            }
            _ => self.expected_value("a tensor", None, operand),
        }
    }

    /// The input of a matmul, RoPE or attention: `[tokens, ..]`, in the model's own floats.
    pub fn rows(&mut self, x: &Operand) -> Outcome<ValueId> {
        let value = self.floats(x)?;
        let axes = self.ty(value).axes;
        if !matches!(
            self.model.rows_and_columns(&axes),
            ([AxisId::TOKENS, ..], [_, ..])
        ) {
            let (first, found) = (&self.model[AxisId::TOKENS].name, self.shape(value));
            return self.error(
                x.span,
                format!("expected the axes `[{first}, ..]`, found `{found}`"),
            );
        }
        self.cast(value, Element::Narrow, x.span)
    }

    pub fn floats(&mut self, operand: &Operand) -> Outcome<ValueId> {
        let value = self.tensor(operand)?;
        if self.ty(value).element == Element::TokenId {
            return self.expected_value("a tensor of floats", None, operand);
        }
        Ok(value)
    }

    pub fn ids(&mut self, operand: &Operand) -> Outcome<ValueId> {
        match operand.item {
            Item::Tensor(ids) if self.ty(ids).element == Element::TokenId => Ok(ids),
            _ => self.expected("token ids", operand),
        }
    }

    /// The operation of this body that gives a value.
    pub fn source_of(&self, value: ValueId) -> Option<&Op> {
        let mut statements = self.draft.statements.iter().rev();
        Some(&statements.find(|it| it.outputs.contains(&value))?.op)
    }

    pub fn cast(&mut self, value: ValueId, element: Element, span: Span) -> Outcome<ValueId> {
        let ty = self.ty(value);
        if ty.element == element {
            return Ok(value);
        }
        // Layers that share an input can be merged, so they share its cast too.
        let op = Op::Math(Math::Cast);
        match self
            .draft
            .statements
            .iter()
            .find(|earlier| earlier.op == op && earlier.inputs == [value])
        {
            Some(earlier) => Ok(earlier.outputs[0]),
            None => self.operation(op, &[value], Type { element, ..ty }, span),
        }
    }

    pub fn axes(&mut self, operand: &Operand) -> Outcome<Dimension> {
        match &operand.item {
            Item::Axes(axes) => Ok(axes.clone()),
            _ => self.expected_axis(operand),
        }
    }

    pub(super) fn axis_expression(&mut self, axis: &AxisExpr) -> Outcome<Dimension> {
        match axis {
            AxisExpr::Named(name) => {
                self.spend(1, name.span)?;
                let operand = self.lookup(name, Sought::Axis)?.at(name.span);
                self.axes(&operand)
            }
            AxisExpr::Product(factors) => self.product(factors),
            AxisExpr::Join(parts) => {
                let parts = self.axis_expressions(parts)?;
                self.join_axes(parts, first_span(axis))
            }
            AxisExpr::Labelled(_, axes) => self.axis_expression(axes),
        }
    }

    pub(super) fn axis_expressions(&mut self, axes: &[AxisExpr]) -> Outcome<Vec<Dimension>> {
        every(axes.iter().map(|axis| self.axis_expression(axis)))
    }

    pub(super) fn product(&mut self, factors: &[AxisExpr]) -> Outcome<Dimension> {
        self.axis_expressions(factors).map(Dimension::product)
    }

    pub fn one_axis(&mut self, operand: &Operand) -> Outcome<AxisId> {
        let axes = self.axes(operand)?;
        match self.plain(axes, operand.span)?[..] {
            [axis] if axis != AxisId::TOKENS => Ok(axis),
            _ => {
                let message = format!(
                    "expected one axis, other than `{}`",
                    self.model[AxisId::TOKENS].name
                );
                self.error(operand.span, message)
            }
        }
    }

    /// Axes in a place that takes no join.
    pub fn plain(&mut self, axes: Dimension, span: Span) -> Outcome<Vec<AxisId>> {
        if axes.is_joined() {
            return self.error(span, "joined axes cannot stand here");
        }
        Ok(axes.axes())
    }

    /// Axes are told apart by name, so a tensor cannot have one twice.
    pub fn distinct(&mut self, axes: Dimension, span: Span) -> Outcome<Dimension> {
        if axes.axes().len().max(axes.count_parts()) > limits::TERMS {
            let limit = limits::TERMS;
            return self.error(
                span,
                format!("a shape has at most {limit} axes and {limit} parts"),
            );
        }
        for part in axes.parts() {
            if let Some(n) = (0..part.len()).find(|&n| part[..n].contains(&part[n])) {
                let name = &self.model[part[n]].name;
                return self.error(span, format!("the axis `{name}` appears twice"));
            }
        }
        Ok(axes)
    }

    /// The axes of a weight, whose sizes must be known when it is loaded.
    pub(super) fn stored(&mut self, axes: Dimension, span: Span) -> Outcome<Dimension> {
        if let Some(name) = self.unsized_among(&axes.axes()) {
            return self.error(span, format!("a weight cannot have the axis `{name}`"));
        }
        self.distinct(axes, span)
    }

    /// The name of the first axis whose length the inputs give.
    pub fn unsized_among(&self, axes: &[AxisId]) -> Option<String> {
        let mut axes = axes.iter().map(|&axis| &self.model[axis]);
        Some(axes.find(|axis| axis.size.is_none())?.name.clone())
    }

    pub fn expect_axes(&mut self, value: ValueId, wanted: &[AxisId], span: Span) -> Outcome<()> {
        let found = self.ty(value).axes;
        if found == wanted {
            return Ok(());
        }
        self.fail(self.mismatch(span, &self.model.show_axes(wanted), wanted, &found))
    }

    /// `wanted` are the axes of `shape`, or of one of its parts.
    pub(super) fn check_shape(
        &mut self,
        value: ValueId,
        wanted: Vec<AxisId>,
        shape: &Shape,
        span: Span,
    ) -> Outcome<()> {
        let found = self.ty(value).axes;
        if found == wanted || shape.open && found.ends_with(&wanted) {
            return Ok(());
        }
        let mut shown = self.model.show_axes(&wanted);
        if shape.open {
            shown.insert_str(1, ".., ");
        }
        // The frame is the callee's, but the mistake is its caller's.
        let callee = self.calls.pop();
        let mut error = self.mismatch(span, &shown, &wanted, &found);
        if !shape.span.is_in_library() {
            error = error.related(shape.span, "the parameter's axes");
        }
        let failure = self.fail(error);
        self.calls.extend(callee);
        failure
    }
}

fn first_span(axis: &AxisExpr) -> Span {
    match axis {
        AxisExpr::Named(name) | AxisExpr::Labelled(name, _) => name.span,
        AxisExpr::Product(inner) | AxisExpr::Join(inner) => first_span(&inner[0]),
    }
}

//! Primitives that make or rearrange a tensor without arithmetic.

use super::item::{Item, Operand};
use super::{Checker, Outcome, every};
use crate::diagnostic::Diagnostic;
use crate::fixed::{Literal, Term};
use crate::graph::{Element, Op, Type, ValueId};
use crate::limits;
use crate::model::{AxisId, Makeup};
use crate::source::Span;

impl Checker<'_> {
    fn one_axis(&mut self, operand: &Operand) -> Outcome<AxisId> {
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

    pub(super) fn position(
        &mut self,
        axis: &Operand,
        grid: Option<&Operand>,
        span: Span,
    ) -> Outcome<ValueId> {
        let side = self.one_axis(axis)?;
        let along = grid.map_or(Ok(side), |grid| self.one_axis(grid))?;
        match self.makeup(along) {
            Some(Makeup::Joined(_)) => {
                return self.error(span, "join the positions of each token axis instead");
            }
            Some(Makeup::Grid(sides)) if sides.contains(&side) => {}
            _ if along == side => {}
            _ => {
                let [side, along] = [side, along].map(|axis| &self.model[axis].name);
                return self.error(
                    span,
                    format!("`{along}` is not a grid with the side `{side}`"),
                );
            }
        }
        let ty = Type {
            element: Element::Wide,
            axes: vec![along],
        };
        self.operation(Op::Position(side), &[], ty, span)
    }

    pub(super) fn zeros(&mut self, operand: &Operand, span: Span) -> Outcome<ValueId> {
        let axes = self.axes(operand)?;
        let axes = self.plain(axes, operand.span)?;
        let (rows, columns) = self.model.rows_and_columns(&axes);
        let tokens = rows.strip_prefix(&[AxisId::TOKENS]).unwrap_or(rows);
        if tokens.len() > 1 || self.unsized_among(columns).is_some() {
            let first = &self.model[AxisId::TOKENS].name;
            let message = format!(
                "a tensor's axes are `{first}`, then at most one token axis, then those with sizes"
            );
            return self.error(operand.span, message);
        }
        let element = Element::Narrow;
        self.operation(Op::Zeros, &[], Type { element, axes }, span)
    }

    /// A value for each index of an axis.
    pub(super) fn unstack(&mut self, x: &Operand, over: &Operand, span: Span) -> Outcome<Item> {
        let (value, axis) = (self.floats(x), self.one_axis(over));
        let (value, axis) = (value?, axis?);
        let (mut ty, name) = (self.ty(value), &self.model[axis].name);
        if !ty.axes.contains(&axis) {
            return self.error(
                over.span,
                format!("`{}` has no axis `{name}`", self.shape(value)),
            );
        }
        let count = match self.model[axis].size.as_ref().map(|size| &size.term) {
            Some(&Term::Literal(Literal::Int(count @ 2..))) if count <= limits::TERMS as i64 => {
                count as usize
            }
            _ => {
                let message = format!(
                    "the size of `{name}` is not written as a number from 2 to {}",
                    limits::TERMS
                );
                let error = Diagnostic::new(over.span, message);
                return self.fail(error.related(self.model[axis].span, "it is declared here"));
            }
        };
        ty.axes.retain(|&other| other != axis);
        let picks =
            (0..count).map(|n| self.operation(Op::Pick(axis, n), &[value], ty.clone(), span));
        Ok(Item::Tuple(
            every(picks)?.into_iter().map(Item::Tensor).collect(),
        ))
    }

    /// `(a | b) as ..`, which makes one axis of the first that has a size in each part.
    pub(super) fn merge(&mut self, parts: &[ValueId], ty: Type, span: Span) -> Outcome<ValueId> {
        let others = |axes: &[AxisId]| {
            let (rows, columns) = self.model.rows_and_columns(axes);
            Some([rows, columns.get(1..)?].concat())
        };
        let wanted = others(&ty.axes);
        if let Some(&odd) = parts
            .iter()
            .find(|&&part| wanted.is_none() || others(&self.ty(part).axes) != wanted)
        {
            let message = format!(
                "`{}` cannot be a part of `{}`",
                self.shape(odd),
                self.model.show_axes(&ty.axes)
            );
            let help = "the parts may differ only in the first axis that has a size";
            return self.fail(Diagnostic::new(span, message).help(help));
        }
        let (parts, element) = self.alike(parts, span)?;
        self.operation(Op::Merge, &parts, Type { element, ..ty }, span)
    }

    /// The values in one type, which is f32 if any has it.
    pub(super) fn alike(
        &mut self,
        values: &[ValueId],
        span: Span,
    ) -> Outcome<(Vec<ValueId>, Element)> {
        let is_wide = |&value: &ValueId| self.ty(value).element == Element::Wide;
        let element = Element::of_floats(values.iter().any(is_wide));
        let values = every(values.iter().map(|&value| self.cast(value, element, span)))?;
        Ok((values, element))
    }
}

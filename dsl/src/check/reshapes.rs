//! `as`, and taking tensors apart: what syntax does to a tensor without arithmetic.

use super::item::Operand;
use super::{Checker, Outcome, every};
use crate::ast::Shape;
use crate::diagnostic::Diagnostic;
use crate::fixed::{Fixed, Literal};
use crate::graph::{Element, Type, ValueId};
use crate::model::{AxisId, Dimension};
use crate::primitive::{Operands, Primitive, Reads, Rule, Setting};
use crate::source::Span;

/// Gives the axes the result's names.
static RELABEL: Primitive = Primitive {
    name: "relabel",
    operands: Operands::Named(&["x"]),
    result: Some("value"),
    reads: Reads::AnyRow,
    effect: None,
    computes: false,
    rule: |shapes| {
        let pairs = shapes.of("x").iter().zip(shapes.result);
        Rule::needing_whole(
            pairs
                .filter(|(old, new)| old != new)
                .flat_map(|(&old, &new)| [old, new]),
        )
    },
};

/// Its operands' rows, side by side.
static MERGE: Primitive = Primitive {
    name: "merge",
    operands: Operands::List,
    result: Some("joined"),
    reads: Reads::OwnRow,
    effect: None,
    computes: false,
    rule: |shapes| Rule::needing_whole(shapes.all().flatten().copied()),
};

/// One index of an axis, or one part of a joined token axis.
static PICK: Primitive = Primitive {
    name: "pick",
    operands: Operands::Named(&["x"]),
    result: Some("value"),
    reads: Reads::AnyRow,
    effect: None,
    computes: false,
    rule: |shapes| Rule::needing_whole(shapes.named_axes()),
};

impl Checker<'_> {
    pub fn pick(
        &mut self,
        x: ValueId,
        (axis, index): (AxisId, usize),
        ty: Type,
        span: Span,
    ) -> Outcome<ValueId> {
        self.pick_at(x, axis, Literal::Int(index as i64).into(), ty, span)
    }

    pub fn pick_at(
        &mut self,
        x: ValueId,
        axis: AxisId,
        index: Fixed,
        ty: Type,
        span: Span,
    ) -> Outcome<ValueId> {
        let index = Setting::Value("index", Some(index));
        self.primitive(&PICK, &[x], [Setting::Axis(axis), index], ty, span)
    }

    fn columns_of(&self, ty: &Type) -> Setting {
        Setting::Held(self.model.rows_and_columns(&ty.axes).1.to_vec())
    }

    pub(super) fn relabel(&mut self, x: &Operand, shape: &Shape, span: Span) -> Outcome<ValueId> {
        let parts = every(x.parts().iter().map(|part| self.floats(part)))?;
        let value = parts[0];
        let (from, axes) = (self.ty(value), self.product(&shape.axes)?);
        let mut axes = self.plain(axes, shape.span)?;
        if shape.open {
            axes.splice(
                ..0,
                from.axes[..from.axes.len().saturating_sub(axes.len())]
                    .iter()
                    .copied(),
            );
        }
        let axes = self.distinct(Dimension::of(&axes), shape.span)?.axes();
        let [old, new] = [&from.axes, &axes].map(|axes| self.model.rows_and_columns(axes));
        if old.0 != new.0
            || old.0.is_empty()
            || old.1.len() != new.1.len()
            || self.unsized_among(new.1).is_some()
        {
            let message = format!(
                "cannot rename `{}` to `{}`",
                self.shape(value),
                self.model.show_axes(&axes)
            );
            let rows = old
                .0
                .last()
                .map_or("tokens", |&axis| &self.model[axis].name);
            let help = format!("`as` renames the axes after `{rows}`, one for one");
            return self.fail(Diagnostic::new(span, message).help(help));
        }
        let ty = Type { axes, ..from };
        let value = match parts[..] {
            [_] => self.primitive(&RELABEL, &parts, [self.columns_of(&ty)], ty, span)?,
            _ => self.merge(&parts, ty, span)?,
        };
        if shape.wide {
            self.cast(value, Element::Wide, span)
        } else {
            Ok(value)
        }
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
        let columns = self.columns_of(&ty);
        self.primitive(&MERGE, &parts, [columns], Type { element, ..ty }, span)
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

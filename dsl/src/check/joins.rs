//! Tensors with a joined axis. Each operation on one is done part by part, so the compiler sees
//! only plain tensors, and splits each in its own way.

use super::item::{Item, Operand};
use super::{Checker, Outcome, Reported, every};
use crate::ast::Expr;
use crate::diagnostic::Diagnostic;
use crate::graph::{Math, Reduction};
use crate::limits;
use crate::model::Dimension;
use crate::source::Span;

/// How the parts of a tensor are joined.
#[derive(Clone, PartialEq, Eq, Hash)]
pub enum Nesting {
    Plain,
    Joined(Vec<Nesting>),
}

impl Nesting {
    pub fn of(item: &Item) -> Self {
        match item {
            Item::Joined(parts) => Self::Joined(parts.iter().map(Self::of).collect()),
            _ => Self::Plain,
        }
    }

    pub fn of_axes(axes: &Dimension) -> Self {
        let joined = |parts: Vec<_>| Self::Joined(parts.iter().map(Self::of_axes).collect());
        axes.divide().map_or(Self::Plain, joined)
    }

    /// Joins the next of `parts` in this way.
    pub fn fill(&self, parts: &mut impl Iterator<Item = Item>) -> Item {
        match self {
            Self::Plain => parts.next().expect("there is an item for each part"),
            Self::Joined(inner) => Item::Joined(inner.iter().map(|one| one.fill(parts)).collect()),
        }
    }
}

impl Operand {
    /// Its parts at any depth, or itself if it is not joined.
    pub fn parts(&self) -> Vec<Operand> {
        match &self.item {
            Item::Joined(parts) => parts
                .iter()
                .flat_map(|part| part.clone().at(self.span).parts())
                .collect(),
            _ => vec![self.clone()],
        }
    }
}

impl Checker<'_> {
    /// `a | b`, of axes or of tensors.
    pub(super) fn joined(&mut self, parts: &[Expr], span: Span) -> Outcome<Item> {
        let parts = every(parts.iter().map(|part| self.operand(part)))?;
        if let Item::Axes(_) = parts[0].item {
            let axes = every(parts.iter().map(|part| self.axes(part)))?;
            let axes = self.join_axes(axes, span)?;
            return self.distinct(axes, span).map(Item::Axes);
        }
        if let Some(odd) = parts.iter().find(|part| !part.item.is_tensor()) {
            return self.expected("a tensor", odd);
        }
        if self.differ_in_tokens(&parts) {
            return self.join_tokens(&parts, span).map(Item::Tensor);
        }
        if parts.iter().flat_map(Operand::parts).count() > limits::TERMS {
            return self.error(
                span,
                format!("a tensor has at most {} parts", limits::TERMS),
            );
        }
        Ok(Item::Joined(
            parts.into_iter().map(|part| part.item).collect(),
        ))
    }

    /// The parts of a tensor that is to have these axes.
    pub(super) fn parts_for(&mut self, x: &Operand, axes: &Dimension) -> Outcome<Vec<Operand>> {
        match (x.parts(), axes.count_parts()) {
            (parts, wanted) if parts.len() == wanted => Ok(parts),
            (_, 1) => self.expected_value("a tensor", None, x),
            (_, wanted) => self.expected(&format!("a tensor of {wanted} joined parts"), x),
        }
    }

    /// Runs `operation` for each part of the joined operands. The others go to every part.
    pub(super) fn part_by_part(
        &mut self,
        operands: &[Operand],
        mut operation: impl FnMut(&mut Self, &[Operand]) -> Outcome<Item>,
    ) -> Outcome<Item> {
        let mut joined = operands
            .iter()
            .filter(|operand| matches!(operand.item, Item::Joined(_)));
        let Some(first) = joined.next() else {
            return operation(self, operands);
        };
        let count = first.parts().len();
        if let Some(odd) = joined.find(|other| other.parts().len() != count) {
            let message = format!(
                "cannot combine {count} joined parts with {}",
                odd.parts().len()
            );
            return self.fail(
                Diagnostic::new(odd.span, message).related(first.span, format!("{count} parts")),
            );
        }
        let parts = Vec::from_iter(operands.iter().map(Operand::parts));
        let results = every((0..count).map(|n| {
            let nth = parts
                .iter()
                .map(|parts| parts.get(n).unwrap_or(&parts[0]).clone());
            operation(self, &Vec::from_iter(nth))
        }))?;
        Ok(Nesting::of(&first.item).fill(&mut results.into_iter()))
    }

    /// A reduction over joined axes combines those of the parts.
    pub(super) fn reduce_parts(
        &mut self,
        reduction: Reduction,
        x: &Operand,
        over: &Operand,
        span: Span,
    ) -> Outcome<Item> {
        let axes = self.axes(over)?;
        let reduce = |this: &mut Self, part: &Operand, axes| {
            this.reduce(reduction, part, axes, over.span, span)
                .map(Item::Tensor)
        };
        if !axes.is_joined() {
            let x = std::slice::from_ref(x);
            return self.part_by_part(x, |this, part| reduce(this, &part[0], axes.axes()));
        }
        let parts = self.parts_for(x, &axes)?;
        let results = every(
            parts
                .iter()
                .zip(axes.parts())
                .map(|(part, axes)| reduce(self, part, axes)),
        )?;
        let math = match reduction {
            Reduction::Sum => Math::Add,
            _ => Math::Max,
        };
        self.combine(math, results, span)
    }

    pub(super) fn combine(&mut self, math: Math, items: Vec<Item>, span: Span) -> Outcome<Item> {
        let mut items = items.into_iter();
        let first = items.next().ok_or(Reported)?;
        items.try_fold(first, |a, b| {
            self.math(math, &[a.at(span), b.at(span)], span)
        })
    }
}

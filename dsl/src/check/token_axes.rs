//! The token axes of a dense batch, whose lengths its inputs give: declaring and joining them.

use super::item::{Item, Operand};
use super::{Checker, Outcome, every};
use crate::ast::{AxisItem, Expr, ExprForm, Name};
use crate::diagnostic::Diagnostic;
use crate::fixed::{Literal, Operator};
use crate::graph::{Type, ValueId};
use crate::limits;
use crate::model::{Axis, AxisId, Dimension, Makeup, Tokens};
use crate::presets::Batching;
use crate::primitive::{Operands, Primitive, Reads, Rule, Setting};
use crate::source::Span;

/// The tokens of its operands, one after the other.
static JOIN_TOKENS: Primitive = Primitive {
    name: "join_tokens",
    operands: Operands::List,
    result: Some("joined"),
    reads: Reads::OwnRow,
    effect: None,
    computes: false,
    rule: |_| Rule::default(),
};

impl Checker<'_> {
    /// Whether each axis of the item has no size, or is a product of token axes, or a multiple of one.
    pub(super) fn declares_tokens(&self, item: &AxisItem) -> bool {
        let names_tokens = |side: &Expr| match &side.form {
            ExprForm::Name(name) => matches!(
                self.global(self.frame.file, &name.text),
                Some(Item::Axes(axes)) if self.as_token_axis(&axes).is_some()
            ),
            _ => false,
        };
        let is_tokens = |size: &Option<Expr>| match size.as_ref().map(|size| &size.form) {
            Some(ExprForm::Tuple(sides)) => sides.iter().all(names_tokens),
            Some(ExprForm::Binary(Operator::Multiply, _, side)) => names_tokens(side),
            other => other.is_none(),
        };
        self.batching != Some(Batching::Packed) && item.axes.iter().all(|(_, size)| is_tokens(size))
    }

    pub(super) fn token_axes(&mut self, item: &AxisItem) {
        let is_split = self.shard_hint(&item.hints, "sp").is_some();
        for (name, sides) in &item.axes {
            let axis = self.token_axis(name, sides.as_ref(), is_split);
            self.define(name, axis.map(|axis| Item::Axes(Dimension::of(&[axis]))));
        }
    }

    fn token_axis(&mut self, name: &Name, sides: Option<&Expr>, is_split: bool) -> Outcome<AxisId> {
        let makeup = match sides {
            Some(Expr {
                form: ExprForm::Binary(_, factor, side),
                ..
            }) => self.scaled(factor, side)?,
            Some(sides) => {
                let sides = self.operand(sides)?;
                Makeup::Grid(self.axes(&sides)?.axes())
            }
            None => Makeup::Plain,
        };
        if let Makeup::Grid(sides) = &makeup
            && sides.iter().any(|&side| !self.is_one_dimension(side))
        {
            return self.error(name.span, "the sides of a grid are plain token axes");
        }
        if is_split && self.batching == Some(Batching::Ragged) {
            return self.error(name.span, "an encoder's tokens cannot have `@shard(sp)`");
        }
        let is_declared = |axis: &&Axis| {
            axis.tokens
                .as_ref()
                .is_some_and(|it| !matches!(it.makeup, Makeup::Joined(_)))
        };
        if self.model.axes.iter().filter(is_declared).count() == limits::TOKEN_AXES {
            let message = format!("a model has at most {} token axes", limits::TOKEN_AXES);
            return self.error(name.span, message);
        }
        Ok(self.add_token_axis(name.text.clone(), Tokens { makeup, is_split }, name.span))
    }

    /// `2 * row`.
    fn scaled(&mut self, factor: &Expr, side: &Expr) -> Outcome<Makeup> {
        let base = self.operand(side).and_then(|side| self.one_axis(&side))?;
        match factor.form {
            ExprForm::Literal(Literal::Int(factor @ 2..=64)) if self.is_one_dimension(base) => {
                Ok(Makeup::Scaled(base, factor as usize))
            }
            _ => self.error(
                factor.span,
                "expected a number from 2 to 64, times a plain token axis",
            ),
        }
    }

    fn is_one_dimension(&self, axis: AxisId) -> bool {
        matches!(self.makeup(axis), Some(Makeup::Plain | Makeup::Scaled(..)))
    }

    /// Only plain attention mixes the tokens of several ranks.
    pub fn whole_tokens(&mut self, axis: AxisId, span: Span) -> Outcome<()> {
        let Axis {
            name,
            tokens,
            span: declared,
            ..
        } = &self.model[axis];
        if tokens.as_ref().is_some_and(|it| it.is_split) {
            let error = Diagnostic::new(span, format!("this needs all of `{name}` on one rank"));
            return self.fail(error.related(*declared, "it has `@shard(sp)`"));
        }
        Ok(())
    }

    fn add_token_axis(&mut self, name: String, tokens: Tokens, span: Span) -> AxisId {
        self.model.axes.push(Axis {
            name,
            size: None,
            tokens: Some(tokens),
            span,
        });
        AxisId(self.model.axes.len() - 1)
    }

    /// [`Self::rows`] of a dense batch.
    pub fn sample_rows(&mut self, x: &Operand) -> Outcome<ValueId> {
        let value = self.rows(x)?;
        if self.model.token_axis(&self.ty(value).axes).is_none() {
            let message = format!(
                "expected `batch` and a token axis, found `{}`",
                self.shape(value)
            );
            return self.error(x.span, message);
        }
        Ok(value)
    }

    pub fn makeup(&self, axis: AxisId) -> Option<&Makeup> {
        Some(&self.model[axis].tokens.as_ref()?.makeup)
    }

    fn as_token_axis(&self, axes: &Dimension) -> Option<AxisId> {
        self.model
            .token_axis(&axes.axes())
            .filter(|&axis| *axes == Dimension::of(&[axis]))
    }

    /// `a | b`. Token axes make one longer axis, and any others stay parts.
    pub(super) fn join_axes(&mut self, parts: Vec<Dimension>, span: Span) -> Outcome<Dimension> {
        let tokens = parts.iter().map(|part| self.as_token_axis(part));
        match tokens.collect::<Option<Vec<_>>>() {
            Some(parts) => Ok(Dimension::of(&[self.joined_axis(parts, span)?])),
            None => Ok(Dimension::join(parts)),
        }
    }

    fn joined_axis(&mut self, parts: Vec<AxisId>, span: Span) -> Outcome<AxisId> {
        let model = &self.model;
        let is_split = |part: &AxisId| model[*part].tokens.iter().any(|tokens| tokens.is_split);
        if let Some(odd) = parts
            .iter()
            .find(|part| is_split(part) != is_split(&parts[0]))
        {
            let error =
                Diagnostic::new(span, "of joined token axes, all or none have `@shard(sp)`");
            let error = error.related(model[parts[0]].span, "one is declared here");
            return self.fail(error.related(model[*odd].span, "and another here"));
        }
        if parts
            .iter()
            .any(|&part| matches!(self.makeup(part), Some(Makeup::Joined(_))))
        {
            return self.error(span, "token axes are joined all at once, as in `a | b | c`");
        }
        let name = Vec::from_iter(parts.iter().map(|&part| model[part].name.as_str())).join(" | ");
        let tokens = Tokens {
            is_split: is_split(&parts[0]),
            makeup: Makeup::Joined(parts),
        };
        let known = model
            .axes
            .iter()
            .position(|axis| axis.tokens.as_ref() == Some(&tokens));
        Ok(known.map_or_else(|| self.add_token_axis(name, tokens, span), AxisId))
    }

    /// Whether `|` joins these tensors along their tokens.
    pub(super) fn differ_in_tokens(&self, parts: &[Operand]) -> bool {
        let tokens = |part: &Operand| match part.item {
            Item::Tensor(value) => self.model.token_axis(&self.ty(value).axes),
            _ => None,
        };
        let all: Option<Vec<_>> = parts.iter().map(tokens).collect();
        all.is_some_and(|all| all.iter().any(|&axis| axis != all[0]))
    }

    pub(super) fn join_tokens(&mut self, parts: &[Operand], span: Span) -> Outcome<ValueId> {
        let values = every(parts.iter().map(|part| self.floats(part)))?;
        let types = Vec::from_iter(values.iter().map(|&value| self.ty(value)));
        let tokens = Vec::from_iter(
            types
                .iter()
                .filter_map(|ty| self.model.token_axis(&ty.axes)),
        );
        every((1..parts.len()).map(|n| {
            let wanted = self.with_tokens(&types[0].axes, tokens[n]);
            self.expect_axes(values[n], &wanted, parts[n].span)
        }))?;
        let (values, element) = self.alike(&values, span)?;
        let joined = self.joined_axis(tokens, span)?;
        let axes = self.with_tokens(&types[0].axes, joined);
        self.primitive(
            &JOIN_TOKENS,
            &values,
            [Setting::Axis(joined)],
            Type { element, axes },
            span,
        )
    }

    /// The parts of a value's token axis, if that is joined.
    pub(super) fn token_parts(&self, value: ValueId) -> Option<Vec<AxisId>> {
        match self.makeup(self.model.token_axis(&self.ty(value).axes)?)? {
            Makeup::Joined(parts) => Some(parts.clone()),
            _ => None,
        }
    }

    pub(super) fn part_tokens(
        &mut self,
        whole: ValueId,
        parts: &[AxisId],
        span: Span,
    ) -> Outcome<Vec<Item>> {
        let ty = self.ty(whole);
        let joined = self.model.token_axis(&ty.axes).expect("it has parts");
        every(parts.iter().enumerate().map(|(n, &part)| {
            let ty = Type {
                axes: self.with_tokens(&ty.axes, part),
                ..ty
            };
            self.pick(whole, (joined, n), ty, span).map(Item::Tensor)
        }))
    }

    pub fn with_tokens(&self, axes: &[AxisId], tokens: AxisId) -> Vec<AxisId> {
        let swap = |&axis: &AxisId| {
            if self.model[axis].tokens.is_some() {
                tokens
            } else {
                axis
            }
        };
        axes.iter().map(swap).collect()
    }
}

//! The built-in functions of fixed values.

use super::builtins::Function;
use super::item::{Item, Operand};
use super::{Checker, Outcome, Reported};
use crate::fixed::{Fixed, Kind, Operator, Term};
use crate::graph::Math;
use crate::model::Dimension;

pub(super) static FUNCTIONS: [Function; 5] = [
    Function {
        name: "size",
        required: &["axis"],
        optional: &[],
        check: |cx, given| cx.size(&given["axis"]),
    },
    Function {
        name: "len",
        required: &["list"],
        optional: &[],
        check: |cx, given| cx.length(&given["list"]),
    },
    Function {
        name: "contains",
        required: &["list", "item"],
        optional: &[],
        check: |cx, given| cx.contains(&given["list"], &given["item"]),
    },
    Function {
        name: "int",
        required: &["number"],
        optional: &[],
        check: |cx, given| cx.truncate(&given["number"]),
    },
    Function {
        name: "float",
        required: &["number"],
        optional: &[],
        check: |cx, given| cx.fixed(&given["number"], &Kind::Float).map(Item::Fixed),
    },
];

impl Checker<'_> {
    fn size(&mut self, operand: &Operand) -> Outcome<Item> {
        let (axes, span) = (self.axes(operand)?, operand.span);
        if let Some(tokens) = self
            .model
            .token_axis(&axes.axes())
            .filter(|_| !axes.is_joined())
        {
            let (count, mut others) = (self.token_count(tokens, span)?, axes.axes());
            others.retain(|&axis| axis != tokens);
            if others.is_empty() {
                return Ok(count);
            }
            let others = self.size(&Item::Axes(Dimension::of(&others)).at(span))?;
            return self.combine(Math::Multiply, vec![count, others], span);
        }
        if let Some(name) = self.unsized_among(&axes.axes()) {
            return self.error(operand.span, format!("`{name}` has no fixed size"));
        }
        let binary = |operator| move |a, b| Fixed::new(Kind::Int, Term::Binary(operator), [a, b]);
        let sizes = axes.parts().into_iter().filter_map(|part| {
            let sizes = part
                .into_iter()
                .map(|axis| Fixed::new(Kind::Int, Term::Size(axis), []));
            sizes.reduce(binary(Operator::Multiply))
        });
        self.bounded(
            sizes.reduce(binary(Operator::Add)).ok_or(Reported)?,
            operand.span,
        )
    }

    fn length(&mut self, list: &Operand) -> Outcome<Item> {
        match &list.item {
            Item::Fixed(fixed) if matches!(fixed.required().kind, Kind::List(_)) => self.bounded(
                Fixed::new(Kind::Int, Term::Length, [fixed.required()]),
                list.span,
            ),
            _ => self.expected("a list from the config", list),
        }
    }

    fn contains(&mut self, list: &Operand, item: &Operand) -> Outcome<Item> {
        match &list.item {
            Item::Fixed(fixed) if let Kind::List(kind) = fixed.required().kind => {
                let operands = [fixed.required(), self.fixed(item, &kind)?];
                self.bounded(Fixed::new(Kind::Bool, Term::Contains, operands), list.span)
            }
            _ => self.expected("a list from the config", list),
        }
    }

    fn truncate(&mut self, number: &Operand) -> Outcome<Item> {
        let int = match &number.item {
            Item::Fixed(fixed) if let Some(int) = fixed.convert(&Kind::Int) => int,
            _ => Fixed::new(Kind::Int, Term::ToInt, [self.fixed(number, &Kind::Float)?]),
        };
        self.bounded(int, number.span)
    }
}

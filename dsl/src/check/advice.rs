//! The errors for a thing of the wrong sort or shape, with what its author probably meant.

use super::item::{Item, Operand};
use super::{Checker, Outcome, Reported};
use crate::ast::Name;
use crate::diagnostic::Diagnostic;
use crate::fixed::Literal;
use crate::fixed::{Fixed, Kind, Operator, Term};
use crate::graph::Element;
use crate::model::AxisId;
use crate::source::Span;

impl Checker<'_> {
    pub fn expected<T>(&mut self, what: &str, found: &Operand) -> Outcome<T> {
        self.advise(what, found, None)
    }

    fn advise<T>(&mut self, what: &str, found: &Operand, help: Option<String>) -> Outcome<T> {
        if found.item == Item::Failed {
            return Err(Reported);
        }
        let message = format!("expected {what}, found {}", self.describe(&found.item));
        self.fail(
            help.into_iter()
                .fold(Diagnostic::new(found.span, message), Diagnostic::help),
        )
    }

    /// For a place that takes a fixed value of this kind, or else a tensor.
    pub(super) fn expected_value<T>(
        &mut self,
        what: &str,
        kind: Option<&Kind>,
        found: &Operand,
    ) -> Outcome<T> {
        let kind = match kind {
            Some(Kind::Optional(inner)) => Some(&**inner),
            other => other,
        };
        let help = match (&found.item, kind) {
            (Item::Axes(axes), Some(Kind::Int | Kind::Float))
                if let [axis] = axes.axes()[..]
                    && self.model[axis].size.is_some() =>
            {
                &format!("its size is `size({})`", self.model[axis].name)
            }
            (
                Item::Fixed(Fixed {
                    kind: Kind::Float, ..
                }),
                Some(Kind::Int),
            ) => "`int(..)` rounds a float towards zero",
            (
                Item::Fixed(Fixed {
                    kind: Kind::Int | Kind::Float,
                    ..
                }),
                Some(Kind::Bool),
            ) => "compare it, as in `n != 0`",
            (Item::Tensor(_), Some(Kind::Bool)) => {
                "`if` chooses by the config; to choose by a tensor, use `where(condition, a, b)`"
            }
            (Item::Tensor(ids), None) if self.ty(*ids).element == Element::TokenId => {
                "only an `Embedding` reads ids; `positions(ids, offset: n)` shifts positions"
            }
            (Item::Joined(_), None) => "take it apart with `let a, b = ..`",
            (Item::Layer(_) | Item::Either(..), _) => "call it on its input",
            (Item::Nothing, _) => "a body gives a value only if it ends in an expression",
            (_, Some(Kind::Rope)) => "declare `rope: Rope` in the config, and pass that",
            _ => return self.expected(what, found),
        };
        self.advise(what, found, Some(help.to_owned()))
    }

    /// Whoever writes `1 / n` for a float means the ratio, and would silently get 0.
    pub(super) fn check_ratio(
        &mut self,
        value: &Fixed,
        converted: &Fixed,
        span: Span,
    ) -> Outcome<()> {
        let truncates = value.kind == Kind::Int && value.term == Term::Binary(Operator::Divide);
        match value.operands.first().map(|dividend| &dividend.term) {
            Some(Term::Literal(Literal::Int(dividend)))
                if truncates && converted.required().kind == Kind::Float =>
            {
                let error = Diagnostic::new(
                    span,
                    "`/` on two ints truncates, but a float is needed here",
                );
                self.fail(error.help(format!("for the ratio, write `{dividend}.0 / ..`")))
            }
            _ => Ok(()),
        }
    }

    pub(super) fn expected_axis<T>(&mut self, found: &Operand) -> Outcome<T> {
        let help = match &found.item {
            Item::Fixed(size) if size.kind == Kind::Int => {
                let sized = self
                    .model
                    .axes
                    .iter()
                    .find(|axis| axis.size.as_ref() == Some(size));
                Some(match sized {
                    Some(axis) => format!("did you mean `{}`, the axis of this size?", axis.name),
                    None if matches!(size.term, Term::Literal(_)) => {
                        "axes go by name, not by place or size; `axis name = size` declares one"
                            .to_owned()
                    }
                    None if matches!(size.term, Term::Setting(_)) => {
                        "a block takes its sizes as axes: `block Name[width](..)`".to_owned()
                    }
                    None => format!(
                        "axes go by name: declare one with `axis name = {}`",
                        size.show(&self.model)
                    ),
                })
            }
            _ => None,
        };
        self.advise("an axis", found, help)
    }

    pub(super) fn expected_block<T>(&mut self, found: &Operand) -> Outcome<T> {
        let help = "a function has no weights, so call it without declaring a layer";
        let help = self.is_function(&found.item).then(|| help.to_owned());
        self.advise("a block", found, help)
    }

    pub(super) fn uncallable(&self, callee: &Operand, name: &Name) -> Diagnostic {
        let text = &name.text;
        let mut namesakes = self
            .frame
            .bindings
            .iter()
            .filter(|(bound, _)| bound == text);
        let hides_layer =
            namesakes.any(|(_, item)| matches!(item, Item::Layer(_) | Item::Either(..)));
        let hides_function = self
            .global(self.frame.file, text)
            .is_some_and(|item| self.is_function(&item));
        let message = format!(
            "cannot call `{text}`, which is {}",
            self.describe(&callee.item)
        );
        Diagnostic::new(callee.span, message).help(match &callee.item {
            _ if hides_layer => "it hides the layer of this name, so rename it",
            _ if hides_function => "it hides the function of this name, so rename it",
            Item::Definition(..) | Item::Builtin(_) => "declare a `layer` of it, and call that",
            Item::Layers(_) => "loop over it with `for`",
            Item::Weight(..) => "`x * w` scales by a weight, and `linear(x, w)` is a matmul with it",
            Item::Fixed(fixed) => match fixed.required().kind {
                Kind::Rope => "write `rotate(x, rope)`",
                Kind::Text => "only a key of a type such as `\"silu\" | \"gelu\"` names a function; a block takes one as `fn`",
                _ => NEW_STATEMENT,
            },
            _ => NEW_STATEMENT,
        })
    }

    pub fn mismatch(
        &self,
        span: Span,
        shown: &str,
        wanted: &[AxisId],
        found: &[AxisId],
    ) -> Diagnostic {
        let has = self.model.show_axes(found);
        let error = Diagnostic::new(span, format!("expected the axes `{shown}`, found `{has}`"));
        self.explain_axes(error.label(format!("this is `{has}`")), wanted, found)
    }

    /// Says why axes that look alike differ: they share only a name, or only a size.
    pub(super) fn explain_axes(
        &self,
        error: Diagnostic,
        wanted: &[AxisId],
        found: &[AxisId],
    ) -> Diagnostic {
        let model = &self.model;
        let mut pairs = wanted
            .iter()
            .flat_map(|&a| found.iter().map(move |&b| (a, b)));
        if let Some((a, b)) = pairs.find(|&(a, b)| a != b && model[a].name == model[b].name) {
            return error
                .related(model[a].span, "one axis of this name")
                .related(model[b].span, "another")
                .help("declare the axis once, and import it");
        }
        let pairs = || wanted.iter().zip(found);
        let is_renamed = wanted.len() == found.len()
            && pairs().all(|(&a, &b)| {
                a == b || model[a].size.is_some() && model[a].size == model[b].size
            });
        match pairs().find(|(a, b)| a != b) {
            Some((&a, &b)) if is_renamed && !found.contains(&a) => error.help(format!(
                "`{}` and `{}` have one size but are different axes; `as {}` renames them",
                model[a].name,
                model[b].name,
                model.show_axes(wanted)
            )),
            _ => error,
        }
    }
}

const NEW_STATEMENT: &str = "if the parenthesis starts a new statement, put `;` before it";

//! Calling a config key, such as `hidden_act(x)`, which runs the function that its string names.
//!
//! The choice is a `where` and not an `if`, so that the function fuses with its neighbours.

use super::calls::Argument;
use super::item::{Item, Operand};
use super::{Checker, Outcome, Reported, every};
use crate::ast::Name;
use crate::diagnostic::Diagnostic;
use crate::fixed::Literal;
use crate::fixed::{Fixed, Kind, Operator, Term};
use crate::graph::{Math, Op};
use crate::model::Key;
use crate::source::Span;

impl Checker<'_> {
    /// The key that a value is, if that holds one of a list of strings.
    pub(super) fn choosing_key(&self, value: &Fixed) -> Option<&Key> {
        match (&value.term, &value.kind) {
            (&Term::Key(n), Kind::Text) => {
                Some(&self.model.keys[n]).filter(|key| !key.choices.is_empty())
            }
            _ => None,
        }
    }

    pub(super) fn call_chosen(
        &mut self,
        value: &Fixed,
        callee: &Name,
        arguments: &[Argument],
        span: Span,
    ) -> Outcome<Item> {
        let key = self.choosing_key(value).ok_or(Reported)?;
        let (choices, declared) = (key.choices.clone(), key.span);
        let mut results = every(choices.iter().map(|choice| {
            let name = Name {
                text: choice.clone(),
                span: callee.span,
            };
            self.call_choice(&name, declared, arguments, span)
        }))?;
        let last = results.pop().ok_or(Reported)?;
        let mut others = choices.into_iter().zip(results).rev();
        others.try_fold(last, |otherwise, (choice, result)| {
            let equal = Term::Binary(Operator::Equal);
            let holds = Fixed::new(
                Kind::Bool,
                equal,
                [value.clone(), Literal::Text(choice).into()],
            );
            let [one, zero] = [1.0, 0.0].map(|number| Literal::Float(number).into());
            let chosen = Item::Fixed(Fixed::new(Kind::Float, Term::If, [holds, one, zero]));
            let operands = [chosen, result, otherwise].map(|item| item.at(span));
            self.inline(span, &callee.text, |this| {
                this.math(Math::Where, &operands, span)
            })
        })
    }

    /// The function is looked up where the key is `declared`.
    fn call_choice(
        &mut self,
        name: &Name,
        declared: Span,
        arguments: &[Argument],
        span: Span,
    ) -> Outcome<Item> {
        let text = &name.text;
        let listed = |message: String| {
            Diagnostic::new(name.span, message)
                .related(declared, format!("this key may be {text:?}"))
        };
        let item = match self.global(declared.file, text) {
            Some(item @ (Item::Definition(..) | Item::Builtin(_))) if self.is_function(&item) => {
                item
            }
            _ => {
                let error = listed(format!(
                    "there is no function `{text}` for this key to choose"
                ));
                return self
                    .fail(error.help(format!("define `fn {text}(x) {{ .. }}` in the key's file")));
            }
        };
        let start = self.draft.statements.len();
        let result = self.apply(
            Operand {
                item,
                span: name.span,
            },
            name,
            arguments.to_vec(),
            span,
        )?;
        let mut added = self.draft.statements[start..].iter();
        if !added.all(|added| matches!(added.op, Op::Scalar(_) | Op::Weight(_) | Op::Math(_))) {
            let error = listed(format!(
                "a key chooses only pointwise functions, and `{text}` is not one"
            ));
            return self.fail(error.help("choose with `if`"));
        }
        Ok(result)
    }
}

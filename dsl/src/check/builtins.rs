//! The built-in names.

use std::ops::Index;

use super::calls::Argument;
use super::item::{Item, Operand};
use super::{Checker, Outcome, fixed_functions, maths};
use crate::ast::Name;
use crate::fixed::{Fixed, Kind, Literal, Term};
use crate::graph::{Math, Op, Type, ValueId};
use crate::model::{AxisId, Dimension};
use crate::primitive::{Call, Primitive, Setting};
use crate::source::Span;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Builtin {
    Linear,
    Embedding,
    CausalConv,
    Conv2d,
    Schedule,
    Output,
    Math(Math),
    Function(&'static Function),
}

/// A function that the language cannot define in its own terms.
#[derive(Debug)]
pub struct Function {
    pub name: &'static str,
    pub required: &'static [&'static str],
    pub optional: &'static [&'static str],
    /// Checks the axes of the arguments, and appends the operations.
    pub check: fn(&mut Checker, &Arguments) -> Outcome<Item>,
}

impl PartialEq for Function {
    fn eq(&self, other: &Self) -> bool {
        self.name == other.name
    }
}

/// Those of one call. A required one is `arguments["name"]`.
pub struct Arguments {
    given: Vec<(&'static str, Option<Operand>)>,
    /// Of the call.
    pub span: Span,
}

impl Arguments {
    pub fn get(&self, name: &str) -> Option<&Operand> {
        let found = self.given.iter().find(|(known, _)| *known == name);
        found
            .expect("a function names its own parameters")
            .1
            .as_ref()
    }
}

impl Index<&str> for Arguments {
    type Output = Operand;

    fn index(&self, name: &str) -> &Operand {
        self.get(name).expect("it is required")
    }
}

impl Builtin {
    pub fn is_layer(self) -> bool {
        matches!(
            self,
            Self::Linear | Self::Embedding | Self::CausalConv | Self::Conv2d
        )
    }
}

impl Checker<'_> {
    pub(super) fn builtins(&self) -> Vec<(String, Item)> {
        let none = Fixed::new(Kind::Optional(Box::new(Kind::Int)), Term::Absent, []);
        let named = [
            ("Linear", Item::Builtin(Builtin::Linear)),
            ("Embedding", Item::Builtin(Builtin::Embedding)),
            ("CausalConv", Item::Builtin(Builtin::CausalConv)),
            ("Conv2d", Item::Builtin(Builtin::Conv2d)),
            ("output", Item::Builtin(Builtin::Output)),
            ("schedule", Item::Builtin(Builtin::Schedule)),
            ("tokens", Item::Axes(Dimension::of(&[AxisId::TOKENS]))),
            ("inf", Item::Fixed(Literal::Float(f64::INFINITY).into())),
            ("none", Item::Fixed(none)),
        ];
        let functions = [
            self.primitives,
            &maths::FUNCTIONS,
            &fixed_functions::FUNCTIONS,
        ]
        .into_iter()
        .flatten();
        let functions = functions.map(|it| (it.name, Item::Builtin(Builtin::Function(it))));
        let maths = Math::FUNCTIONS.map(|math| (math.name(), Item::Builtin(Builtin::Math(math))));
        let named = named.into_iter().chain(functions);
        named
            .map(|(name, item)| (name.to_owned(), item))
            .chain(maths)
            .collect()
    }

    pub(super) fn builtin(&self, name: &str) -> Option<Item> {
        let found = self.builtins().into_iter().find(|(known, _)| known == name);
        found.map(|(_, item)| item)
    }

    pub(super) fn call_function(
        &mut self,
        function: &Function,
        name: &Name,
        arguments: Vec<Argument>,
        span: Span,
    ) -> Outcome<Item> {
        let parameters = [function.required, function.optional].concat();
        let matched =
            self.match_arguments(name, &parameters, function.required.len(), arguments, span)?;
        let given = parameters.into_iter().zip(matched).collect();
        (function.check)(self, &Arguments { given, span })
    }

    /// Appends a call of a primitive.
    pub fn primitive(
        &mut self,
        primitive: &'static Primitive,
        operands: &[ValueId],
        settings: impl Into<Vec<Setting>>,
        ty: Type,
        span: Span,
    ) -> Outcome<ValueId> {
        let call = Call {
            primitive,
            settings: settings.into(),
        };
        self.operation(Op::Primitive(call), operands, ty, span)
    }

    /// A setting that has a `default`, or else is required.
    pub fn setting(
        &mut self,
        arguments: &Arguments,
        name: &'static str,
        kind: Kind,
        default: Option<Literal>,
    ) -> Outcome<Setting> {
        let value = arguments
            .get(name)
            .map(|given| self.fixed(given, &kind))
            .transpose()?;
        Ok(Setting::Value(name, value.or(default.map(Fixed::from))))
    }

    /// A setting that may be left out, or be `none`.
    pub fn optional_setting(
        &mut self,
        arguments: &Arguments,
        name: &'static str,
        kind: Kind,
    ) -> Outcome<Setting> {
        self.setting(arguments, name, Kind::Optional(Box::new(kind)), None)
    }
}

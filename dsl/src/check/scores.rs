//! An attention's score function. It is checked and fused as any maths is, on values that stand for all pairs of a
//! query and a key. The runtime then hands those kernels to the attention, and never runs them by themselves.

use std::collections::HashMap;

use super::calls::Argument;
use super::{Checker, Item, Operand, Outcome};
use crate::ast::Name;
use crate::diagnostic::Diagnostic;
use crate::fixed::{Fixed, Literal};
use crate::graph::{Element, Op, Statement, Type, ValueId};
use crate::maths::Math;
use crate::model::{Axis, AxisId, Contents, FieldId};
use crate::primitive::{Operands, Primitive, Reads, Rule, Setting};

const PARAMETERS: [&str; 3] = ["score", "query", "key"];

/// One of those parameters, for these queries.
static SCORE_ARGUMENT: Primitive = Primitive {
    name: "score_argument",
    operands: Operands::Named(&["q"]),
    result: Some("argument"),
    reads: Reads::EveryRow,
    effect: None,
    computes: false,
    rule: |shapes| Rule::needing_whole(shapes.of("q").last().copied()),
};

/// The one primitive that scores may pass through.
pub static LOOKUP: Primitive = Primitive {
    name: "lookup",
    operands: Operands::Named(&["table", "index"]),
    result: Some("found"),
    reads: Reads::OwnRow,
    effect: None,
    computes: true,
    rule: |shapes| Rule::needing_whole(shapes.named_axes()),
};

impl Checker<'_> {
    /// `function` is an `fn`, or a layer of a block, which may have weights.
    /// Also says whether it only adds a bias that is linear in the key's position, as ALiBi does.
    pub fn score(&mut self, function: &Operand, q: ValueId) -> Outcome<(ValueId, bool)> {
        let (span, start) = (function.span, self.draft.statements.len());
        let (mut axes, keys) = (self.ty(q).axes, self.key_axis());
        *axes.last_mut().expect("a row has an axis") = keys;
        let ty = Type {
            element: Element::Wide,
            axes,
        };
        let (mut arguments, mut forms) = (Vec::new(), HashMap::new());
        for (index, name) in (0..).zip(PARAMETERS) {
            let settings = [
                Setting::Axis(keys),
                Setting::Value("index", Some(Literal::Int(index).into())),
            ];
            let value = self.primitive(&SCORE_ARGUMENT, &[q], settings, ty.clone(), span)?;
            self.model.values[value.0].name = Some(name.into());
            arguments.push(Item::Tensor(value).at(span));
            forms.insert(
                value,
                [Form::Biased, Form::Constant, Form::Linear][index as usize],
            );
        }
        let result = match &function.item {
            Item::Layer(layer)
                if let Contents::Block { block, .. } =
                    self.model[FieldId(layer.owner, layer.field)].contents
                    && self.definitions[self.instances[block.0].definition]
                        .inputs
                        .len()
                        == PARAMETERS.len() =>
            {
                self.mark_used(layer);
                self.run_block(block, &layer.place, &arguments, span)?
            }
            item if self.is_function(item) => {
                let arguments = arguments
                    .into_iter()
                    .map(|value| Argument { label: None, value })
                    .collect();
                self.apply(
                    function.clone(),
                    &Name {
                        text: "score".into(),
                        span,
                    },
                    arguments,
                    span,
                )?
            }
            _ => {
                return self.expected(
                    "a function or a layer that takes `(score, query, key)`",
                    function,
                );
            }
        };
        let added = self.draft.statements[start + PARAMETERS.len()..]
            .iter()
            .flat_map(Statement::walk);
        if let Some(place) = added
            .filter(|it| !self.suits_scores(it, keys))
            .map(|it| it.origin.span)
            .next()
        {
            let error = Diagnostic::new(
                place,
                "scores pass only through pointwise maths and `lookup`",
            );
            return self.fail(error.related(span, "this is the score function"));
        }
        let result = self.floats(&result.at(span))?;
        classify(
            &self.draft.statements[start + PARAMETERS.len()..],
            &mut forms,
        );
        self.expect_axes(result, &ty.axes, span)
            .map(|()| (result, forms.get(&result) == Some(&Form::Biased)))
    }

    /// Whether it can run inside attention, or else beforehand and for every token alike.
    fn suits_scores(&self, statement: &Statement, keys: AxisId) -> bool {
        let has = |axis, value: &ValueId| self.ty(*value).axes.contains(&axis);
        let values = || statement.inputs.iter().chain(&statement.outputs);
        if !values().any(|value| has(keys, value)) {
            return values().all(|value| self.unsized_among(&self.ty(*value).axes).is_none());
        }
        match &statement.op {
            Op::Math(_) | Op::If(_) => true,
            op => op.as_call(&LOOKUP).is_some() && !has(keys, &statement.inputs[0]),
        }
    }

    /// Its length is not known, and no tensor is ever stored with it.
    fn key_axis(&mut self) -> AxisId {
        *self.model.key_axis.get_or_insert_with(|| {
            let size = Some(Fixed::from(Literal::Int(1)));
            self.model.axes.push(Axis {
                name: "keys".into(),
                size,
                tokens: None,
                span: Default::default(),
            });
            AxisId(self.model.axes.len() - 1)
        })
    }
}

/// How a value depends on the score and on the key's position.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Form {
    Constant,
    Linear,
    /// The score, plus something linear.
    Biased,
    Other,
}

/// Adds the statements' results to `forms`, where a value that is absent is constant.
fn classify(statements: &[Statement], forms: &mut HashMap<ValueId, Form>) {
    use Form::*;
    for statement in statements {
        statement
            .bodies
            .iter()
            .for_each(|body| classify(&body.statements, forms));
        let of = |value: &ValueId| forms.get(value).copied().unwrap_or(Constant);
        let inputs = Vec::from_iter(statement.inputs.iter().map(of));
        let form = |index: usize| match (&statement.op, &inputs[..]) {
            (Op::If(_), _) => match [0, 1].map(|arm| of(&statement.bodies[arm].results[index])) {
                [a, b] if a == b || a.max(b) <= Linear => a.max(b),
                _ => Other,
            },
            (Op::Math(Math::Add), &[a, b]) if a.min(b) <= Linear => a.max(b),
            (Op::Math(Math::Subtract), &[a, b]) if b <= Linear => a.max(b),
            (Op::Math(Math::Multiply), [Constant, Linear] | [Linear, Constant])
            | (Op::Math(Math::Divide), [Linear, Constant])
            | (Op::Math(Math::Negate), [Linear]) => Linear,
            (Op::Math(Math::Cast), &[a]) => a,
            _ if inputs.iter().all(|&form| form == Constant) => Constant,
            _ => Other,
        };
        let outputs = Vec::from_iter(
            statement
                .outputs
                .iter()
                .enumerate()
                .map(|(index, &value)| (value, form(index))),
        );
        forms.extend(outputs);
    }
}

//! Expressions, and arithmetic on fixed values.

use super::item::{Item, Layer, Operand};
use super::names::Sought;
use super::{Checker, Outcome, every};
use crate::ast::{Expr, ExprForm};
use crate::diagnostic::Diagnostic;
use crate::fixed::Literal;
use crate::fixed::{Fixed, Kind, Operator, Term};
use crate::graph::{Element, Math};
use crate::limits;
use crate::model::{Dimension, Step};
use crate::source::Span;

impl Checker<'_> {
    pub(super) fn operand(&mut self, expr: &Expr) -> Outcome<Operand> {
        Ok(self.evaluate(expr)?.at(expr.span))
    }

    pub(super) fn evaluate(&mut self, expr: &Expr) -> Outcome<Item> {
        let span = expr.span;
        self.spend(1, span)?;
        match &expr.form {
            ExprForm::Literal(literal) => Ok(Item::Fixed(literal.clone().into())),
            ExprForm::Name(name) => self.lookup(name, Sought::Value),
            ExprForm::Tuple(items) => self.tuple(items, span),
            ExprForm::List(items) => self.list(items, span),
            ExprForm::Join(parts) => self.joined(parts, span),
            ExprForm::Subscript(list, index) => self.subscript(list, index, span),
            ExprForm::Call(callee, arguments) => self.call(callee, arguments, span),
            ExprForm::Hinted(hints, inner) => self.hinted(hints, |this| this.evaluate(inner)),
            ExprForm::Negate(inner) => {
                let inner = self.operand(inner)?;
                self.math(Math::Negate, &[inner], span)
            }
            ExprForm::Not(inner) => {
                let inner = self.condition(inner)?;
                self.bounded(inner.not(), span)
            }
            ExprForm::Binary(operator @ (Operator::And | Operator::Or), left, right) => {
                let left = self.condition(left);
                match left.as_ref().ok().and_then(Fixed::as_bool) {
                    Some(holds) if holds == (*operator == Operator::Or) => left.map(Item::Fixed),
                    Some(_) => self.condition(right).map(Item::Fixed),
                    None => {
                        let right = self.condition(right);
                        self.bounded(
                            Fixed::new(Kind::Bool, Term::Binary(*operator), [left?, right?]),
                            span,
                        )
                    }
                }
            }
            ExprForm::Binary(operator, left, right) => {
                let (left, right) = (self.operand(left), self.operand(right));
                self.binary(*operator, left?, right?, span)
            }
            ExprForm::Widen(inner) => {
                let start = self.draft.statements.len();
                let inner = self.operand(inner)?;
                self.widen_product(start, &inner);
                self.part_by_part(&[inner], |this, part| {
                    let value = this.floats(&part[0])?;
                    this.cast(value, Element::Wide, span).map(Item::Tensor)
                })
            }
            ExprForm::Relabel(inner, shape) => {
                let inner = self.operand(inner)?;
                self.relabel(&inner, shape, span).map(Item::Tensor)
            }
            ExprForm::If(test, then, otherwise) => {
                let arm = |this: &mut Self, n: usize| {
                    [Some(then), otherwise.as_ref()][n]
                        .map_or(Ok(Item::Nothing), |arm| this.inner_body(arm))
                };
                let condition = self.condition(test);
                // A function that is given `none` must not check the arm that would use it.
                if let Some(holds) = condition.as_ref().ok().and_then(Fixed::as_bool) {
                    // The other arm may be what gives an enclosing body its effect.
                    self.frame.assigned.push(0);
                    return self.descend(span, |this| arm(this, usize::from(!holds)));
                }
                // The arms are checked even if the condition is wrong.
                let assumed = condition.clone().unwrap_or(Literal::Bool(true).into());
                let value = self.branch(
                    assumed,
                    Span {
                        end: test.span.end.max(span.start),
                        ..span
                    },
                    arm,
                );
                condition.and(value)
            }
        }
    }

    /// It has the first kind that holds all its items.
    fn list(&mut self, items: &[Expr], span: Span) -> Outcome<Item> {
        let items = every(items.iter().map(|item| self.operand(item)))?;
        if items.is_empty() {
            return self.error(span, "only the default of a list key can be empty");
        }
        let holds_all = |kind: &Kind| {
            items
                .iter()
                .all(|it| matches!(&it.item, Item::Fixed(fixed) if fixed.convert(kind).is_some()))
        };
        let kind = [Kind::Int, Kind::Float, Kind::Bool, Kind::Text]
            .into_iter()
            .find(holds_all)
            .unwrap_or(Kind::Float);
        let items = every(items.iter().map(|item| self.fixed(item, &kind)))?;
        self.bounded(
            Fixed::new(Kind::List(Box::new(kind)), Term::List, items),
            span,
        )
    }

    /// A tuple of axes is their product.
    fn tuple(&mut self, items: &[Expr], span: Span) -> Outcome<Item> {
        let items = every(items.iter().map(|item| self.operand(item)))?;
        if items.len() > limits::TERMS {
            return self.error(
                span,
                format!("a tuple has at most {} values", limits::TERMS),
            );
        }
        if let Some(inner) = items
            .iter()
            .find(|inner| matches!(inner.item, Item::Tuple(_) | Item::Nothing))
        {
            return self.expected("one value", inner);
        }
        if items
            .iter()
            .all(|factor| matches!(factor.item, Item::Axes(_)))
        {
            let axes = every(items.iter().map(|factor| self.axes(factor)))?;
            return self
                .distinct(Dimension::product(axes), span)
                .map(Item::Axes);
        }
        Ok(Item::Tuple(
            items.into_iter().map(|operand| operand.item).collect(),
        ))
    }

    fn subscript(&mut self, list: &Expr, index: &Expr, span: Span) -> Outcome<Item> {
        let list = self.operand(list)?;
        match &list.item {
            Item::Layers(layers) => {
                let place = layers
                    .place
                    .then(Step::Item(self.evaluate_fixed(index, &Kind::Int)?));
                Ok(Item::Layer(Layer {
                    place,
                    ..layers.clone()
                }))
            }
            Item::Fixed(fixed) if let Kind::List(kind) = fixed.required().kind => {
                let operands = [fixed.required(), self.evaluate_fixed(index, &Kind::Int)?];
                self.bounded(Fixed::new(*kind, Term::Item, operands), span)
            }
            Item::Definition(n, _) => {
                let axes = if let ExprForm::Tuple(axes) = &index.form {
                    axes
                } else {
                    std::slice::from_ref(index)
                };
                let axes = every(
                    axes.iter()
                        .map(|axis| self.operand(axis).and_then(|axis| self.axes(&axis))),
                )?;
                Ok(Item::Definition(*n, axes))
            }
            item if item.is_tensor() => {
                let error = Diagnostic::new(span, "a tensor cannot be indexed");
                self.fail(
                    error
                        .help("write `lookup(x, axis, index)`; or give it a joined axis, and write `let a, b = ..`"),
                )
            }
            _ => self.expected("a list", &list),
        }
    }

    fn binary(
        &mut self,
        operator: Operator,
        left: Operand,
        right: Operand,
        span: Span,
    ) -> Outcome<Item> {
        if left.item.is_tensor() || right.item.is_tensor() {
            let (math, operands) = match operator {
                Operator::Add => (Math::Add, [left, right]),
                Operator::Subtract => (Math::Subtract, [left, right]),
                Operator::Multiply => (Math::Multiply, [left, right]),
                Operator::Divide => (Math::Divide, [left, right]),
                Operator::Less => (Math::Less, [left, right]),
                Operator::LessOrEqual => (Math::LessOrEqual, [left, right]),
                Operator::Greater => (Math::Less, [right, left]),
                Operator::GreaterOrEqual => (Math::LessOrEqual, [right, left]),
                _ => return self.composite(operator, left, right, span),
            };
            return self.math(math, &operands, span);
        }
        if let (Item::Axes(_), Item::Axes(_), Operator::Multiply | Operator::Add) =
            (&left.item, &right.item, operator)
        {
            let error = Diagnostic::new(
                span,
                format!("`{}` does not apply to axes", operator.symbol()),
            );
            return self.fail(
                error.help(
                    "`(a, b)` is their product, `a | b` joins them, and `size(a)` is a number",
                ),
            );
        }
        let operands = [left, right];
        let equates = matches!(operator, Operator::Equal | Operator::NotEqual);
        let fixed = match (operator, &operands[0].item, &operands[1].item) {
            (_, Item::Fixed(value), Item::Fixed(none))
            | (_, Item::Fixed(none), Item::Fixed(value))
                if equates
                    && none.term == Term::Absent
                    && matches!(value.kind, Kind::Optional(_)) =>
            {
                let present = value.is_present();
                let equal = operator == Operator::Equal;
                return self.bounded(if equal { present.not() } else { present }, span);
            }
            (_, Item::Fixed(a), b)
                if equates && matches!(a.required().kind, Kind::Bool | Kind::Text) =>
            {
                // An absent string differs from every other.
                let mut kind = &a.kind;
                if let Item::Fixed(b) = b {
                    self.check_comparison(a, b, operands[1].span)?;
                    self.check_comparison(b, a, operands[0].span)?;
                    if b.required().kind == a.kind {
                        kind = &b.kind;
                    }
                }
                every(operands.iter().map(|operand| self.fixed(operand, kind)))?
            }
            _ => self.numbers(&operands, true)?,
        };
        let kind = if operator.compares() {
            Kind::Bool
        } else {
            fixed[0].kind.clone()
        };
        self.bounded(Fixed::new(kind, Term::Binary(operator), fixed), span)
    }

    /// `==`, `!=` and `%` of tensors, which kernels have no operation for. The remainder has the divisor's sign.
    fn composite(
        &mut self,
        operator: Operator,
        a: Operand,
        b: Operand,
        span: Span,
    ) -> Outcome<Item> {
        let mut of = |math, operands: &[&Operand]| {
            let operands = Vec::from_iter(operands.iter().copied().cloned());
            self.math(math, &operands, span).map(|item| item.at(span))
        };
        let result = match operator {
            Operator::Remainder => {
                let quotient = of(Math::Divide, &[&a, &b])?;
                let whole = of(Math::Floor, &[&quotient])?;
                let multiple = of(Math::Multiply, &[&whole, &b])?;
                of(Math::Subtract, &[&a, &multiple])
            }
            _ => {
                let (compare, join) = match operator {
                    Operator::Equal => (Math::LessOrEqual, Math::Multiply),
                    _ => (Math::Less, Math::Max),
                };
                let (one_way, other_way) = (of(compare, &[&a, &b])?, of(compare, &[&b, &a])?);
                of(join, &[&one_way, &other_way])
            }
        };
        Ok(result?.item)
    }

    /// A misspelt string would otherwise be a condition that never holds.
    fn check_comparison(&mut self, key: &Fixed, value: &Fixed, span: Span) -> Outcome<()> {
        match (&key.term, &value.term) {
            (Term::Item | Term::Unwrap, _) => self.check_comparison(&key.operands[0], value, span),
            (Term::Key(key), Term::Literal(Literal::Text(text))) => {
                self.check_choice(text, &self.model.keys[*key].choices.clone(), span)
            }
            _ => Ok(()),
        }
    }

    /// All ints, if that is allowed and they are; otherwise all floats.
    fn numbers(&mut self, operands: &[Operand], allow_ints: bool) -> Outcome<Vec<Fixed>> {
        let is_int = |operand: &Operand| matches!(&operand.item, Item::Fixed(fixed) if fixed.convert(&Kind::Int).is_some());
        let kind = if allow_ints && operands.iter().all(is_int) {
            Kind::Int
        } else {
            Kind::Float
        };
        every(operands.iter().map(|operand| self.number(operand, &kind)))
    }

    pub(super) fn number(&mut self, operand: &Operand, kind: &Kind) -> Outcome<Fixed> {
        match &operand.item {
            Item::Fixed(fixed) if fixed.convert(kind).is_some() => self.fixed(operand, kind),
            _ => self.expected_value("a number or a tensor", Some(kind), operand),
        }
    }

    pub(super) fn math(&mut self, math: Math, operands: &[Operand], span: Span) -> Outcome<Item> {
        if operands.iter().any(|operand| operand.item.is_tensor()) {
            return self.part_by_part(operands, |this, parts| {
                this.pointwise(math, parts, span).map(Item::Tensor)
            });
        }
        if math == Math::Where {
            return self.error(
                span,
                "`where` chooses by a tensor; for config values, use `if`",
            );
        }
        let numbers = self.numbers(
            operands,
            matches!(math, Math::Negate | Math::Min | Math::Max),
        )?;
        let fixed = match (math, &numbers[0].term) {
            (Math::Negate, Term::Literal(Literal::Int(value))) => Literal::Int(-value).into(),
            (Math::Negate, Term::Literal(Literal::Float(value))) => Literal::Float(-value).into(),
            _ => Fixed::new(numbers[0].kind.clone(), Term::Math(math), numbers),
        };
        self.bounded(fixed, span)
    }
}

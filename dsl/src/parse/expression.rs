//! Text to syntax tree: expressions.

use super::{Pair, Parsed, Parser, Rule, all, find, get};
use crate::ast::*;
use crate::fixed::{Literal, Operator};
use crate::limits;

impl Parser {
    /// Each link of a chain becomes a level of the tree, so its length is limited as depth is.
    fn chain<'a>(&self, pair: &Pair<'a>, rule: Rule) -> Parsed<Vec<Pair<'a>>> {
        let links: Vec<_> = all(pair, rule).take(limits::CHAIN + 1).collect();
        match links.get(limits::CHAIN) {
            Some(link) => self.fail(
                link,
                format!("more than {} of these in a row", limits::CHAIN),
            ),
            None => Ok(links),
        }
    }

    pub(super) fn optional(&self, pair: &Pair) -> Parsed<Option<Expr>> {
        find(pair, Rule::expression)
            .map(|value| self.expression(&value))
            .transpose()
    }

    fn list(&self, values: &Pair) -> Parsed<Vec<Expr>> {
        all(values, Rule::expression)
            .map(|value| self.expression(&value))
            .collect()
    }

    pub(super) fn values(&self, pair: &Pair) -> Parsed<Expr> {
        Ok(match <[Expr; 1]>::try_from(self.list(pair)?) {
            Ok([only]) => only,
            Err(items) => Expr {
                form: ExprForm::Tuple(items),
                span: self.span(pair),
            },
        })
    }

    pub(super) fn expression(&self, pair: &Pair) -> Parsed<Expr> {
        let operators = self.chain(pair, Rule::operator)?;
        let operands = all(pair, Rule::operand).chain(all(pair, Rule::plain));
        let operands = operands
            .map(|operand| self.operand(&operand))
            .collect::<Parsed<_>>()?;
        let operators: Vec<_> = operators
            .iter()
            .map(|op| Operator::parse(op.as_str()))
            .collect();
        let value = join(operands, &operators);
        let hints = self.hints(pair);
        if hints.is_empty() {
            return Ok(value);
        }
        Ok(Expr {
            span: value.span,
            form: ExprForm::Hinted(hints, Box::new(value)),
        })
    }

    fn operand(&self, pair: &Pair) -> Parsed<Expr> {
        let atom = pair
            .clone()
            .into_inner()
            .find(|child| child.as_rule() != Rule::sign);
        let atom = atom.expect("an operand has an atom");
        let mut value = self.atom(&atom)?;
        if let Some(close) = find(pair, Rule::close_paren) {
            // Take in the parentheses, unless a sign comes first.
            let whole = self.span(pair).to(self.span(&close));
            value.span = if find(pair, Rule::sign).is_some() {
                value.span.to(whole)
            } else {
                whole
            };
        }
        for sign in self.chain(pair, Rule::sign)?.iter().rev() {
            let (span, inner) = (self.span(sign).to(value.span), Box::new(value));
            let form = if sign.as_str() == "-" {
                ExprForm::Negate(inner)
            } else {
                ExprForm::Not(inner)
            };
            value = Expr { form, span };
        }
        for cast in self.chain(pair, Rule::cast)? {
            let (span, inner) = (value.span.to(self.span(&cast)), Box::new(value));
            let form = match find(&cast, Rule::shape) {
                Some(shape) => ExprForm::Relabel(inner, self.shape(&shape)),
                None => ExprForm::Widen(inner),
            };
            value = Expr { form, span };
        }
        Ok(value)
    }

    fn atom(&self, pair: &Pair) -> Parsed<Expr> {
        let form = match pair.as_rule() {
            Rule::values => return self.values(pair),
            Rule::choice => return self.choice(pair),
            Rule::path => return self.path(pair),
            Rule::list => {
                let items = find(pair, Rule::values).map(|items| self.list(&items));
                ExprForm::List(items.transpose()?.unwrap_or_default())
            }
            _ => ExprForm::Literal(self.literal(pair)?),
        };
        Ok(Expr {
            form,
            span: self.span(pair),
        })
    }

    pub(super) fn literal(&self, pair: &Pair) -> Parsed<Literal> {
        let digits = pair.as_str().replace('_', "");
        let literal = match pair.as_rule() {
            Rule::string => Some(Literal::Text(self.string(pair).text)),
            Rule::boolean => Some(Literal::Bool(pair.as_str() == "true")),
            _ if digits.contains(['.', 'e', 'E']) => digits
                .parse()
                .ok()
                .filter(|value: &f64| value.is_finite())
                .map(Literal::Float),
            _ => digits.parse().ok().map(Literal::Int),
        };
        literal.map_or_else(|| self.fail(pair, "this number is too large"), Ok)
    }

    fn path(&self, pair: &Pair) -> Parsed<Expr> {
        let name = self.first_name(pair);
        let mut value = Expr {
            span: name.span,
            form: ExprForm::Name(name),
        };
        if let Some(subscript) = find(pair, Rule::subscript) {
            let index = Box::new(self.values(&get(&subscript, Rule::values))?);
            let span = value.span.to(self.span(&subscript));
            value = Expr {
                form: ExprForm::Subscript(Box::new(value), index),
                span,
            };
        }
        if let Some(arguments) = find(pair, Rule::arguments) {
            let form = ExprForm::Call(Box::new(value), self.arguments(&arguments)?);
            value = Expr {
                form,
                span: self.span(pair),
            };
        }
        Ok(value)
    }

    pub(super) fn arguments(&self, pair: &Pair) -> Parsed<Vec<Argument>> {
        let argument = |argument: Pair| {
            let label = find(&argument, Rule::label).map(|label| self.first_name(&label));
            Ok(Argument {
                label,
                value: self.expression(&get(&argument, Rule::expression))?,
            })
        };
        all(pair, Rule::argument).map(argument).collect()
    }

    /// `else if` becomes an `else` that holds one `if`.
    pub(super) fn choice(&self, pair: &Pair) -> Parsed<Expr> {
        let arms = get(pair, Rule::arms);
        let mut conditions = self.chain(&arms, Rule::condition)?;
        conditions.insert(0, get(pair, Rule::condition));
        let bodies = all(&arms, Rule::body).map(|body| self.body(&body));
        let mut bodies = bodies.collect::<Parsed<Vec<_>>>()?;
        let mut otherwise = bodies.split_off(conditions.len()).pop();
        let span = self.span(pair);
        loop {
            let (condition, then) = conditions
                .pop()
                .zip(bodies.pop())
                .expect("an `if` has an arm");
            let form = ExprForm::If(Box::new(self.expression(&condition)?), then, otherwise);
            if conditions.is_empty() {
                return Ok(Expr { form, span });
            }
            otherwise = Some(Body {
                statements: vec![Expr { form, span }.into()],
                span,
            });
        }
    }
}

/// Splits at every `|`, which is the `None` among the operators and binds more loosely than any.
fn join(operands: Vec<Expr>, operators: &[Option<Operator>]) -> Expr {
    let mut operands = operands.into_iter();
    let parts = operators.split(Option::is_none).map(|run| {
        let run = Vec::from_iter(run.iter().flatten().copied());
        associate(operands.by_ref().take(run.len() + 1).collect(), &run)
    });
    match <[Expr; 1]>::try_from(Vec::from_iter(parts)) {
        Ok([only]) => only,
        Err(parts) => Expr {
            span: parts[0].span.to(parts[parts.len() - 1].span),
            form: ExprForm::Join(parts),
        },
    }
}

/// Splits at the last of the loosest operators.
fn associate(mut operands: Vec<Expr>, operators: &[Operator]) -> Expr {
    let loosest = (0..operators.len())
        .rev()
        .min_by_key(|&n| operators[n].precedence());
    let Some(n) = loosest else {
        return operands.pop().expect("an expression has an operand");
    };
    let right = associate(operands.split_off(n + 1), &operators[n + 1..]);
    let left = associate(operands, &operators[..n]);
    Expr {
        span: left.span.to(right.span),
        form: ExprForm::Binary(operators[n], Box::new(left), Box::new(right)),
    }
}

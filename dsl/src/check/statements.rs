//! Bodies, and the statements that need no new body in the graph.

use super::hints::find;
use super::item::Item;
use super::{Checker, Outcome, count};
use crate::ast::{Body, Expr, Name, Statement, StatementForm};
use crate::diagnostic::Diagnostic;
use crate::graph::Statement as Written;

impl Checker<'_> {
    /// Returns the value of the last statement. Names that the body binds end with it.
    pub(super) fn body(&mut self, body: &Body) -> Outcome<Item> {
        let scope = self.frame.bindings.len();
        let value = self.statements(&body.statements, true);
        self.frame.bindings.truncate(scope);
        value
    }

    /// An arm of an `if` or the body of a loop, where `let` for `=` would silently skip a layer.
    pub(super) fn inner_body(&mut self, body: &Body) -> Outcome<Item> {
        let (scope, earlier) = (self.frame.bindings.len(), self.frame.assigned.len());
        let errors = self.errors.len();
        let value = self.body(body)?;
        let Some(last) = body
            .statements
            .last()
            .filter(|_| value == Item::Nothing && self.errors.len() == errors)
        else {
            return Ok(value);
        };
        let changes_outside = self.frame.assigned[earlier..]
            .iter()
            .any(|&slot| slot < scope);
        let error = match &last.form {
            StatementForm::Let(..) => Diagnostic::new(last.span, "nothing can read this `let`"),
            _ if changes_outside || self.draft.statements.iter().any(Written::gives_output) => {
                return Ok(value);
            }
            _ => Diagnostic::new(body.span, "this body has no effect"),
        };
        self.fail(error.help(match last.form {
            StatementForm::Layer { .. } | StatementForm::Weight { .. } => {
                "a declaration ends with its braces; to make one optional, write `if condition` after it"
            }
            _ => "`let` makes a name that ends with these braces; `x = ..` changes one from outside",
        }))
    }

    fn statements(&mut self, statements: &[Statement], has_value: bool) -> Outcome<Item> {
        let mut value = Ok(Item::Nothing);
        for (n, statement) in statements.iter().enumerate() {
            self.spend(1, statement.span)?;
            value = self.statement(statement);
            let is_result = has_value && n + 1 == statements.len();
            if !is_result && value.as_ref().is_ok_and(|item| *item != Item::Nothing) {
                let error = Diagnostic::new(statement.span, "this value is not used");
                value = self.fail(error.help("only the last expression of a body is its result"));
            }
        }
        value
    }

    fn statement(&mut self, statement: &Statement) -> Outcome<Item> {
        let hints = &statement.hints;
        match &statement.form {
            StatementForm::Value(value) => {
                return self.hinted(hints, |this| this.evaluate(value));
            }
            StatementForm::Let(names, value) => {
                for (name, item) in names.iter().zip(self.unpack(statement, names, value)) {
                    self.bind(name, item);
                }
            }
            StatementForm::Assign(names, value) => {
                for (name, item) in names.iter().zip(self.unpack(statement, names, value)) {
                    self.assign(name, item).ok();
                }
            }
            StatementForm::For(repeat) => {
                self.check_hints(hints, &["pipeline"]);
                let pipeline = find(hints, &["pipeline"]).map(|hint| hint.span);
                self.repeat(repeat, pipeline, statement.span)?;
            }
            StatementForm::Layer {
                fields,
                layer,
                tie,
                guard,
            } => {
                self.with_layer_hints(hints, |this, shard| {
                    this.declare(fields, |this, field| {
                        this.layer(field, layer, tie.as_ref(), guard.as_ref(), shard)
                    })
                });
            }
            StatementForm::Weight {
                fields,
                shape,
                guard,
            } => {
                self.with_layer_hints(hints, |this, shard| {
                    this.declare(fields, |this, field| {
                        this.weight(field, shape, guard.as_ref(), shard)
                    })
                });
            }
            StatementForm::Prefix(prefix, body) => {
                self.check_hints(hints, &[]);
                let prefix = self.paths(prefix);
                self.frame.prefix.push(prefix);
                let outcome = self.statements(&body.statements, false);
                self.frame.prefix.pop();
                outcome?;
            }
            StatementForm::Entry(entry) => {
                self.check_hints(hints, &[]);
                self.inner_entry(entry)?;
            }
            StatementForm::Axis(name, axes) => {
                self.check_hints(hints, &[]);
                let axes = self
                    .axis_expression(axes)
                    .and_then(|axes| self.distinct(axes, name.span));
                self.bind(name, axes.map_or(Item::Failed, Item::Axes));
            }
        }
        Ok(Item::Nothing)
    }

    /// An item for each name.
    fn unpack(&mut self, statement: &Statement, names: &[Name], value: &Expr) -> Vec<Item> {
        let items = self.hinted(&statement.hints, |this| match this.evaluate(value)? {
            Item::Tuple(items) | Item::Joined(items) if items.len() == names.len() => Ok(items),
            item if names.len() == 1 && item != Item::Nothing => Ok(vec![item]),
            Item::Tensor(whole)
                if let Some(parts) = this.token_parts(whole)
                    && parts.len() == names.len() =>
            {
                this.part_tokens(whole, &parts, value.span)
            }
            item => this.expected(&count(names.len(), "value", "values"), &item.at(value.span)),
        });
        items.unwrap_or_else(|_| vec![Item::Failed; names.len()])
    }

    fn assign(&mut self, name: &Name, item: Item) -> Outcome<()> {
        if let Item::Tensor(value) = item {
            self.name_value(value, name);
        }
        let bindings = &mut self.frame.bindings;
        if let Some(slot) = bindings.iter().rposition(|(bound, _)| *bound == name.text) {
            bindings[slot].1 = item;
            self.frame.assigned.push(slot);
            return Ok(());
        }
        let error = Diagnostic::new(name.span, format!("cannot assign to `{}`", name.text));
        let error = error.help(format!("`let {} = ..` makes a new name", name.text));
        let tensors = bindings.iter().filter(|(_, item)| item.is_tensor());
        let error = error.suggest(&name.text, tensors.map(|(bound, _)| bound.as_str()));
        // As if `let` were there, so that its readers add no errors.
        self.bind(name, item);
        self.fail(error)
    }
}

//! `schedule`: what the sampling loop's arguments mean for a diffusion model.

use super::item::Item;
use super::{Checker, Outcome, every};
use crate::ast::{Argument, AxisExpr};
use crate::diagnostic::Diagnostic;
use crate::fixed::{Fixed, Kind, Term};
use crate::model::{Makeup, Schedule};
use crate::presets::Ports;
use crate::source::Span;

const SCHEDULE: &str = "write `schedule(row: height / 16, ..)` at the start of `entry velocity`";

impl Checker<'_> {
    /// Its arguments alone can see those of the sampling loop.
    pub(super) fn schedule(&mut self, arguments: &[Argument], span: Span) -> Outcome<Item> {
        let ports = self.draft.entry.map(|entry| &entry.ports);
        let is_placed = matches!(
            ports,
            Some(Ports::Declared {
                has_schedule: true,
                ..
            })
        ) && self.depth == 2;
        if !is_placed || self.model.schedule.is_some() {
            return self
                .fail(Diagnostic::new(span, "a `schedule` cannot stand here").help(SCHEDULE));
        }
        let scope = self.frame.bindings.len();
        let variables = Schedule::ARGUMENTS.map(|name| {
            let variable = self.variable(name);
            let value = Fixed::new(Kind::Int, Term::Variable(variable), []);
            self.frame
                .bindings
                .push((name.to_owned(), Item::Fixed(value)));
            variable
        });
        let mut schedule = Schedule {
            variables,
            lengths: Vec::new(),
            last_sigma: None,
            mu: None,
        };
        let owner = self.frame.owner.take();
        let outcome = every(
            arguments
                .iter()
                .map(|argument| self.schedule_entry(argument, &mut schedule)),
        );
        self.frame.owner = owner;
        self.frame.bindings.truncate(scope);
        self.model.schedule = Some(schedule);
        outcome.map(|_| Item::Nothing)
    }

    fn schedule_entry(
        &mut self,
        Argument { label, value }: &Argument,
        schedule: &mut Schedule,
    ) -> Outcome<()> {
        let Some(label) = label else {
            return self.fail(Diagnostic::new(value.span, "this needs a name").help(SCHEDULE));
        };
        let is_repeated = match label.text.as_str() {
            "last_sigma" => schedule
                .last_sigma
                .replace(self.evaluate_fixed(value, &Kind::Float)?)
                .is_some(),
            "mu" => schedule
                .mu
                .replace(self.evaluate_fixed(value, &Kind::Float)?)
                .is_some(),
            _ => {
                let axis = match self
                    .axis_expression(&AxisExpr::Named(label.clone()))?
                    .axes()[..]
                {
                    [axis]
                        if matches!(self.makeup(axis), Some(Makeup::Plain | Makeup::Grid(_))) =>
                    {
                        axis
                    }
                    _ => {
                        return self
                            .error(label.span, "expected a token axis, `last_sigma` or `mu`");
                    }
                };
                let is_repeated = schedule.lengths.iter().any(|(other, _)| *other == axis);
                schedule
                    .lengths
                    .push((axis, self.evaluate_fixed(value, &Kind::Int)?));
                is_repeated
            }
        };
        match is_repeated {
            true => self.error(label.span, format!("`{}` is given twice", label.text)),
            false => Ok(()),
        }
    }
}

//! What declarations and calls must know of experts.

use super::item::{Layer, Operand};
use super::{Checker, Outcome};
use crate::diagnostic::Diagnostic;
use crate::fixed::{Kind, Literal, Term};
use crate::model::FieldId;
use crate::source::Span;

pub const ONLY_ROUTED: &str = "a list of experts is run only by `route`";

impl Checker<'_> {
    /// Refuses to run one layer of a list that `route` has been given.
    pub(super) fn refuse_experts(&mut self, layer: &Layer, span: Span) -> Outcome<()> {
        let field = &self.model[FieldId(layer.owner, layer.field)];
        if !field.routed {
            return Ok(());
        }
        self.fail(Diagnostic::new(span, ONLY_ROUTED).related(field.span, "this is the list"))
    }

    /// The `stacked` option of a linear layer.
    pub(super) fn stack_name(&mut self, name: &Operand) -> Outcome<String> {
        match self.fixed(name, &Kind::Text)?.term {
            Term::Literal(Literal::Text(text)) if !text.is_empty() => Ok(text),
            _ => self.error(
                name.span,
                "expected a tensor's name, such as \"gate_up_proj\"",
            ),
        }
    }
}

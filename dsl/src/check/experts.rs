//! `route`, and what it asks of a list of experts.

use super::item::{Item, Layer, Operand};
use super::{Checker, Outcome};
use crate::diagnostic::Diagnostic;
use crate::fixed::{Kind, Literal, Term};
use crate::graph::{Element, Op, Statement, Type, ValueId};
use crate::model::{AxisId, BlockId, Contents, FieldId, FunctionId};
use crate::source::Span;

const ONLY_ROUTED: &str = "a list of experts is run only by `route`";

impl Checker<'_> {
    pub(super) fn route(
        &mut self,
        [experts, x, gates, picks]: [&Operand; 4],
        span: Span,
    ) -> Outcome<ValueId> {
        let (list, rows) = (self.expert_list(experts), self.rows(x));
        let (weights, picks) = (self.floats(gates), self.fixed(picks, &Kind::Int));
        let ((list, block), rows, weights) = (list?, rows?, weights?);
        if !matches!(self.ty(weights).axes[..], [AxisId::TOKENS, _, ..]) {
            let found = self.shape(weights);
            let message = format!("expected a gate for each token and expert, found `{found}`");
            return self.error(gates.span, message);
        }
        let function = self.plain_function(block, self.ty(rows), span)?;
        let ty = self.expert_result(function, experts.span)?;
        let route = Op::Route(list.place, function, picks?);
        self.operation(route, &[rows, weights], ty, span)
    }

    fn expert_list(&mut self, experts: &Operand) -> Outcome<(Layer, BlockId)> {
        let Item::Layers(list) = &experts.item else {
            return self.expected("a list of layers, such as `[Mlp; 8]`", experts);
        };
        let field = self.model[FieldId(list.owner, list.field)].clone();
        let has_index =
            (field.each.iter()).any(|each| !self.model.variables[each.index.0].is_empty());
        let inputs = |block: BlockId| &self.definitions[self.instances[block.0].definition].inputs;
        let message = match field.contents {
            _ if field.used && !field.routed => ONLY_ROUTED,
            _ if has_index => "experts are all alike, so their list has no index",
            Contents::Block { block, .. } if inputs(block).len() == 1 => {
                self.mark_used(list);
                self.model.blocks[list.owner.0].fields[list.field].routed = true;
                return Ok((list.clone(), block));
            }
            _ => "an expert is a block that takes one tensor",
        };
        self.fail(Diagnostic::new(experts.span, message).related(field.span, "this is the list"))
    }

    fn expert_result(&mut self, function: FunctionId, span: Span) -> Outcome<Type> {
        if let Some(other) = self.beyond_experts(function) {
            let error = Diagnostic::new(span, "an expert holds only linear layers and maths");
            return self.fail(error.related(other, "this is neither"));
        }
        let function = &self.model.functions[function.0];
        match function.body.results[..] {
            [result] if matches!(self.ty(result).axes[..], [AxisId::TOKENS, _, ..]) => Ok(Type {
                element: Element::Narrow,
                ..self.ty(result)
            }),
            _ => {
                let error = Diagnostic::new(span, "an expert gives one row for each token");
                self.fail(error.related(self.result_span(function.block), "this is its result"))
            }
        }
    }

    /// The first operation that cannot run on the rows of many experts at once.
    fn beyond_experts(&self, function: FunctionId) -> Option<Span> {
        let beyond = |statement: &Statement| match statement.op {
            Op::Call(_, callee) => self.beyond_experts(callee),
            Op::Linear(_) | Op::Scalar(_) | Op::Math(_) | Op::Reduce(..) => None,
            Op::Relabel | Op::If(_) | Op::For(_) => None,
            _ => Some(statement.origin.span),
        };
        let body = &self.model.functions[function.0].body;
        body.walk().into_iter().find_map(beyond)
    }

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

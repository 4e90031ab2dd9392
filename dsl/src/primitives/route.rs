//! `route`, and what it asks of a list of experts. It calls a block, so the passes know it by name.

use crate::check::{Arguments, Checker, Function, Item, Layer, ONLY_ROUTED, Operand, Outcome};
use crate::diagnostic::Diagnostic;
use crate::fixed::Kind;
use crate::graph::{Element, Loop, Op, Statement, Type};
use crate::model::{AxisId, BlockId, Contents, FieldId, FunctionId};
use crate::primitive::Reads;
use crate::source::Span;

pub(super) const FUNCTION: Function = Function {
    name: "route",
    required: &["experts", "x", "gates", "picks"],
    optional: &[],
    check,
};

fn check(cx: &mut Checker, given: &Arguments) -> Outcome<Item> {
    let [experts, x, gates, picks] = ["experts", "x", "gates", "picks"].map(|name| &given[name]);
    let span = given.span;
    let (list, rows) = (expert_list(cx, experts), cx.rows(x));
    let (weights, picks) = (cx.floats(gates), cx.fixed(picks, &Kind::Int));
    let ((list, block), rows, weights) = (list?, rows?, weights?);
    if !matches!(cx.ty(weights).axes[..], [AxisId::TOKENS, _, ..]) {
        let found = cx.shape(weights);
        let message = format!("expected a gate for each token and expert, found `{found}`");
        return cx.error(gates.span, message);
    }
    let function = cx.plain_function(block, cx.ty(rows), span)?;
    let ty = expert_result(cx, function, experts.span)?;
    let route = Op::Route(list.place, function, picks?);
    cx.operation(route, &[rows, weights], ty, span)
        .map(Item::Tensor)
}

fn expert_list(cx: &mut Checker, experts: &Operand) -> Outcome<(Layer, BlockId)> {
    let Item::Layers(list) = &experts.item else {
        return cx.expected("a list of layers, such as `[Mlp; 8]`", experts);
    };
    let field = cx.model[FieldId(list.owner, list.field)].clone();
    let has_index = (field.each.iter()).any(|each| !cx.model.variables[each.index.0].is_empty());
    let inputs = |block: BlockId| &cx.definitions[cx.instances[block.0].definition].inputs;
    let message = match field.contents {
        _ if field.used && !field.routed => ONLY_ROUTED,
        _ if has_index => "experts are all alike, so their list has no index",
        Contents::Block { block, .. } if inputs(block).len() == 1 => {
            cx.mark_used(list);
            cx.model.blocks[list.owner.0].fields[list.field].routed = true;
            return Ok((list.clone(), block));
        }
        _ => "an expert is a block that takes one tensor",
    };
    cx.fail(Diagnostic::new(experts.span, message).related(field.span, "this is the list"))
}

fn expert_result(cx: &mut Checker, function: FunctionId, span: Span) -> Outcome<Type> {
    if let Some(other) = beyond_experts(cx, function) {
        let error = Diagnostic::new(span, "an expert holds only linear layers and maths");
        return cx.fail(error.related(other, "this is neither"));
    }
    let function = &cx.model.functions[function.0];
    match function.body.results[..] {
        [result] if matches!(cx.ty(result).axes[..], [AxisId::TOKENS, _, ..]) => Ok(Type {
            element: Element::Narrow,
            ..cx.ty(result)
        }),
        _ => {
            let error = Diagnostic::new(span, "an expert gives one row for each token");
            cx.fail(error.related(cx.result_span(function.block), "this is its result"))
        }
    }
}

/// The first operation that cannot run on the rows of many experts at once.
fn beyond_experts(cx: &Checker, function: FunctionId) -> Option<Span> {
    let beyond = |statement: &Statement| match statement.op {
        Op::Call(_, callee) => beyond_experts(cx, callee),
        Op::For(Loop {
            pipeline: Some(hint),
            ..
        }) => Some(hint),
        _ => (statement.op.reads() > Reads::AnyRow).then_some(statement.origin.span),
    };
    let body = &cx.model.functions[function.0].body;
    body.walk().into_iter().find_map(beyond)
}

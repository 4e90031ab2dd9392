//! Causal attention through the KV cache, and bidirectional attention within a sample.

use crate::check::{Arguments, Checker, Function, Item, Outcome, every};
use crate::diagnostic::Diagnostic;
use crate::fixed::{Kind, Literal};
use crate::graph::{Element, Type};
use crate::model::{AxisId, Dimension};
use crate::presets::Batching;
use crate::primitive::{Effect, Operands, Primitive, Reads, Rule, Setting};

pub(super) const CAUSAL: Function = Function {
    name: "causal_attention",
    required: &["q", "k", "v"],
    optional: &["scale", "window", "soft_cap", "chunk", "sink", "score"],
    check: causal,
};

pub(super) const BIDIRECTIONAL: Function = Function {
    name: "attention",
    required: &["q", "k", "v"],
    optional: &["scale", "score"],
    check: bidirectional,
};

/// Appends keys and values to their sequences' KV cache.
pub static CACHE: Primitive = Primitive {
    name: "cache",
    operands: Operands::Named(&["k", "v"]),
    result: Some("cache"),
    reads: Reads::Sequence,
    effect: Some(Effect::State),
    computes: true,
    rule: Rule::whole_heads,
};

const CAUSAL_ATTENTION: Primitive = Primitive {
    name: "causal_attention",
    operands: Operands::Named(&["q", "cache"]),
    result: Some("attended"),
    reads: Reads::Sequence,
    effect: None,
    computes: true,
    rule: Rule::whole_heads,
};

/// The same, with a chunk, sinks or a score function.
const SHAPED_ATTENTION: Primitive = Primitive {
    name: "shaped_attention",
    ..CAUSAL_ATTENTION
};

/// Under sequence parallelism, the ranks exchange heads for tokens.
static ATTENTION: Primitive = Primitive {
    name: "attention",
    operands: Operands::Named(&["q", "k", "v"]),
    result: Some("attended"),
    reads: Reads::EveryRow,
    effect: Some(Effect::Collective),
    computes: true,
    rule: Rule::whole_heads,
};

/// Keys and values are `[tokens, kv.., dim]`, and queries `[tokens, kv.., group.., dim]`.
fn causal(cx: &mut Checker, given: &Arguments) -> Outcome<Item> {
    let settings = [
        ("scale", Kind::Float),
        ("window", Kind::Int),
        ("soft_cap", Kind::Float),
    ];
    let mut settings = every(settings.map(|(name, kind)| cx.optional_setting(given, name, kind)))?;
    let operands = ["q", "k", "v"].map(|name| &given[name]);
    let [q, k, v] = operands.map(|operand| cx.rows(operand));
    let (q, k, v) = (q?, k?, v?);
    let [queries, keys, values] = [q, k, v].map(|value| cx.ty(value).axes);
    let heads = |axes: &[AxisId]| axes[..axes.len() - 1].to_vec();
    if heads(&values) != heads(&keys) {
        let error = cx.mismatch(operands[2].span, &cx.shape(k), &keys, &values);
        return cx.fail(error.related(
            operands[1].span,
            "values have the axes of their keys, but for the last",
        ));
    }
    if queries.last() != keys.last() || !heads(&queries).starts_with(&heads(&keys)) {
        let message = format!(
            "queries `{}` do not fit keys `{}`",
            cx.shape(q),
            cx.shape(k)
        );
        let help = "for keys `[tokens, kv, dim]`, queries are `[tokens, kv, dim]` or `[tokens, kv, group, dim]`";
        let error = Diagnostic::new(operands[0].span, message)
            .label(format!("`{}`", cx.shape(q)))
            .related(operands[1].span, format!("`{}`", cx.shape(k)));
        return cx.fail(error.help(help));
    }
    let mut result = cx.ty(q);
    result.axes = [heads(&queries), values[values.len() - 1..].to_vec()].concat();
    cx.distinct(Dimension::of(&result.axes), operands[2].span)?;

    let sink = given.get("sink").map(|sink| {
        let value = cx.floats(sink)?;
        cx.expect_axes(value, &heads(&queries)[1..], sink.span)
            .map(|()| value)
    });
    let (sink, score) = (
        sink.transpose()?,
        given
            .get("score")
            .map(|function| cx.score(function, q))
            .transpose()?,
    );
    let (score, is_linear) = score.unzip();
    let cache = Type {
        element: Element::Cache,
        axes: keys,
    };
    let mut operands = vec![q, cx.primitive(&CACHE, &[k, v], [], cache, given.span)?];
    let mut primitive = &CAUSAL_ATTENTION;
    if given.get("chunk").is_some() || sink.or(score).is_some() {
        primitive = &SHAPED_ATTENTION;
        settings.push(cx.optional_setting(given, "chunk", Kind::Int)?);
        settings.extend(
            [("sink", sink), ("score", score)]
                .map(|(name, value)| Setting::tensor(name, value, &mut operands)),
        );
        settings.push(Setting::Value(
            "linear_bias",
            Some(Literal::Bool(is_linear == Some(true)).into()),
        ));
    }
    cx.primitive(primitive, &operands, settings, result, given.span)
        .map(Item::Tensor)
}

/// Keys and values are `[batch, any tokens, kv.., dim]`, and queries may have more axes before `dim`.
fn bidirectional(cx: &mut Checker, given: &Arguments) -> Outcome<Item> {
    let (operands, span) = (["q", "k", "v"].map(|name| &given[name]), given.span);
    if cx.batching == Some(Batching::Packed) {
        let error = Diagnostic::new(
            span,
            "`attention` sees later tokens, so it is not for a `causal_lm`",
        );
        return cx.fail(error.help("write `causal_attention(q, k, v)`"));
    }
    let scale = cx.optional_setting(given, "scale", Kind::Float);
    let [q, k, v] = operands.map(|operand| cx.sample_rows(operand));
    let (q, k, v) = (q?, k?, v?);
    cx.expect_axes(v, &cx.ty(k).axes, operands[2].span)?;
    let [queries, keys] = [q, k].map(|value| cx.ty(value).axes.split_off(2));
    let (width, kv) = keys.split_last().expect("a row has an axis");
    if !queries
        .strip_suffix(&[*width])
        .is_some_and(|heads| heads.starts_with(kv))
    {
        let message = format!(
            "queries `{}` do not fit keys `{}`",
            cx.shape(q),
            cx.shape(k)
        );
        let help = "for keys that end in `kv, dim`, queries end in `kv, dim` or `kv, group, dim`";
        let error =
            Diagnostic::new(operands[0].span, message).related(operands[1].span, "the keys");
        return cx.fail(error.help(help));
    }
    let mut tensors = vec![q, k, v];
    let score = given.get("score").map(|function| {
        every([q, k].map(|x| cx.whole_tokens(cx.ty(x).axes[1], function.span)))?;
        cx.score(function, q).map(|(score, _)| score)
    });
    let score = Setting::tensor("score", score.transpose()?, &mut tensors);
    cx.primitive(&ATTENTION, &tensors, [scale?, score], cx.ty(q), span)
        .map(Item::Tensor)
}

//! MLA, whose KV cache holds one latent and one rotary key for all heads.

use super::CACHE;
use crate::check::{Arguments, Checker, Function, Item, Layer, Operand, Outcome, every};
use crate::diagnostic::Diagnostic;
use crate::fixed::Kind;
use crate::graph::{Element, Type, ValueId};
use crate::model::{AxisId, Contents, FieldId};
use crate::primitive::{Operands, Primitive, Reads, Rule, Setting};

pub(super) const FUNCTION: Function = Function {
    name: "latent_attention",
    required: &["q", "kv", "expand"],
    optional: &["scale", "keys"],
    check,
};

static LATENT_ATTENTION: Primitive = Primitive {
    name: "latent_attention",
    operands: Operands::Named(&["q_rotary", "cache", "q_plain"]),
    result: Some("attended"),
    reads: Reads::Sequence,
    effect: None,
    computes: true,
    rule: Rule::whole_heads,
};

/// The axes of the layer that makes keys and values from a latent.
struct Expansion {
    layer: Layer,
    latent: AxisId,
    heads: Vec<AxisId>,
    key: AxisId,
    value: AxisId,
}

fn check(cx: &mut Checker, given: &Arguments) -> Outcome<Item> {
    let [q, kv, expand] = ["q", "kv", "expand"].map(|name| &given[name]);
    let scale = cx.optional_setting(given, "scale", Kind::Float);
    let queries = two_parts(cx, q, "queries in two parts, `plain | rotary`");
    let keys = two_parts(cx, kv, "`latent | rotary`");
    let expansion = expansion(cx, expand)?;
    let ([plain, rotary], [latent, key]) = (queries?, keys?);

    let rotated = *cx.ty(rotary).axes.last().expect("a row has an axis");
    let shared = |width| vec![AxisId::TOKENS, width];
    let per_head = |width| [&[AxisId::TOKENS], &expansion.heads[..], &[width]].concat();
    let expected = [
        (plain, per_head(expansion.key), q.span),
        (rotary, per_head(rotated), q.span),
        (latent, shared(expansion.latent), kv.span),
        (key, shared(rotated), kv.span),
    ];
    every(expected.map(|(value, wanted, span)| cx.expect_axes(value, &wanted, span)))?;

    let ty = |element, axes| Type { element, axes };
    let picks =
        given.get("keys").map(
            |keys| match cx.floats(keys).map(|value| (value, cx.ty(value)))? {
                (
                    value,
                    Type {
                        element: Element::Wide,
                        axes,
                    },
                ) if matches!(axes[..], [AxisId::TOKENS, _]) => Ok(value),
                _ => cx.expected(
                    "positions `f32[tokens, picks]`, as `top_keys` gives them",
                    keys,
                ),
            },
        );
    let picks = picks.transpose()?;
    let cache = ty(Element::Cache, shared(rotated));
    let cache = cx.primitive(&CACHE, &[key, latent], [], cache, given.span)?;
    let mixed = ty(Element::Narrow, per_head(expansion.value));
    let mut operands = vec![rotary, cache, plain];
    let settings = [
        Setting::Layer(expansion.layer.place),
        scale?,
        Setting::tensor("keys", picks, &mut operands),
    ];
    cx.primitive(&LATENT_ATTENTION, &operands, settings, mixed, given.span)
        .map(Item::Tensor)
}

fn two_parts(cx: &mut Checker, joined: &Operand, what: &str) -> Outcome<[ValueId; 2]> {
    let [first, second] = &joined.parts()[..] else {
        return cx.expected(what, joined);
    };
    let (first, second) = (cx.rows(first), cx.rows(second));
    Ok([first?, second?])
}

fn expansion(cx: &mut Checker, expand: &Operand) -> Outcome<Expansion> {
    let Item::Layer(layer) = &expand.item else {
        return cx.expected("a linear layer itself, without a call", expand);
    };
    cx.mark_used(layer);
    let field = &cx.model[FieldId(layer.owner, layer.field)];
    if let Contents::Linear { from, to, bias, .. } = &field.contents
        && bias.as_bool() == Some(false)
        && let ([latent], [keys, values]) = (&from.axes()[..], &to.parts()[..])
        && let (Some((key, heads)), Some((value, same))) = (keys.split_last(), values.split_last())
        && heads == same
    {
        return Ok(Expansion {
            layer: layer.clone(),
            latent: *latent,
            heads: heads.to_vec(),
            key: *key,
            value: *value,
        });
    }
    let message = "expected a `Linear[latent -> heads, (key | value)]` without a bias";
    cx.fail(Diagnostic::new(expand.span, message).related(field.span, "this is the layer"))
}

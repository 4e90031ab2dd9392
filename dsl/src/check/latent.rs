//! `latent_attention`, whose cache holds one latent and one rotary key for all heads.

use super::item::{Item, Layer, Operand};
use super::{Checker, Outcome, every};
use crate::diagnostic::Diagnostic;
use crate::fixed::Kind;
use crate::graph::{Element, Op, Type, ValueId};
use crate::model::{AxisId, Contents, FieldId};
use crate::source::Span;

/// The axes of the layer that makes keys and values from a latent.
struct Expansion {
    layer: Layer,
    latent: AxisId,
    heads: Vec<AxisId>,
    key: AxisId,
    value: AxisId,
}

impl Checker<'_> {
    pub(super) fn attend_latent(
        &mut self,
        [q, kv, expand]: [&Operand; 3],
        scale: Option<&Operand>,
        span: Span,
    ) -> Outcome<ValueId> {
        let scale = scale.map(|given| self.fixed(given, &Kind::Optional(Box::new(Kind::Float))));
        let queries = self.two_parts(q, "queries in two parts, `plain | rotary`");
        let keys = self.two_parts(kv, "`latent | rotary`");
        let expansion = self.expansion(expand)?;
        let ([plain, rotary], [latent, key]) = (queries?, keys?);

        let turned = *self.ty(rotary).axes.last().expect("a row has an axis");
        let shared = |width| vec![AxisId::TOKENS, width];
        let per_head = |width| [&[AxisId::TOKENS], &expansion.heads[..], &[width]].concat();
        let expected = [
            (plain, per_head(expansion.key), q.span),
            (rotary, per_head(turned), q.span),
            (latent, shared(expansion.latent), kv.span),
            (key, shared(turned), kv.span),
        ];
        every(expected.map(|(value, wanted, span)| self.expect_axes(value, &wanted, span)))?;

        let ty = |element, axes| Type { element, axes };
        let cache = ty(Element::Cache, shared(turned));
        let cache = self.operation(Op::Cache, &[key, latent], cache, span)?;
        let mixed = ty(Element::Narrow, per_head(expansion.value));
        let attend = Op::AttendLatent(expansion.layer.place, scale.transpose()?);
        self.operation(attend, &[rotary, cache, plain], mixed, span)
    }

    fn two_parts(&mut self, joined: &Operand, what: &str) -> Outcome<[ValueId; 2]> {
        let [first, second] = &joined.parts()[..] else {
            return self.expected(what, joined);
        };
        let (first, second) = (self.rows(first), self.rows(second));
        Ok([first?, second?])
    }

    fn expansion(&mut self, expand: &Operand) -> Outcome<Expansion> {
        let Item::Layer(layer) = &expand.item else {
            return self.expected("a linear layer itself, without a call", expand);
        };
        self.mark_used(layer);
        let field = &self.model[FieldId(layer.owner, layer.field)];
        if let Contents::Linear { from, to, bias, .. } = &field.contents
            && bias.as_bool() == Some(false)
            && let ([latent], [keys, values]) = (&from.axes()[..], &to.parts()[..])
            && let (Some((key, heads)), Some((value, same))) =
                (keys.split_last(), values.split_last())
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
        self.fail(Diagnostic::new(expand.span, message).related(field.span, "this is the layer"))
    }
}

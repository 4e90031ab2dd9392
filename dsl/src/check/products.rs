//! Embeddings, linear layers and `linear`.

use super::item::{Item, Operand};
use super::joins::Nesting;
use super::{Checker, Outcome, every};
use crate::diagnostic::Diagnostic;
use crate::graph::{Element, Math, Op, Type, ValueId};
use crate::model::{AxisId, Contents, Dimension, Field, Place, Step};
use crate::source::Span;

pub fn per_token(axes: &[AxisId]) -> Vec<AxisId> {
    [&[AxisId::TOKENS], axes].concat()
}

impl Checker<'_> {
    pub(super) fn primitive_layer(
        &mut self,
        field: &Field,
        place: Place,
        x: &Operand,
        span: Span,
    ) -> Outcome<Item> {
        match &field.contents {
            Contents::Linear { from, to, .. } => {
                let inputs = self.linear_inputs(field, from, x)?;
                // Each part of the result is a sum of products, one for each part of the input.
                let outputs = every(to.parts().iter().enumerate().map(|(row, axes)| {
                    let terms = every(inputs.iter().enumerate().map(|(column, &input)| {
                        let place = match field.contents.is_joined() {
                            true => place.then(Step::Part(row * inputs.len() + column)),
                            false => place.clone(),
                        };
                        self.weighted(Op::Linear(place), input, axes, span)
                    }))?;
                    self.combine(Math::Add, terms, span)
                }))?;
                Ok(Nesting::of_axes(to).fill(&mut outputs.into_iter()))
            }
            Contents::Embedding { vocab, width } => {
                let ids = self.ids(x)?;
                self.weighted(Op::Embed(place, *vocab), ids, width, span)
            }
            Contents::CausalConv { channels, .. } => self.convolve(channels, &place, x, span),
            _ => unreachable!("`{}` is a primitive layer", field.name),
        }
    }

    /// A layer's result that goes straight into `as f32` is not rounded first. The operand's own
    /// statements begin at `start`.
    pub(super) fn widen_product(&mut self, start: usize, operand: &Operand) {
        if let (Some(last), &Item::Tensor(value)) =
            (self.draft.statements[start..].last(), &operand.item)
            && matches!(last.op, Op::Linear(_))
            && last.outputs == [value]
            && self.model.values[value.0].name.is_none()
        {
            self.model.values[value.0].ty.element = Element::Wide;
        }
    }

    fn linear_inputs(
        &mut self,
        field: &Field,
        from: &Dimension,
        x: &Operand,
    ) -> Outcome<Vec<ValueId>> {
        let (parts, mut rows) = (self.parts_for(x, from)?, None);
        every(parts.iter().zip(from.parts()).map(|(part, from)| {
            let value = self.floats(part)?;
            // The parts of a joined input have the same rows.
            let rows = rows.get_or_insert_with(|| self.rows_of(value));
            let (wanted, found) = ([&rows[..], &from].concat(), self.ty(value).axes);
            if found != wanted {
                let mut error =
                    self.mismatch(x.span, &self.model.show_axes(&wanted), &wanted, &found);
                if let (None, Some(axes @ [_, ..])) = (&error.help, found.strip_prefix(&rows[..]))
                    && parts.len() == 1
                {
                    let side = self.model.show_axes(axes).replace(']', " -> ..]");
                    error = error.help(format!("a layer that takes this is a `Linear{side}`"));
                }
                return self.fail(error.related(
                    field.span,
                    format!("this layer takes `{}`", self.model.show_axes(&wanted)),
                ));
            }
            self.cast(value, Element::Narrow, x.span)
        }))
    }

    /// `x` is `[tokens, batch.., over..]`, and the weight has those axes and more, in any order.
    pub(super) fn weight_product(
        &mut self,
        x: &Operand,
        weight: &Operand,
        over: Option<&Operand>,
        span: Span,
    ) -> Outcome<Item> {
        let value = self.rows(x)?;
        let Item::Weight(place, ty) = &weight.item else {
            return self.expected("a weight", weight);
        };
        if ty.element == Element::Wide {
            return self.error(
                weight.span,
                "a product with an `f32` weight is not implemented yet",
            );
        }
        let summed = match (over, &self.model[self.model.field_at(place)].contents) {
            (Some(over), _) => {
                let axes = self.axes(over)?;
                self.plain(axes, over.span)?
            }
            (None, Contents::Weight { shape, .. }) => {
                let last = shape.last().into_iter().flat_map(Dimension::axes);
                ty.axes
                    .iter()
                    .copied()
                    .filter(|axis| last.clone().any(|other| other == *axis))
                    .collect()
            }
            (None, _) => unreachable!("a weight is declared as one"),
        };
        let shared = self.ty(value).axes.split_off(self.rows_of(value).len());
        let batch = shared.strip_suffix(&summed[..]);
        let Some(batch) = batch.filter(|_| shared.iter().all(|axis| ty.axes.contains(axis))) else {
            let [weight, summed] = [&ty.axes, &summed].map(|axes| self.model.show_axes(axes));
            let message = format!(
                "cannot multiply `{}` by `{weight}` over `{summed}`",
                self.shape(value)
            );
            let help = "the input ends in the axes that are summed over, and the weight has all its axes but `tokens`";
            return self.fail(Diagnostic::new(span, message).help(help));
        };
        let new = ty.axes.iter().filter(|axis| !shared.contains(axis));
        let axes = Vec::from_iter(batch.iter().chain(new).copied());
        self.weighted(Op::Product(place.clone(), summed), value, &axes, span)
    }

    /// The axes that a product with this input keeps.
    fn rows_of(&self, input: ValueId) -> Vec<AxisId> {
        per_token(self.model.token_axis(&self.ty(input).axes).as_slice())
    }

    fn weighted(&mut self, op: Op, input: ValueId, axes: &[AxisId], span: Span) -> Outcome<Item> {
        let ty = Type {
            element: Element::Narrow,
            axes: [&self.rows_of(input), axes].concat(),
        };
        self.operation(op, &[input], ty, span).map(Item::Tensor)
    }
}

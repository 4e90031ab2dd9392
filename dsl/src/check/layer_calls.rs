//! Calls of the built-in layers.

use super::item::{Item, Operand};
use super::joins::Nesting;
use super::{Checker, Outcome, every};
use crate::graph::{Element, Math, Op, Type, ValueId};
use crate::model::{AxisId, Contents, Dimension, Field, Place, Step};
use crate::primitive::{Call, Operands, Primitive, Reads, Rule, Setting};
use crate::source::Span;

pub static EMBED: Primitive = Primitive {
    name: "embed",
    operands: Operands::Named(&["ids"]),
    result: None,
    reads: Reads::EveryRow,
    effect: None,
    computes: true,
    rule: |shapes| Rule {
        sums_over: shapes.layer_inputs.clone(),
        weight_has_sides: true,
        ..Rule::default()
    },
};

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
                // Each part of the result is a sum of matmuls, one for each part of the input.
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
            Contents::Embedding { width, .. } => {
                let ids = self.ids_or_indices(x)?;
                let call = Call {
                    primitive: &EMBED,
                    settings: vec![Setting::Layer(place)],
                };
                self.weighted(Op::Primitive(call), ids, width, span)
            }
            Contents::CausalConv { channels, .. } => self.convolve(channels, &place, x, span),
            Contents::Conv2d { from, to, .. } => self.conv2d(from, to, place, x, span),
            _ => unreachable!("`{}` is a primitive layer", field.name),
        }
    }

    /// In a dense batch, ids are numbers like any other.
    fn ids_or_indices(&mut self, x: &Operand) -> Outcome<ValueId> {
        if !self.is_dense() {
            return self.ids(x);
        }
        let value = self.floats(x)?;
        let Type { element, axes } = self.ty(value);
        match element == Element::Wide && axes == self.rows_of(value) {
            true => Ok(value),
            false => self.expected("ids: an `f32` for each token or sample", x),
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

    /// The axes that a matmul with this input keeps.
    pub fn rows_of(&self, input: ValueId) -> Vec<AxisId> {
        per_token(self.model.token_axis(&self.ty(input).axes).as_slice())
    }

    pub fn weighted(
        &mut self,
        op: Op,
        input: ValueId,
        axes: &[AxisId],
        span: Span,
    ) -> Outcome<Item> {
        let ty = Type {
            element: Element::Narrow,
            axes: [&self.rows_of(input), axes].concat(),
        };
        self.operation(op, &[input], ty, span).map(Item::Tensor)
    }
}

//! Decides the format and the layout of layers, by their tensors or, where there are none, by their names.

use itertools::Itertools;

use super::{Quantization, Quantized, Role, columns, fit};
use crate::checkpoint::{LayerScheme, Scheme};
use crate::core::{Element, Layout};
use crate::graph::matching;
use crate::graph::model::{Axis, Weight};

#[derive(Clone, Copy, Debug)]
pub(super) struct Decision {
    pub are_alike: bool,
    pub quantized: Option<Quantized>,
}

/// How one tensor is quantised.
#[derive(PartialEq)]
struct Found {
    scheme: LayerScheme,
    /// Of each of the layer's inputs, in act-order.
    groups: Option<Vec<u32>>,
    /// Whether its blocks run along the layer's inputs.
    runs_along_inputs: bool,
}

impl Quantization {
    /// A list of experts is quantised if any of them is, and stays packed if all are in one format.
    pub(super) fn decide(&self, scheme: &Scheme, weights: &[&Weight], role: Role) -> Decision {
        let (checkpoint, held) = (&self.checkpoint, weights[0].experts.map_or(0..1, Axis::run));
        let goes_by_names = self.converts || checkpoint.is_bare_config();
        let of_expert = |expert| {
            let of_weight = |weight: &&Weight| match goes_by_names {
                true => self.named(scheme, weight, role),
                false => self.stored(weight, expert),
            };
            Vec::from_iter(weights.iter().map(of_weight))
        };
        let asked = held
            .clone()
            .take(if goes_by_names { 1 } else { held.len() });
        let experts = Vec::from_iter(asked.map(of_expert));
        let are_alike = experts.iter().all(|layers| layers.iter().all_equal());
        let quantized = experts.iter().flatten().flatten().next().map(|first| {
            let is_like_first = |found: &&Found| {
                (found.scheme.format, found.scheme.inputs)
                    == (first.scheme.format, first.scheme.inputs)
            };
            let is_adapted = |(expert, weight): (usize, &&Weight)| {
                !checkpoint
                    .updates(&weight.of_expert(expert).name)
                    .is_empty()
            };
            let may_pack = role != Role::Batched
                && are_alike
                && (self.converts || !held.clone().cartesian_product(weights).any(is_adapted));
            let firsts: Option<Vec<&Found>> = experts
                .iter()
                .map(|layers| layers[0].as_ref().filter(is_like_first))
                .collect();
            Quantized {
                scheme: first.scheme,
                is_converted: self.converts,
                layout: firsts
                    .filter(|_| may_pack)
                    .and_then(|it| self.layout(weights, held.start, &it)),
            }
        });
        Decision {
            are_alike,
            quantized,
        }
    }

    /// As in published checkpoints, what is quantised is the body of the model.
    fn named(&self, scheme: &Scheme, weight: &Weight, role: Role) -> Option<Found> {
        let name = &weight.of_expert(0).stored_names[0];
        let is_listed = name.split('.').any(|word| word.parse::<usize>().is_ok());
        let suits = role == Role::Ordinary || role == Role::Batched && !self.converts;
        let scheme = scheme.of_weight(name).filter(|_| is_listed && suits)?;
        Some(Found {
            scheme,
            groups: scheme.scattered_groups(weight.input_count()),
            runs_along_inputs: true,
        })
    }

    /// A faulty tensor is refused when the weights are checked.
    fn stored(&self, weight: &Weight, expert: usize) -> Option<Found> {
        let of_expert = matching::for_expert(&self.checkpoint, weight, expert);
        let tensor = matching::quantized(&self.checkpoint, &of_expert).ok()??;
        Some(Found {
            scheme: tensor.scheme,
            runs_along_inputs: tensor.grid.is_swapped == weight.is_transposed()
                && tensor.grid.length == weight.input_count(),
            groups: tensor.groups,
        })
    }

    fn layout(
        &self,
        weights: &[&Weight],
        first_expert: usize,
        experts: &[&Found],
    ) -> Option<Layout> {
        let format = experts[0].scheme.format;
        match format.element {
            Element::E4M3 => {
                let first =
                    |weight: &&Weight| matching::for_expert(&self.checkpoint, weight, first_expert);
                fit::packed(
                    format,
                    &Vec::from_iter(weights.iter().map(first)),
                    self.converts,
                )
                .map(Layout::Packed)
            }
            Element::E2M1 | Element::Int4 if experts.iter().all(|it| it.runs_along_inputs) => {
                let inputs = weights
                    .iter()
                    .map(|it| it.stored_inputs())
                    .all_equal_value()
                    .ok()??;
                let orders = experts.iter().map(|it| it.groups.as_deref()).dedup();
                let groups =
                    Vec::from_iter(orders.map(|it| columns::groups_of(&inputs, format, it)));
                let rows = weights
                    .iter()
                    .map(|it| Axis::held(&it.rows_and_columns().0))
                    .sum();
                (!inputs.is_empty())
                    .then(|| Layout::Tiled(columns::tiled(format, self.dtype, rows, &groups)))
            }
            Element::E2M1 | Element::Int4 | Element::Int8 => None,
        }
    }
}

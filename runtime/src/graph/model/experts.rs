//! Lists of experts, and the two ways in which checkpoints store them.

use super::axis::Axis;
use super::layers::{Joined, Linear};
use super::listing::Layer;
use super::loader::Loader;
use super::weight::Weight;
use crate::core::Result;

/// Stands for an expert's index in the names of its weights.
pub(super) const ANY_EXPERT: &str = "*";

/// The experts of one list that a rank holds. They differ only in their weights' values, so one
/// block `T` stands for all. It has axes `A` of its own, since other ranks split it than the rest.
pub struct Experts<T, A> {
    pub(crate) block: T,
    pub(crate) axes: A,
    pub(crate) held: Axis,
}

/// A layer's place in a tensor that holds it for every expert.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Stack {
    pub name: &'static str,
    /// Equal layers lie one after another along their outputs.
    pub part: usize,
    pub parts: usize,
}

/// Where one expert's tensor lies in a stack: in runs of `chunk` elements, `pitch` apart.
#[derive(Clone, Copy)]
pub(crate) struct PlaceInStack {
    first: usize,
    chunk: usize,
    pitch: usize,
}

impl PlaceInStack {
    /// Which of the expert's elements this one of the stack's is.
    pub fn own_index(self, at: usize) -> usize {
        (at - self.first) / self.pitch * self.chunk + (at - self.first) % self.pitch
    }
}

impl<T, A> Experts<T, A> {
    pub fn load(
        at: &Loader,
        count: i64,
        axes: impl FnOnce(&Loader) -> Result<A>,
        block: impl FnOnce(&Loader, &A) -> Result<T>,
    ) -> Result<Self> {
        let at = at.any_expert(count)?;
        let axes = axes(&at)?;
        Ok(Self {
            block: block(&at, &axes)?,
            axes,
            held: at.experts.expect("this is an expert's place"),
        })
    }
}

impl<T: Layer, A> Layer for Experts<T, A> {
    fn weights(&self) -> Vec<&Weight> {
        self.block.weights()
    }
}

impl Linear {
    /// Where a checkpoint stacks experts, this layer is part `part` of `parts` in the tensor `name`.
    #[doc(hidden)]
    pub fn stacked(mut self, name: &'static str, part: usize, parts: usize) -> Self {
        for weight in [&mut self.weight].into_iter().chain(&mut self.bias) {
            weight.stack = Some(Stack { name, part, parts });
        }
        self
    }
}

impl Joined<Linear> {
    #[doc(hidden)]
    pub fn stacked(self, name: &'static str, part: usize, parts: usize) -> Self {
        let stacked = |layer: Linear| layer.stacked(name, part, parts);
        Self(self.0.into_iter().map(stacked).collect())
    }
}

impl Weight {
    /// One expert's, in a tensor of its own such as `experts.3.up.weight`.
    pub(crate) fn of_expert(&self, expert: usize) -> Self {
        let index = expert.to_string();
        let rename = |name: &String| {
            let segment = |segment| {
                if segment == ANY_EXPERT {
                    &index[..]
                } else {
                    segment
                }
            };
            Vec::from_iter(name.split('.').map(segment)).join(".")
        };
        Self {
            name: rename(&self.name),
            stored_names: self.stored_names.iter().map(rename).collect(),
            experts: None,
            ..self.clone()
        }
    }

    /// One expert's, in a tensor such as `experts.up` whose first dimension runs over the experts.
    pub(crate) fn in_stack(&self, expert: usize) -> Self {
        let place = self.place_in_stack(expert);
        let spread = |at: usize| at / place.chunk * place.pitch + at % place.chunk;
        let mut shape = self.stored_shape.clone();
        shape[self.output_dimension.unwrap_or(0)] *= place.pitch / place.chunk;
        shape.insert(0, self.experts.map_or(1, |experts| experts.whole));
        let names = self.stored_names.iter();
        Self {
            stored_names: names.flat_map(|name| self.stacked_names(name)).collect(),
            stored_shape: shape,
            name: self.of_expert(expert).name,
            offset: place.first + spread(self.offset),
            strides: self.strides.iter().copied().map(spread).collect(),
            experts: None,
            ..self.clone()
        }
    }

    pub(crate) fn place_in_stack(&self, expert: usize) -> PlaceInStack {
        let (part, parts) = self.stack.map_or((0, 1), |stack| (stack.part, stack.parts));
        let elements = |from: usize| self.stored_shape[from..].iter().product::<usize>();
        let chunk = elements(self.output_dimension.unwrap_or(0));
        PlaceInStack {
            first: expert * parts * elements(0) + part * chunk,
            chunk,
            pitch: chunk * parts,
        }
    }

    /// For a layer's weight in an expert: each name of the tensor that holds it for all experts.
    pub(crate) fn stack_names(&self) -> impl Iterator<Item = String> {
        let is_layer = self.experts.is_some() && self.output_dimension.is_some();
        let names = self.stored_names.iter().filter(move |_| is_layer);
        names.map(|name| {
            let [_, bare] = self.stacked_names(name);
            bare
        })
    }

    /// A stack is often a bare parameter, without `.weight`.
    fn stacked_names(&self, name: &str) -> [String; 2] {
        let mut path = Vec::from_iter(name.split('.').filter(|&segment| segment != ANY_EXPERT));
        let kind = path
            .pop()
            .expect("a layer's tensor is its weight or its bias");
        if let Some((stack, layer)) = self.stack.zip(path.last_mut()) {
            *layer = stack.name;
        }
        let layer = path.join(".");
        match kind {
            "weight" => [format!("{layer}.weight"), layer],
            _ => [format!("{layer}.{kind}"), format!("{layer}_{kind}")],
        }
    }
}

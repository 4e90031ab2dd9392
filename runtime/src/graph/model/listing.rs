//! Listing the weights that a layer names.

use super::axis::Axis;
use super::layers::{CausalConv, Conv2d, Embedding, Joined, Linear};
use super::loader::{LayerPath, Loader};
use super::weight::Weight;
use crate::core::mapping::Mapping;
use crate::core::{Error, Result};

/// Something that names weights. `#[derive(Layer)]` implements it if every loaded field does.
pub trait Layer {
    /// In the order of the fields. A joined tensor comes once for each part, and a tied layer
    /// lists the embedding's table.
    fn weights(&self) -> Vec<&Weight>;
}

impl Layer for Weight {
    fn weights(&self) -> Vec<&Weight> {
        vec![self]
    }
}

impl Layer for LayerPath {
    fn weights(&self) -> Vec<&Weight> {
        Vec::new()
    }
}

impl Layer for Linear {
    fn weights(&self) -> Vec<&Weight> {
        [&self.weight].into_iter().chain(&self.bias).collect()
    }
}

impl Layer for CausalConv {
    fn weights(&self) -> Vec<&Weight> {
        [&self.weight].into_iter().chain(&self.bias).collect()
    }
}

impl Layer for Conv2d {
    fn weights(&self) -> Vec<&Weight> {
        self.linear.weights()
    }
}

impl Layer for Embedding {
    fn weights(&self) -> Vec<&Weight> {
        vec![&self.table]
    }
}

impl<T: Layer> Layer for Joined<T> {
    fn weights(&self) -> Vec<&Weight> {
        self.0.weights()
    }
}

impl<T: Layer> Layer for Vec<T> {
    fn weights(&self) -> Vec<&Weight> {
        self.iter().flat_map(T::weights).collect()
    }
}

impl<T: Layer> Layer for Option<T> {
    fn weights(&self) -> Vec<&Weight> {
        self.iter().flat_map(T::weights).collect()
    }
}

impl Weight {
    /// The tensor's name in the checkpoint, with every optional prefix.
    pub fn name(&self) -> &str {
        &self.stored_names[0]
    }

    /// The shape of the whole tensor in the checkpoint.
    pub fn shape(&self) -> Vec<usize> {
        self.stored_shape()
    }

    /// How many of its elements this rank holds.
    pub fn held(&self) -> usize {
        Axis::held(&self.shape.concat()) * Axis::held(self.experts.as_slice())
    }
}

impl Loader {
    /// The root of a checkpoint's names, as one rank of a mapping sees it.
    pub fn for_rank(mapping: &Mapping, rank: usize) -> Result<Self> {
        let found = mapping.ranks()?.into_iter().nth(rank).map(Self::new);
        found.ok_or_else(|| Error::Request(format!("{} has no rank {rank}", mapping.degrees())))
    }
}

//! The layers that are primitives.

use super::axis::MAX_SIZE;
use super::{Axis, Loader};
use crate::{Error, Result};

const MAX_ELEMENTS: usize = 1 << 40;

/// One rank's slice of a tensor in the checkpoint.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Weight {
    pub(crate) name: String,
    /// The axes whose product is each stored dimension.
    pub(crate) shape: Vec<Vec<Axis>>,
    pub(crate) wide: bool,
}

impl Weight {
    pub fn load(at: &Loader, shape: &[&[Axis]]) -> Result<Self> {
        let weight = Self {
            name: at.path.clone(),
            shape: shape.iter().map(|axes| axes.to_vec()).collect(),
            wide: false,
        };
        let stored = weight.stored_shape();
        if stored.iter().any(|&size| size > MAX_SIZE) || product(&stored) > MAX_ELEMENTS {
            let name = &weight.name;
            return Err(Error::Model(format!(
                "`{name}` would be too large: {stored:?}"
            )));
        }
        Ok(weight)
    }

    /// Keeps the values in f32, whatever the run's type.
    pub fn wide(self) -> Self {
        Self { wide: true, ..self }
    }

    pub(crate) fn stored_shape(&self) -> Vec<usize> {
        let whole = |axes: &Vec<Axis>| product(&Vec::from_iter(axes.iter().map(|axis| axis.whole)));
        self.shape.iter().map(whole).collect()
    }

    /// The axes of the first stored dimension, and those of all the others.
    pub(crate) fn rows_and_columns(&self) -> (Vec<Axis>, Vec<Axis>) {
        match self.shape.split_first() {
            Some((rows, columns)) => (rows.clone(), columns.concat()),
            None => Default::default(),
        }
    }
}

fn product(sizes: &[usize]) -> usize {
    sizes
        .iter()
        .fold(1, |product, &size| product.saturating_mul(size))
}

/// `x * weight^T + bias`.
pub struct Linear {
    pub(crate) weight: Weight,
    pub(crate) bias: Option<Weight>,
}

impl Linear {
    pub fn load(at: &Loader, from: &[Axis], to: &[Axis], bias: bool) -> Result<Self> {
        Ok(Self {
            weight: Weight::load(&at.child("weight"), &[to, from])?,
            bias: bias
                .then(|| Weight::load(&at.child("bias"), &[to]))
                .transpose()?,
        })
    }

    /// Reads the embedding's table in place of a weight of its own.
    pub fn tied(mut self, embedding: Option<&Embedding>) -> Self {
        if let Some(embedding) = embedding {
            self.weight.name.clone_from(&embedding.table.name);
        }
        self
    }
}

/// A table with a row for each token id.
pub struct Embedding {
    pub(crate) table: Weight,
    pub(crate) vocab: Axis,
}

impl Embedding {
    pub fn load(at: &Loader, vocab: Axis, width: &[Axis]) -> Result<Self> {
        let table = Weight::load(&at.child("weight"), &[&[vocab], width])?;
        Ok(Self { table, vocab })
    }
}

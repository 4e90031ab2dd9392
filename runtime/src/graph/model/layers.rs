//! The layers that are primitives.

use std::ops::Index;
use std::sync::Arc;

use super::axis::Axis;
use super::dimension::Dimension;
use super::loader::Loader;
use super::weight::Weight;
use crate::core::{Error, Result};

/// One GPU thread keeps a window of so many inputs in its registers.
const MAX_TAPS: i64 = 16;

/// The parts of a weight or of a linear layer that is stored joined. Each is split by itself.
pub struct Joined<T>(pub(super) Vec<T>);

impl<T> Index<usize> for Joined<T> {
    type Output = T;

    fn index(&self, part: usize) -> &T {
        &self.0[part]
    }
}

/// `x * weight^T + bias`.
pub struct Linear {
    pub(crate) weight: Weight,
    pub(crate) bias: Option<Weight>,
}

impl Linear {
    /// Names `weight`, which is stored as `[to, from]`, and `bias` if there is one.
    pub fn load(at: &Loader, from: &[Axis], to: &[Axis], bias: bool) -> Result<Self> {
        let bias = bias.then(|| Weight::load(&at.child("bias"), &[to]));
        Ok(Self::new(
            Weight::load(&at.child("weight"), &[to, from])?,
            bias.transpose()?,
        ))
    }

    fn new(mut weight: Weight, bias: Option<Weight>) -> Self {
        weight.output_dimension = Some(0);
        let bias = bias.map(|bias| Weight {
            is_linear_bias: true,
            ..bias
        });
        Self { weight, bias }
    }

    /// For a weight that is stored as `[from, to]`.
    pub fn transposed(self) -> Self {
        Self {
            weight: self.weight.transposed(),
            ..self
        }
    }

    /// Reads the embedding's table, unless the checkpoint has a weight for it that differs.
    pub fn tied(mut self, embedding: Option<&Embedding>) -> Self {
        if let Some(embedding) = embedding.filter(|it| !it.untied.contains(&self.weight.name)) {
            let table = embedding.table.stored_names.clone();
            self.weight.untied_names = std::mem::replace(&mut self.weight.stored_names, table);
        }
        self
    }
}

impl Joined<Linear> {
    /// A layer from each part of `from`, for each part of `to`. The first of each has the bias.
    pub fn load(at: &Loader, from: Dimension, to: Dimension, bias: bool) -> Result<Self> {
        let inputs = from.parts.len();
        let biases = Joined::<Weight>::load(&at.child("bias"), std::slice::from_ref(&to));
        let (weights, biases) = (
            Joined::<Weight>::load(&at.child("weight"), &[to, from])?,
            biases?,
        );
        let layer = |(n, weight)| {
            Linear::new(
                weight,
                (bias && n % inputs == 0).then(|| biases[n / inputs].clone()),
            )
        };
        Ok(Self(weights.0.into_iter().enumerate().map(layer).collect()))
    }

    pub fn transposed(self) -> Self {
        Self(self.0.into_iter().map(Linear::transposed).collect())
    }
}

/// A table with a row for each token id.
pub struct Embedding {
    pub(crate) table: Weight,
    pub(crate) vocab: Axis,
    pub(crate) untied: Arc<[String]>,
}

impl Embedding {
    /// Names `weight`, which is stored as `[vocab, width]`.
    pub fn load(at: &Loader, vocab: Axis, width: &[Axis]) -> Result<Self> {
        let table = Weight::load(&at.child("weight"), &[&[vocab], width])?;
        Ok(Self {
            table,
            vocab,
            untied: at.untied.clone(),
        })
    }
}

/// A weighted sum of each channel's last inputs.
pub struct CausalConv {
    pub(crate) weight: Weight,
    pub(crate) bias: Option<Weight>,
}

impl CausalConv {
    /// Names `weight`, which is stored as `[channels, 1, taps]`, and `bias` if there is one.
    pub fn load(at: &Loader, channels: &[Axis], taps: i64, bias: bool) -> Result<Self> {
        let channels = Dimension::product(channels.iter().copied());
        Ok(Joined::<Self>::load(at, channels, taps, bias)?.0.remove(0))
    }
}

impl Joined<CausalConv> {
    pub fn load(at: &Loader, channels: Dimension, taps: i64, bias: bool) -> Result<Self> {
        if !(1..=MAX_TAPS).contains(&taps) {
            return Err(Error::Model(format!(
                "a convolution has 1 to {MAX_TAPS} taps, not {taps}"
            )));
        }
        let shape = [
            channels,
            Axis::unsplit("inputs", 1).into(),
            Axis::new("taps", taps)?.into(),
        ];
        let weights = Joined::<Weight>::load(&at.child("weight"), &shape)?.wide();
        let biases = Joined::<Weight>::load(&at.child("bias"), &shape[..1])?.wide();
        let layer = |(weight, own)| CausalConv {
            weight,
            bias: bias.then_some(own),
        };
        Ok(Self(
            weights.0.into_iter().zip(biases.0).map(layer).collect(),
        ))
    }
}

/// A 2-D convolution with a stride of 1, padded with zeros so that the grid keeps its size.
pub struct Conv2d {
    /// Its inputs are a window's pixels, each with all its channels.
    pub(crate) linear: Linear,
    pub(crate) size: usize,
}

impl Conv2d {
    /// Names `weight`, which is stored as `[to, from, size, size]`, and `bias` if there is one.
    pub fn load(at: &Loader, from: &[Axis], to: &[Axis], size: i64, bias: bool) -> Result<Self> {
        if !(1..MAX_TAPS).contains(&size) || size % 2 == 0 {
            return Err(Error::Model(format!(
                "a `Conv2d` has an odd size below {MAX_TAPS}, not {size}"
            )));
        }
        let window = ["window row", "window column"].map(|name| Axis::unsplit(name, size as usize));
        let mut linear = Linear::load(at, &[from, &window].concat(), to, bias)?;
        linear.weight = linear.weight.with_columns_rotated(window.len());
        Ok(Self {
            linear,
            size: size as usize,
        })
    }
}

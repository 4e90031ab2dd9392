//! The elements of one whole tensor, stored or random.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::ops::Range;

use super::quantized_values::{QuantizedValues, RandomCodes};
use crate::checkpoint::{Checkpoint, LayerScheme};
use crate::core::{Dtype, Result, uniform};
use crate::graph::matching;
use crate::graph::model::Weight;

pub(super) enum Values<'a> {
    Stored { dtype: Dtype, bytes: &'a [u8] },
    Random { seed: u64, mean: f32, spread: f32 },
    Quantized(QuantizedValues<'a>),
}

impl<'a> Values<'a> {
    /// `None` if the checkpoint lacks the weight.
    pub fn stored(checkpoint: &'a Checkpoint, weight: &Weight) -> Result<Option<Self>> {
        let Some((name, tensor)) = matching::find(checkpoint, weight) else {
            return Ok(None);
        };
        Ok(Some(match matching::quantized(checkpoint, weight)? {
            Some(quantized) => {
                quantized.check()?;
                Self::Quantized(QuantizedValues::Stored(Box::new(quantized)))
            }
            None => Self::Stored {
                dtype: tensor.readable_type(name)?,
                bytes: tensor.bytes,
            },
        }))
    }

    /// Matrices keep the size of their inputs, and vectors vary around 1. Biases of matmuls and routers are small, or
    /// they would drown what tells tokens apart, and routers would send all to the same experts.
    pub fn random(weight: &Weight, scheme: Option<LayerScheme>) -> Self {
        let (name, mut hasher) = (&weight.stored_names[0], DefaultHasher::new());
        name.as_str().hash(&mut hasher);
        let (mean, spread) = match weight.stored_shape()[..] {
            [_, .., fan_in] => (0.0, (12.0 / fan_in as f32).sqrt()),
            _ if name.ends_with("_bias") => (0.0, 0.1),
            [len] if weight.is_linear_bias => (0.0, (4.0 / (len as f32).sqrt()).min(0.5)),
            _ => (1.0, 1.0),
        };
        let seed = hasher.finish();
        match scheme {
            Some(scheme) => Self::Quantized(QuantizedValues::Random(RandomCodes::new(
                weight, scheme, seed, spread,
            ))),
            None => Self::Random { seed, mean, spread },
        }
    }

    pub fn copy(&self, elements: Range<usize>, to: Dtype, out: &mut [u8]) {
        match *self {
            Self::Stored { dtype, bytes } => {
                let bytes = &bytes[elements.start * dtype.size()..elements.end * dtype.size()];
                if dtype == to {
                    return out.copy_from_slice(bytes);
                }
                to.encode_all(&dtype.decode_all(bytes), out);
            }
            Self::Random { seed, mean, spread } => {
                encode(
                    elements.map(|index| mean + spread * (uniform(seed, index as u64) - 0.5)),
                    to,
                    out,
                );
            }
            Self::Quantized(ref quantized) => {
                encode(elements.map(|index| quantized.value(index)), to, out)
            }
        }
    }
}

fn encode(values: impl Iterator<Item = f32>, to: Dtype, out: &mut [u8]) {
    to.encode_all(&Vec::from_iter(values), out);
}

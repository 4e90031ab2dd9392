//! The elements of one whole tensor, stored or random.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::ops::Range;

use crate::checkpoint::{Checkpoint, QuantizedTensor, StoredTensor};
use crate::core::{Dtype, Element, FP4, FP8, Format, Result, Scale, uniform};

/// The largest input that the static scales of random weights expect.
const RANDOM_INPUT_PEAK: f32 = 8.0;

pub(super) enum Values<'a> {
    Stored { dtype: Dtype, bytes: &'a [u8] },
    Random { seed: u64, mean: f32, spread: f32 },
    Quantized(QuantizedValues<'a>),
}

/// A quantised tensor.
pub(super) enum QuantizedValues<'a> {
    Stored(QuantizedTensor<'a>),
    Random {
        format: Format,
        seed: u64,
        spread: f32,
        length: usize,
    },
}

impl<'a> Values<'a> {
    pub fn stored(
        checkpoint: &'a Checkpoint,
        name: &str,
        tensor: StoredTensor<'a>,
    ) -> Result<Self> {
        Ok(match checkpoint.quantized(name, tensor)? {
            Some(quantized) => Self::Quantized(QuantizedValues::Stored(quantized)),
            None => Self::Stored {
                dtype: tensor.readable_type(name)?,
                bytes: tensor.bytes,
            },
        })
    }

    /// Matrices keep the size of their inputs, and vectors vary around 1. A bias that belongs to no
    /// layer is small, or a router's would send every token to the same experts.
    pub fn random(name: &str, shape: &[usize], format: Option<Format>) -> Self {
        let mut hasher = DefaultHasher::new();
        name.hash(&mut hasher);
        let (mean, spread) = match shape {
            [_, .., fan_in] => (0.0, (12.0 / *fan_in as f32).sqrt()),
            _ if name.ends_with("_bias") => (0.0, 0.1),
            _ => (1.0, 1.0),
        };
        let seed = hasher.finish();
        match format.zip(shape.last()) {
            Some((format, &length)) => Self::Quantized(QuantizedValues::Random {
                format,
                seed,
                spread,
                length,
            }),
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

impl QuantizedValues<'_> {
    fn format(&self) -> Format {
        match self {
            Self::Stored(tensor) => tensor.format,
            Self::Random { format, .. } => *format,
        }
    }

    /// The bytes from the one with this element on, as a checkpoint has them.
    pub fn copy(&self, element: usize, out: &mut [u8]) {
        let first = element / self.format().values_per_byte();
        match *self {
            Self::Stored(ref tensor) => {
                out.copy_from_slice(&tensor.quantized[first..][..out.len()])
            }
            Self::Random { format, seed, .. } => {
                for (index, out) in (first as u64..).zip(out) {
                    *out = match format.element {
                        Element::E2M1 => (256.0 * uniform(seed, index)) as u8,
                        Element::E4M3 => {
                            FP8.encode(2.0 * FP8.largest * (uniform(seed, index) - 0.5))
                        }
                    };
                }
            }
        }
    }

    pub fn block_scale(&self, element: usize) -> f32 {
        let (format, seed, spread, length) = match *self {
            Self::Stored(ref tensor) => return tensor.block_scale(element),
            Self::Random {
                format,
                seed,
                spread,
                length,
            } => (format, seed, spread, length),
        };
        let gain = |row: usize| {
            0.5 + uniform(
                !seed,
                (row * length + element % length / format.block_columns()) as u64,
            )
        };
        let gain = gain(element / length / format.block_rows());
        match format.block_scale() {
            None => 1.0,
            Some(Scale::F32) => gain * spread / (2.0 * FP8.largest),
            Some(Scale::E4M3) => FP8.round(gain * FP8.largest / 2.0, 1.0),
        }
    }

    pub fn row_scale(&self, element: usize) -> f32 {
        match *self {
            Self::Stored(ref tensor) => tensor.row_scale(element),
            Self::Random {
                format,
                seed,
                spread,
                length,
            } => {
                let gain = 0.5 + uniform(seed.rotate_left(32), (element / length) as u64);
                match (format.has_row_scales, format.block) {
                    (false, _) => 1.0,
                    (true, None) => gain * spread / (2.0 * format.largest()),
                    // Block scales are around half of their largest.
                    (true, Some(_)) => gain * spread / format.largest(),
                }
            }
        }
    }

    pub fn input_scale(&self) -> Option<f32> {
        match self {
            Self::Stored(tensor) => tensor.input_scale,
            Self::Random { format, .. } => Some(RANDOM_INPUT_PEAK / format.largest()),
        }
    }

    fn value(&self, element: usize) -> f32 {
        let mut byte = [0];
        self.copy(element, &mut byte);
        let code = match self.format().element {
            Element::E2M1 => FP4.decode(byte[0] >> (element % 2 * 4) & 15),
            Element::E4M3 => FP8.decode(byte[0]),
        };
        code * self.block_scale(element) * self.row_scale(element)
    }
}

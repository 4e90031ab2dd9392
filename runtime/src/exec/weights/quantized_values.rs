//! The codes and scales of one quantised tensor, stored or random.

use crate::checkpoint::{Grid, LayerScheme, QuantizedTensor};
use crate::core::{Element, FP8, Format, Scale, mix, uniform};
use crate::graph::model::Weight;

/// The largest input that the static scales of random weights expect.
const RANDOM_INPUT_PEAK: f32 = 8.0;

pub(super) enum QuantizedValues<'a> {
    Stored(Box<QuantizedTensor<'a>>),
    Random(RandomCodes),
}

pub(super) struct RandomCodes {
    format: Format,
    grid: Grid,
    groups: Option<Vec<u32>>,
    seed: u64,
    /// The width of the range that the weights fill.
    spread: f32,
}

impl QuantizedValues<'_> {
    fn format(&self) -> Format {
        match self {
            Self::Stored(tensor) => tensor.scheme.format,
            Self::Random(random) => random.format,
        }
    }

    /// The row and the column of one of the weight's elements.
    pub fn locate(&self, element: usize) -> (usize, usize) {
        match self {
            Self::Stored(tensor) => tensor.grid.locate(element),
            Self::Random(random) => random.grid.locate(element),
        }
    }

    /// Of each column, in act-order.
    pub fn groups(&self) -> Option<&[u32]> {
        match self {
            Self::Stored(tensor) => tensor.groups.as_deref(),
            Self::Random(random) => random.groups.as_deref(),
        }
    }

    pub fn group(&self, column: usize) -> usize {
        self.groups()
            .map_or(column / self.format().block_columns(), |all| {
                all[column] as usize
            })
    }

    /// The FP8 values from this element on.
    pub fn copy(&self, element: usize, out: &mut [u8]) {
        match self {
            Self::Stored(tensor) => out.copy_from_slice(&tensor.bytes_from(element)[..out.len()]),
            Self::Random(random) => (element..)
                .zip(out)
                .for_each(|(index, out)| *out = random.code(index)),
        }
    }

    /// What [`Self::codes`] knows a column by.
    pub fn place_of(&self, column: usize) -> usize {
        match self {
            Self::Stored(tensor) => tensor.place_of(column),
            Self::Random(_) => column,
        }
    }

    pub fn codes(&self, row: usize, places: &[usize], out: &mut [u8]) {
        match self {
            Self::Stored(tensor) => tensor.codes(row, places, out),
            Self::Random(random) => {
                let first = row * random.grid.length;
                out.iter_mut()
                    .zip(places)
                    .for_each(|(out, place)| *out = random.code(first + place));
            }
        }
    }

    pub fn block_scale(&self, row: usize, group: usize) -> f32 {
        match self {
            Self::Stored(tensor) => tensor.block_scale(row, group),
            Self::Random(random) => random.block_scale(row, group),
        }
    }

    pub fn zero_point(&self, row: usize, group: usize) -> u8 {
        match self {
            Self::Stored(tensor) => tensor.zero_point(row, group),
            Self::Random(random) => random.zero_point(row, group),
        }
    }

    pub fn row_scale(&self, row: usize) -> f32 {
        match self {
            Self::Stored(tensor) => tensor.row_scale(row),
            Self::Random(random) => random.row_scale(row),
        }
    }

    pub fn input_scale(&self) -> Option<f32> {
        match self {
            Self::Stored(tensor) => tensor.input_scale,
            Self::Random(random) => Some(RANDOM_INPUT_PEAK / random.format.largest()),
        }
    }

    pub fn value(&self, element: usize) -> f32 {
        let ((row, column), mut code) = (self.locate(element), [0]);
        self.codes(row, &[self.place_of(column)], &mut code);
        let group = self.group(column);
        self.format().decode(code[0], self.zero_point(row, group))
            * self.block_scale(row, group)
            * self.row_scale(row)
    }
}

impl RandomCodes {
    pub fn new(weight: &Weight, scheme: LayerScheme, seed: u64, spread: f32) -> Self {
        let (format, shape) = (scheme.format, weight.stored_shape());
        let is_swapped = weight.is_transposed() && format.element != Element::E4M3;
        let length = if is_swapped {
            shape[0]
        } else {
            shape[shape.len() - 1]
        };
        let height = shape.iter().product::<usize>() / length;
        let grid = Grid {
            height,
            length,
            is_swapped,
        };
        Self {
            format,
            grid,
            groups: scheme.scattered_groups(length),
            seed,
            spread,
        }
    }

    #[inline(always)]
    fn code(&self, index: usize) -> u8 {
        let bits = || mix(self.seed, index as u64) >> 32;
        let codes = 1 << self.format.bits();
        match self.format.element {
            Element::E4M3 => {
                FP8.encode(2.0 * FP8.largest * (uniform(self.seed, index as u64) - 0.5))
            }
            // The least code has no opposite, and would give the weights a mean.
            Element::Int4 | Element::Int8 if !self.format.has_zero_points => {
                (1 + ((bits() * (codes - 1)) >> 32)) as u8
            }
            _ => ((bits() * codes) >> 32) as u8,
        }
    }

    fn block_scale(&self, row: usize, group: usize) -> f32 {
        let Self { format, spread, .. } = *self;
        let gain = 0.5
            + uniform(
                !self.seed,
                (row / format.block_rows() * self.grid.length + group) as u64,
            );
        match format.block_scale() {
            None => 1.0,
            Some(Scale::Float) => gain * spread / (2.0 * format.largest()),
            Some(Scale::E4M3) => FP8.round(gain * FP8.largest / 2.0, 1.0),
            Some(Scale::E8M0) => (gain * spread / (2.0 * format.largest()))
                .log2()
                .round()
                .exp2(),
        }
    }

    fn zero_point(&self, row: usize, group: usize) -> u8 {
        let shift = match self.format.has_zero_points {
            true => {
                mix(
                    self.seed.rotate_left(16),
                    (row * self.grid.length + group) as u64,
                ) as u8
                    % 4
            }
            false => 2,
        };
        self.format.middle() - 2 + shift
    }

    fn row_scale(&self, row: usize) -> f32 {
        let Self { format, spread, .. } = *self;
        let gain = 0.5 + uniform(self.seed.rotate_left(32), row as u64);
        match (format.has_row_scales, format.block) {
            (false, _) => 1.0,
            (true, None) => gain * spread / (2.0 * format.largest()),
            // Block scales are around half of their largest.
            (true, Some(_)) => gain * spread / format.largest(),
        }
    }
}

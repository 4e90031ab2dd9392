//! Which slices of a checkpoint's tensors lie together in a rank's memory.

use std::ops::Range;
use std::sync::Arc;

use crate::core::{Dtype, Layout, Packed, Tiled};
use crate::graph::model::{Axis, Weight};
use crate::graph::quantization::Quantized;

/// Rows of a matrix start at multiples of this many elements, so that they load 16 bytes at a time.
pub(crate) const ROW_ALIGNMENT: usize = 8;

/// A rank's slices of one or more tensors, one below the other. In an expert, they come again for
/// each expert that the rank holds.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct WeightBuffer {
    pub parts: Vec<Part>,
    pub dtype: Dtype,
    pub width: usize,
    /// Elements from one row to the next. The gap holds zeros.
    pub pitch: usize,
    pub quantized: Option<Quantized>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[allow(clippy::large_enum_variant, reason = "nearly every part is stored")]
pub(crate) enum Part {
    Stored(Weight),
    /// This many rows of zeros.
    Zeros(usize),
    /// The bits of an f32 for each row.
    Constant(Arc<[u32]>),
}

impl Part {
    pub fn rows(&self) -> usize {
        match self {
            Self::Stored(weight) => Axis::held(&weight.rows_and_columns().0),
            Self::Zeros(rows) => *rows,
            Self::Constant(bits) => bits.len(),
        }
    }
}

impl WeightBuffer {
    pub fn dense(weight: &Weight, dtype: Dtype) -> Self {
        let width = Axis::held(&weight.rows_and_columns().1);
        Self {
            parts: vec![Part::Stored(weight.clone())],
            dtype,
            width,
            pitch: width,
            quantized: None,
        }
    }

    pub fn vector(parts: Vec<Part>, dtype: Dtype) -> Self {
        Self {
            parts,
            dtype,
            width: 1,
            pitch: 1,
            quantized: None,
        }
    }

    pub fn matrix<const N: usize>(weights: [&Weight; N], dtype: Dtype) -> Self {
        let width = Self::dense(weights[0], dtype).width;
        let parts = weights.map(|weight| Part::Stored(weight.clone())).to_vec();
        Self {
            parts,
            dtype,
            width,
            pitch: width.next_multiple_of(ROW_ALIGNMENT),
            quantized: None,
        }
    }

    pub fn weights(&self) -> impl Iterator<Item = &Weight> {
        self.parts.iter().filter_map(|part| match part {
            Part::Stored(weight) => Some(weight),
            Part::Zeros(_) | Part::Constant(_) => None,
        })
    }

    /// Over all its experts.
    pub fn rows(&self) -> usize {
        self.experts().len() * self.parts.iter().map(Part::rows).sum::<usize>()
    }

    pub(crate) fn experts(&self) -> Range<usize> {
        let experts = self.weights().find_map(|weight| weight.experts);
        experts.map_or(0..1, Axis::run)
    }

    pub fn layout(&self) -> Option<Layout> {
        self.quantized?.layout
    }

    /// Its layout, if that is FP8's.
    pub fn packed(&self) -> Option<Packed> {
        match self.layout()? {
            Layout::Packed(packed) => Some(packed),
            Layout::Tiled(_) => None,
        }
    }

    /// Its layout, if that has 4 bits.
    pub fn tiled(&self) -> Option<Tiled> {
        match self.layout()? {
            Layout::Tiled(tiled) => Some(tiled),
            Layout::Packed(_) => None,
        }
    }

    /// How many pieces it is read in, and the bytes of each: rows, or an expert's packed matrix.
    pub fn pieces(&self) -> (usize, usize) {
        match self.layout() {
            Some(layout) => (self.experts().len(), layout.bytes()),
            None => (self.rows(), self.pitch * self.dtype.size()),
        }
    }

    pub fn bytes(&self) -> usize {
        let (count, bytes) = self.pieces();
        count * bytes
    }
}

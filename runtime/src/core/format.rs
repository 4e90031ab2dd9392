//! Quantisation formats, as descriptions that layouts and kernels are derived from.

use std::fmt;

use super::minifloat::{FP4, FP8};

/// A value is its element, times its block's scale, times its row's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Format {
    name: &'static str,
    pub element: Element,
    pub block: Option<Block>,
    /// Whether each row has an f32 scale.
    pub has_row_scales: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Element {
    E4M3,
    E2M1,
}

/// The elements that share a scale. Of activations, a block has one row.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Block {
    pub rows: usize,
    pub columns: usize,
    pub scale: Scale,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Scale {
    F32,
    E4M3,
}

impl Format {
    pub const FP8: Self = Self {
        name: "fp8",
        element: Element::E4M3,
        block: None,
        has_row_scales: true,
    };
    pub const FP8_BLOCKS: Self = Self {
        name: "fp8 blocks",
        element: Element::E4M3,
        block: Some(Block {
            rows: 128,
            columns: 128,
            scale: Scale::F32,
        }),
        has_row_scales: false,
    };
    pub const NVFP4: Self = Self {
        name: "nvfp4",
        element: Element::E2M1,
        block: Some(Block {
            rows: 1,
            columns: 16,
            scale: Scale::E4M3,
        }),
        has_row_scales: true,
    };

    /// Kernels read at least this many columns at once.
    pub const MIN_COLUMNS: usize = 16;

    /// A rank's columns must start on a multiple of this to be packed.
    pub fn block_columns(self) -> usize {
        self.block.map_or(Self::MIN_COLUMNS, |block| block.columns)
    }

    pub fn block_rows(self) -> usize {
        self.block.map_or(1, |block| block.rows)
    }

    pub fn block_scale(self) -> Option<Scale> {
        self.block.map(|block| block.scale)
    }

    pub fn block_scale_bytes(self) -> usize {
        match self.block_scale() {
            None => 0,
            Some(Scale::F32) => size_of::<f32>(),
            Some(Scale::E4M3) => 1,
        }
    }

    pub fn values_per_byte(self) -> usize {
        match self.element {
            Element::E4M3 => 1,
            Element::E2M1 => 2,
        }
    }

    /// The most that an element times a quantised block scale can be.
    pub fn largest(self) -> f32 {
        let element = match self.element {
            Element::E4M3 => FP8.largest,
            Element::E2M1 => FP4.largest,
        };
        match self.block_scale() {
            None | Some(Scale::F32) => element,
            Some(Scale::E4M3) => element * FP8.largest,
        }
    }
}

impl fmt::Display for Format {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name)
    }
}

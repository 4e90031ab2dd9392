//! Quantisation formats, as descriptions that layouts and kernels are derived from.

use std::fmt;

use super::minifloat::{FP4, FP8};

/// A value is its element less its block's zero point, times its block's scale, times its row's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Format {
    name: &'static str,
    pub element: Element,
    pub block: Option<Block>,
    /// Whether each row has an f32 scale.
    pub has_row_scales: bool,
    /// Without them, integers are symmetric around the middle of their range.
    pub has_zero_points: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Element {
    E4M3,
    E2M1,
    Int4,
    Int8,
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
    /// Of any float type.
    Float,
    E4M3,
    /// A power of two.
    E8M0,
}

impl Format {
    pub const FP8: Self = Self {
        name: "fp8",
        element: Element::E4M3,
        block: None,
        has_row_scales: true,
        has_zero_points: false,
    };
    pub const FP8_BLOCKS: Self =
        Self::in_blocks("fp8 blocks", Element::E4M3, [128, 128], Scale::Float);
    pub const NVFP4: Self = Self {
        has_row_scales: true,
        ..Self::in_blocks("nvfp4", Element::E2M1, [1, 16], Scale::E4M3)
    };
    pub const MXFP4: Self = Self::in_blocks("mxfp4", Element::E2M1, [1, 32], Scale::E8M0);

    /// Kernels read at least this many columns at once.
    pub const MIN_COLUMNS: usize = 16;
    /// A group size that is longer than any row.
    pub const WHOLE_ROW: usize = 1 << 30;

    const fn in_blocks(
        name: &'static str,
        element: Element,
        [rows, columns]: [usize; 2],
        scale: Scale,
    ) -> Self {
        Self {
            name,
            element,
            block: Some(Block {
                rows,
                columns,
                scale,
            }),
            has_row_scales: false,
            has_zero_points: false,
        }
    }

    /// Of 4 or 8 bits.
    pub fn integers(bits: usize, group_size: usize, has_zero_points: bool) -> Self {
        let (name, element) = match bits {
            4 => ("int4", Element::Int4),
            _ => ("int8", Element::Int8),
        };
        Self {
            has_zero_points,
            ..Self::in_blocks(name, element, [1, group_size], Scale::Float)
        }
    }

    /// A rank's columns are best cut at multiples of this.
    pub fn block_columns(self) -> usize {
        self.block.map_or(Self::MIN_COLUMNS, |block| block.columns)
    }

    pub fn block_rows(self) -> usize {
        self.block.map_or(1, |block| block.rows)
    }

    pub fn block_scale(self) -> Option<Scale> {
        self.block.map(|block| block.scale)
    }

    pub fn bits(self) -> usize {
        match self.element {
            Element::E4M3 | Element::Int8 => 8,
            Element::E2M1 | Element::Int4 => 4,
        }
    }

    /// The zero point of symmetric integers.
    pub fn middle(self) -> u8 {
        1 << (self.bits() - 1)
    }

    /// An element before it is scaled. Only integers have a `zero_point`.
    #[inline(always)]
    pub fn decode(self, code: u8, zero_point: u8) -> f32 {
        match self.element {
            Element::E4M3 => FP8.decode(code),
            Element::E2M1 => FP4.decode(code),
            Element::Int4 | Element::Int8 => f32::from(code) - f32::from(zero_point),
        }
    }

    /// The most that an element times a quantised block scale can be.
    pub fn largest(self) -> f32 {
        let element = match self.element {
            Element::E4M3 => FP8.largest,
            Element::E2M1 => FP4.largest,
            Element::Int4 | Element::Int8 => self.middle().into(),
        };
        match self.block_scale() {
            Some(Scale::E4M3) => element * FP8.largest,
            None | Some(Scale::Float | Scale::E8M0) => element,
        }
    }
}

impl fmt::Display for Format {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name)
    }
}

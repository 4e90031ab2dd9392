//! x

use std::fmt;

/// An element is its code, times its block's scale, times its row's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Format {
    /// With row scales alone.
    Fp8,
    /// With an f32 scale for each 128 columns, and none for the row.
    Fp8Blocks,
    /// FP4, with an FP8 scale for each 16 columns.
    Nvfp4,
}

impl Format {
    /// A rank's columns must start on a multiple of this to be packed: a block, or else a chunk.
    pub fn block(self) -> usize {
        match self {
            Self::Fp8Blocks => 128,
            Self::Fp8 | Self::Nvfp4 => 16,
        }
    }

    pub fn codes_per_byte(self) -> usize {
        if self == Self::Nvfp4 { 2 } else { 1 }
    }

    pub fn block_scale_bytes(self) -> usize {
        match self {
            Self::Fp8 => 0,
            Self::Fp8Blocks => size_of::<f32>(),
            Self::Nvfp4 => 1,
        }
    }
}

impl fmt::Display for Format {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Fp8 => "fp8",
            Self::Fp8Blocks => "fp8 blocks",
            Self::Nvfp4 => "nvfp4",
        })
    }
}

//! Either of the layouts in which quantised weights stay in memory.

use super::packed::{Packed, read_f32};
use super::tiled::Tiled;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Layout {
    Packed(Packed),
    Tiled(Tiled),
}

macro_rules! either {
    ($layout:expr, |$it:ident| $body:expr) => {
        match $layout {
            Layout::Packed($it) => $body,
            Layout::Tiled($it) => $body,
        }
    };
}

impl Layout {
    pub fn rows(self) -> usize {
        either!(self, |it| it.rows)
    }

    pub fn bytes(self) -> usize {
        either!(self, |it| it.bytes())
    }

    pub fn row_scales_at(self) -> usize {
        either!(self, |it| it.row_scales_at())
    }

    pub fn input_scale_at(self) -> usize {
        either!(self, |it| it.input_scale_at())
    }

    pub fn input_scale(self, bytes: &[u8]) -> f32 {
        read_f32(bytes, self.input_scale_at())
    }

    pub fn row_scale(self, bytes: &[u8], row: usize) -> f32 {
        either!(self, |it| it.row_scale(bytes, row))
    }

    #[inline(always)]
    pub fn widen(self, bytes: &[u8], row: usize, out: &mut [f32]) {
        either!(self, |it| it.widen(bytes, row, out))
    }
}

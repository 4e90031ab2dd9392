//! Whether a region can be the prologue or the epilogue of another kernel.

use crate::cuda::lower::Matcher;
use crate::graph::Matrix;
use crate::graph::ops::{Op, Operand, Region};

/// Every block of a matmul repeats its prologue, token by token. Beyond this many tokens, a
/// kernel of its own is quicker.
pub(crate) const PROLOGUE_TOKENS: usize = 2;

/// Which output of the region is `x`, row for row.
pub(crate) fn gives_rows(region: &Region, x: Matrix) -> Option<usize> {
    let index = region.output_in(x.buffer)?;
    (region.width() == x.width && region.lies_in_rows(&region.outputs[index], x)).then_some(index)
}

/// Which output of the region is `x`, if the region can be the prologue that makes it.
pub(crate) fn prologue_output(region: &Region, x: Matrix) -> Option<usize> {
    gives_rows(region, x).filter(|_| x.rows <= PROLOGUE_TOKENS)
}

/// Whether the region can be an epilogue: it is pointwise, and reads equal parts of `out` that
/// share a tile of 16 weight rows evenly.
pub(crate) fn finishes(region: &Region, out: Matrix) -> bool {
    let width = region.width();
    let mut parts = region
        .inputs
        .iter()
        .filter(|input| input.buffer() == Some(out.buffer))
        .peekable();
    !region.reduces
        && region.combine.is_none()
        && [1, 2, 4, 8, 16]
            .iter()
            .any(|parts| parts * width == out.width)
        && parts.peek().is_some()
        && parts.all(|part| part.offset % width == 0 && region.lies_in_rows(part, out))
}

/// Only one block writes a prologue's outputs, so the others cannot read them in the same launch.
pub(crate) fn reads_from(region: &Region, earlier: &Region) -> bool {
    let is_written = |input: &Operand| {
        earlier
            .outputs
            .iter()
            .any(|output| output.storage == input.storage)
    };
    region.inputs.iter().any(is_written)
}

impl<'a> Matcher<'a> {
    pub fn epilogue(&self, out: Matrix, next: &'a [Op]) -> Option<&'a Region> {
        match next {
            [Op::Fused(region), ..] if self.has_one_reader(out) && finishes(region, out) => {
                Some(region)
            }
            _ => None,
        }
    }
}

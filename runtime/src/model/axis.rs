use std::ops::Range;

use crate::{Error, Result};

/// No axis, and no product of axes in one dimension of a tensor, is longer.
pub(super) const MAX_SIZE: usize = 1 << 24;

/// A named axis, and the run of it that this rank holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Axis {
    pub(crate) name: &'static str,
    pub(crate) whole: usize,
    pub(crate) start: usize,
    pub(crate) len: usize,
    /// Whether it is dealt out over ranks, even if this one got all of it.
    pub(crate) dealt: bool,
}

impl Axis {
    /// An axis that every rank holds whole.
    pub fn new(name: &'static str, size: i64) -> Result<Self> {
        match usize::try_from(size) {
            Ok(size @ 1..=MAX_SIZE) => Ok(Self::unsplit(name, size)),
            _ => Err(Error::Model(format!(
                "the axis `{name}` would have size {size}, which is not between 1 and {MAX_SIZE}"
            ))),
        }
    }

    /// The size over all ranks.
    pub fn size(self) -> i64 {
        self.whole as i64
    }

    pub(crate) fn unsplit(name: &'static str, size: usize) -> Self {
        Self {
            name,
            whole: size,
            start: 0,
            len: size,
            dealt: false,
        }
    }

    pub(crate) fn is_split(self) -> bool {
        self.len < self.whole
    }

    /// How many elements of a product of axes this rank holds.
    pub(crate) fn held(axes: &[Self]) -> usize {
        axes.iter().map(|axis| axis.len).product()
    }

    /// The runs of a flattened product of axes that this rank holds, in order.
    pub(crate) fn runs(axes: &[Self]) -> Vec<Range<usize>> {
        let mut runs = Vec::from_iter(std::iter::once(0..1));
        for axis in axes {
            let Self {
                whole, start, len, ..
            } = *axis;
            runs = if axis.is_split() {
                let run = |index| index * whole + start..index * whole + start + len;
                runs.into_iter().flatten().map(run).collect()
            } else {
                runs.iter()
                    .map(|run| run.start * whole..run.end * whole)
                    .collect()
            };
        }
        runs
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_split_inner_axis_repeats_for_each_outer_index() {
        let heads = Axis {
            name: "heads",
            whole: 3,
            start: 1,
            len: 2,
            dealt: true,
        };
        let axes = [Axis::unsplit("part", 2), heads, Axis::unsplit("dim", 10)];
        assert_eq!(Axis::runs(&axes), [10..30, 40..60]);
    }
}

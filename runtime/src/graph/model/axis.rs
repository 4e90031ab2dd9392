use std::ops::Range;

use crate::core::mapping::Rank;
use crate::core::{Error, Result};

/// No axis, and no product of axes in one dimension of a tensor, is longer.
pub(super) const MAX_SIZE: usize = 1 << 24;

/// The most axes that one hint splits together.
pub(super) const MAX_NESTED: usize = 4;

/// A named axis, and the run of it that this rank holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Axis {
    pub(crate) name: &'static str,
    pub(crate) whole: usize,
    pub(crate) start: usize,
    pub(crate) len: usize,
    /// Whether it is dealt out over ranks, even if this one got all of it.
    pub(crate) dealt: bool,
    /// Whether some rank lacks a part of it. An inner axis is dealt but not divided while each rank
    /// gets whole outer units.
    pub(crate) divided: bool,
    /// Whether it numbers the rows of a step, and so has no fixed size.
    pub(crate) numbers_rows: bool,
    nest: Nest,
}

/// An axis's place among those that are split together.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
struct Nest {
    /// Outermost first, then zeros.
    sizes: [usize; MAX_NESTED],
    level: usize,
    /// What the innermost is best cut at multiples of.
    block: usize,
}

impl Nest {
    fn parts(&self, rank: &Rank, tp_rank: usize) -> Vec<Range<usize>> {
        let depth = self.sizes.partition_point(|&size| size > 0);
        rank.parts(tp_rank, &self.sizes[..depth], self.block)
    }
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
            divided: false,
            numbers_rows: false,
            nest: Nest::default(),
        }
    }

    pub(crate) fn of_rows(name: &'static str, rows: usize) -> Self {
        Self {
            numbers_rows: true,
            ..Self::unsplit(name, rows)
        }
    }

    /// The axes that number a tensor's rows, which come first, and those of a row.
    pub(crate) fn rows_and_columns(axes: &[Self]) -> (&[Self], &[Self]) {
        axes.split_at(axes.iter().take_while(|axis| axis.numbers_rows).count())
    }

    /// The same axis, as a rank holds it that holds all of it.
    pub fn replicated(self) -> Self {
        Self {
            numbers_rows: self.numbers_rows,
            ..Self::unsplit(self.name, self.whole)
        }
    }

    /// This rank's runs of nested axes, which have a unit for every rank.
    pub(super) fn deal<const N: usize>(nested: [Self; N], rank: &Rank, block: usize) -> [Self; N] {
        const { assert!(N <= MAX_NESTED) };
        let sizes = std::array::from_fn(|level| nested.get(level).map_or(0, |axis| axis.whole));
        std::array::from_fn(|level| {
            let axis = Self {
                dealt: true,
                nest: Nest {
                    sizes,
                    level,
                    block,
                },
                ..nested[level]
            };
            let divided = (0..rank.mapping.tp_size())
                .any(|tp_rank| axis.for_tp_rank(rank, tp_rank).is_split());
            Self {
                divided,
                ..axis.for_tp_rank(rank, rank.tp_rank)
            }
        })
    }

    /// A run of a list of experts. Unlike a hinted axis, it is dealt over the whole stage.
    pub(super) fn holding(self, run: Range<usize>) -> Self {
        Self {
            start: run.start,
            len: run.len(),
            divided: run.len() < self.whole,
            ..self
        }
    }

    pub(crate) fn run(self) -> Range<usize> {
        self.start..self.start + self.len
    }

    /// The axis as another rank of the group holds it.
    pub(crate) fn for_tp_rank(self, rank: &Rank, tp_rank: usize) -> Self {
        if !self.dealt {
            return self;
        }
        let run = &self.nest.parts(rank, tp_rank)[self.nest.level];
        Self {
            start: run.start,
            len: run.len(),
            ..self
        }
    }

    /// Whether a tp rank's elements of a tensor with these axes are the ones that count. Ranks that
    /// share a KV head hold the same keys, and they count for the one with the first query head.
    pub(crate) fn counts(axes: &[Self], rank: &Rank, tp_rank: usize) -> bool {
        let dealt = || axes.iter().filter(|axis| axis.dealt).map(|axis| axis.nest);
        let parts = dealt()
            .next()
            .map_or(Vec::new(), |nest| nest.parts(rank, tp_rank));
        (parts.iter().enumerate())
            .all(|(level, run)| run.start == 0 || dealt().any(|nest| nest.level == level))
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
            start: 1,
            len: 2,
            ..Axis::unsplit("heads", 3)
        };
        let axes = [Axis::unsplit("part", 2), heads, Axis::unsplit("dim", 10)];
        assert_eq!(Axis::runs(&axes), [10..30, 40..60]);
    }
}

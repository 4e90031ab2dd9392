//! Whether a rank's slices of FP8 tensors can stay packed.

use crate::core::{Format, Packed};
use crate::graph::model::{Axis, Weight};

/// The indices that a rank holds along one dimension of a stored matrix: a run, and the same again
/// at multiples of each stride.
struct Runs {
    start: usize,
    len: usize,
    strides: Vec<usize>,
}

impl Runs {
    /// `unit` is the dimension's own stride.
    fn new(start: usize, axes: &[Axis], strides: &[usize], unit: usize) -> Self {
        let mut runs = Self {
            start,
            len: 1,
            strides: Vec::new(),
        };
        for (axis, stride) in axes.iter().zip(strides).rev() {
            runs.start += axis.start * (stride / unit);
            match axis.len {
                1 => {}
                _ if runs.strides.is_empty() && stride / unit == runs.len => runs.len *= axis.len,
                _ => runs.strides.push(stride / unit),
            }
        }
        runs
    }

    /// The largest power of two, up to `block`, so many of whose indices at a time lie in one block.
    fn grain(&self, block: usize) -> usize {
        let is_one_run = self.strides.is_empty();
        if is_one_run && self.start % block + self.len <= block {
            return block;
        }
        let counts = self
            .strides
            .iter()
            .chain((!is_one_run).then_some(&self.len));
        common_power(counts.copied().chain([self.start, block]))
    }
}

fn common_power(counts: impl IntoIterator<Item = usize>) -> usize {
    1 << counts
        .into_iter()
        .fold(0, |bits, count| bits | count)
        .trailing_zeros()
}

/// The layout of these slices, one below the other, unless one of them would cut a block's columns.
/// Blocks whose rows are cut repeat their scales for fewer rows. What `is_converted` gets new scales.
pub(super) fn packed(format: Format, weights: &[Weight], is_converted: bool) -> Option<Packed> {
    let width = Axis::held(&weights[0].rows_and_columns().1);
    let mut packed = Packed {
        format,
        rows: 0,
        width,
        block_rows: format.block_rows(),
        by_block: false,
    };
    for weight in weights {
        let (row_axes, column_axes) = weight.rows_and_columns();
        if !is_converted {
            let ([height, length], offset, strides) = weight.stored_matrix()?;
            let (row_strides, column_strides) = strides.split_at(row_axes.len());
            let rows = Runs::new(offset / length % height, &row_axes, row_strides, length);
            let columns = Runs::new(offset % length, &column_axes, column_strides, 1);
            if format.block.is_some()
                && columns.grain(format.block_columns()) < format.block_columns()
            {
                return None;
            }
            packed.block_rows = common_power([
                packed.block_rows,
                packed.rows,
                rows.grain(format.block_columns()),
            ]);
        }
        packed.rows += Axis::held(&row_axes);
    }
    width.is_multiple_of(Format::MIN_COLUMNS).then_some(packed)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_group_of_a_grain_lies_in_one_block() {
        for (start, len, stride) in itertools::iproduct!(0..40, 1..20, [0, 20, 24, 32]) {
            let strides = Vec::from_iter((stride > 0).then_some(stride));
            let firsts = (0..1 + 2 * strides.len()).map(|n| start + n * stride);
            let indices = Vec::from_iter(firsts.flat_map(|first| first..first + len));
            let grain = Runs {
                start,
                len,
                strides,
            }
            .grain(16);
            for group in indices.chunks(grain) {
                assert!(group.iter().all(|index| index / 16 == group[0] / 16));
            }
        }
        let grain = |start, len| {
            Runs {
                start,
                len,
                strides: Vec::new(),
            }
            .grain(128)
        };
        assert_eq!(
            [grain(256, 144), grain(72, 40), grain(192, 192)],
            [128, 128, 64]
        );
    }
}

//! The f32 GEMM micro-kernel, for linear layers and for attention.
//!
//! Tokens lie along the vector lanes, so weights, keys and values are read where they are, unpacked.

use pulp::{Arch, Simd, WithSimd};

use super::buffers::Rows;
use super::lanes::LANES;

/// Rows of the result that are held in registers at once.
const HEIGHT: usize = 6;
/// So many rows of `b` stay in the L1 cache while every row of `a` meets them.
const DEPTH: usize = 96;

/// A matrix with any strides.
#[derive(Clone, Copy)]
pub(super) struct Strided<'a> {
    values: &'a [f32],
    shape: [usize; 2],
    strides: [usize; 2],
}

impl<'a> From<Rows<'a>> for Strided<'a> {
    fn from(rows: Rows<'a>) -> Self {
        Self {
            values: rows.values,
            shape: [rows.rows, rows.width],
            strides: [rows.pitch, 1],
        }
    }
}

impl Strided<'_> {
    pub fn transposed(mut self) -> Self {
        self.shape.reverse();
        self.strides.reverse();
        self
    }
}

/// `c += a * b`. The other two are dense, with rows whose length is a multiple of [`LANES`].
pub(super) fn add_product(a: Strided, b: &[f32], c: &mut [f32]) {
    let columns = c.len() / a.shape[0];
    assert!(columns.is_multiple_of(LANES) && b.len() == a.shape[1] * columns);
    Arch::new().dispatch(Sgemm { a, b, c });
}

struct Sgemm<'a> {
    a: Strided<'a>,
    b: &'a [f32],
    c: &'a mut [f32],
}

impl WithSimd for Sgemm<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(mut self, simd: S) {
        let [rows, depth] = self.a.shape;
        let vectors = self.c.len() / rows / S::F32_LANES;
        for start in (0..depth).step_by(DEPTH) {
            let mut vector = 0;
            while vector < vectors {
                vector += match vectors - vector {
                    4.. if S::REGISTER_COUNT >= 32 => self.strip::<S, 4>(simd, start, vector),
                    2.. => self.strip::<S, 2>(simd, start, vector),
                    _ => self.strip::<S, 1>(simd, start, vector),
                };
            }
        }
    }
}

impl Sgemm<'_> {
    /// Adds up to [`DEPTH`] terms from `start` on to `WIDTH` vectors of each row, and returns `WIDTH`.
    #[inline(always)]
    fn strip<S: Simd, const WIDTH: usize>(
        &mut self,
        simd: S,
        start: usize,
        vector: usize,
    ) -> usize {
        let Strided {
            values,
            shape: [rows, depth],
            strides: [row_stride, stride],
        } = self.a;
        let (b, c) = (S::as_simd_f32s(self.b).0, S::as_mut_simd_f32s(self.c).0);
        let (pitch, depth) = (c.len() / rows, DEPTH.min(depth - start));
        for first in (0..rows).step_by(HEIGHT) {
            // The last row stands in for those past the end, and is stored several times alike.
            let row = |index: usize| (first + index).min(rows - 1);
            // Plain loops over slices of one length leave one bounds check in the hot loop.
            let mut a: [&[f32]; HEIGHT] = [&[]; HEIGHT];
            let mut sums = [[simd.splat_f32s(0.0); WIDTH]; HEIGHT];
            for index in 0..HEIGHT {
                a[index] =
                    &values[row(index) * row_stride + start * stride..][..(depth - 1) * stride + 1];
                sums[index].copy_from_slice(&c[row(index) * pitch + vector..][..WIDTH]);
            }
            for term in 0..depth {
                let b = &b[(start + term) * pitch + vector..][..WIDTH];
                for (sums, a) in sums.iter_mut().zip(a) {
                    let a = simd.splat_f32s(a[term * stride]);
                    for (sum, &b) in sums.iter_mut().zip(b) {
                        *sum = simd.mul_add_e_f32s(a, b, *sum);
                    }
                }
            }
            for (index, sums) in sums.iter().enumerate() {
                c[row(index) * pitch + vector..][..WIDTH].copy_from_slice(sums);
            }
        }
        WIDTH
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_shape_of_edge_gives_the_exact_sums() {
        let numbers = |len: usize| Vec::from_iter((0..len).map(|at| (at * 7 % 11) as f32 - 5.0));
        for (rows, width, columns) in [(1, 1, 16), (7, 200, 112), (13, 5, 64)] {
            let values = numbers(rows * (width + 3));
            let plain = Strided::from(Rows {
                values: &values,
                rows,
                width,
                pitch: width + 3,
            });
            for a in [plain, plain.transposed()] {
                let (b, before) = (numbers(a.shape[1] * columns), numbers(a.shape[0] * columns));
                let mut c = before.clone();
                add_product(a, &b, &mut c);
                for (at, sum) in c.into_iter().enumerate() {
                    let term = |k| {
                        values[at / columns * a.strides[0] + k * a.strides[1]]
                            * b[k * columns + at % columns]
                    };
                    assert_eq!(sum, before[at] + (0..a.shape[1]).map(term).sum::<f32>());
                }
            }
        }
    }
}

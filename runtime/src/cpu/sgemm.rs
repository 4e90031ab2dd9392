//! The f32 GEMM micro-kernel, for linear layers and for attention.
//!
//! Tokens lie along the vector lanes, so weights, keys and values are read where they are, unpacked.

use pulp::{Arch, Simd, WithSimd};

use super::buffers::Rows;
use super::lanes::LANES;

/// Rows of the result that are held in registers at once.
const HEIGHT: usize = 6;
/// So many rows of `b` stay in the L2 cache while every row of `a` meets them.
const DEPTH: usize = 512;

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
pub(super) fn add_matmul(a: Strided, b: &[f32], c: &mut [f32]) {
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
                    3 if S::REGISTER_COUNT >= 32 => self.strip::<S, 3>(simd, start, vector),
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
            for (b, term) in b[start * pitch..].chunks_exact(pitch).zip(0..depth) {
                let b = &b[vector..][..WIDTH];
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

/// Writes each column of `from` to the row of `to` that has its index.
pub(super) fn transpose(from: Rows, to: &mut [&mut [f32]]) {
    let [rows, columns] = transpose_blocks(from, to).unwrap_or_default();
    for (column, out) in to.iter_mut().enumerate() {
        let done = if column < columns { rows } else { 0 };
        (done..from.rows).for_each(|row| out[row] = from.values[row * from.pitch + column]);
    }
}

/// Does the whole blocks of 8 x 8 in registers, where the compiler would gather, and says how far they reach.
#[cfg(target_arch = "x86_64")]
fn transpose_blocks(from: Rows, to: &mut [&mut [f32]]) -> Option<[usize; 2]> {
    use std::array::from_fn;

    let simd = pulp::x86::V3::try_new()?;
    let (avx, rows) = (simd.avx, from.rows / 8 * 8);
    simd.vectorize(
        #[inline(always)]
        || {
            for (outs, column) in to.as_chunks_mut::<8>().0.iter_mut().zip((0..).step_by(8)) {
                for row in (0..rows).step_by(8) {
                    let line = |index| &from.values[(row + index) * from.pitch + column..][..8];
                    let mut block: [_; 8] = from_fn(
                        #[inline(always)]
                        |index| bytemuck::pod_read_unaligned(bytemuck::cast_slice(line(index))),
                    );
                    // Two rounds of interleaving transpose each 4 x 4 quarter.
                    for _ in 0..2 {
                        let old = block;
                        for (at, first) in [(0, 0), (2, 1), (4, 4), (6, 5)] {
                            block[at] = avx._mm256_unpacklo_ps(old[first], old[first + 2]);
                            block[at + 1] = avx._mm256_unpackhi_ps(old[first], old[first + 2]);
                        }
                    }
                    for index in 0..4 {
                        let (top, bottom) = (block[index], block[index + 4]);
                        let [left, right]: [[f32; 8]; 2] = bytemuck::cast([
                            avx._mm256_permute2f128_ps::<0x20>(top, bottom),
                            avx._mm256_permute2f128_ps::<0x31>(top, bottom),
                        ]);
                        outs[index][row..][..8].copy_from_slice(&left);
                        outs[index + 4][row..][..8].copy_from_slice(&right);
                    }
                }
            }
        },
    );
    Some([rows, from.width / 8 * 8])
}

#[cfg(not(target_arch = "x86_64"))]
fn transpose_blocks(_: Rows, _: &mut [&mut [f32]]) -> Option<[usize; 2]> {
    None
}

/// So many values that start on a cache line, and hold anything.
pub(super) fn aligned(memory: &mut Vec<f32>, len: usize) -> &mut [f32] {
    memory.resize(memory.len().max(len + LANES), 0.0);
    let start = memory.as_ptr().align_offset(LANES * size_of::<f32>());
    &mut memory[start..][..len]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_transpose_moves_whole_blocks_and_their_edges() {
        let (values, mut out) = (
            Vec::from_iter((0..19 * 23).map(|at| at as f32)),
            [[0.0; 19]; 21],
        );
        transpose(
            Rows {
                values: &values,
                rows: 19,
                width: 21,
                pitch: 23,
            },
            &mut out.each_mut().map(|row| &mut row[..]),
        );
        assert_eq!(
            out,
            std::array::from_fn(|column| std::array::from_fn(|row| (row * 23 + column) as f32))
        );
    }

    #[test]
    fn every_shape_of_edge_gives_the_exact_sums() {
        let numbers = |len: usize| Vec::from_iter((0..len).map(|at| (at * 7 % 11) as f32 - 5.0));
        for (rows, width, columns) in [(1, 1, 16), (7, 600, 112), (13, 5, 64)] {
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
                add_matmul(a, &b, &mut c);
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

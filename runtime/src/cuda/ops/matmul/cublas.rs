//! Matmuls on cuBLASLt.

use crate::core::{Dtype, Format, Layout, Packed};
use crate::cuda::lower::{Launch, Lowering, Tactic};
use crate::cuda::ops::quantize::PackedRows;
use crate::cuda::sys::{Gemm, Rows, Scales, Target};
use crate::graph::ops::{Matmul, Region};
use crate::graph::{Matrix, Record};

/// Whether cuBLASLt can multiply by the matmul's weights.
pub(super) fn has_library(record: &Record, matmul: &Matmul, target: Target) -> bool {
    match record.weight_buffers[matmul.weight].layout() {
        None => true,
        Some(Layout::Packed(packed)) => suits_scaled_gemm(matmul, packed, target),
        Some(Layout::Tiled(_)) => false,
    }
}

fn suits_scaled_gemm(matmul: &Matmul, weights: Packed, target: Target) -> bool {
    let has_its_scales = match weights.format {
        Format::FP8 => true,
        format @ Format::FP8_BLOCKS => {
            weights.block_rows == format.block_rows()
                && weights.width.is_multiple_of(format.block_columns())
        }
        _ => false,
    };
    let is_aligned = weights.rows.is_multiple_of(16) && matmul.x.rows.is_multiple_of(4);
    target.has_scaled_gemm && matmul.quantized.is_some() && has_its_scales && is_aligned
}

impl Record {
    /// Where the region writes, if it is just a GELU that cuBLASLt can apply to the matmul. The
    /// library's `tanh` is not exact enough for f32.
    pub(super) fn gelu_of(&self, matmul: &Matmul, region: &Region) -> Option<Matrix> {
        let (input, output) = (region.inputs.first()?, &region.outputs[0]);
        let out = Matrix {
            buffer: output.buffer()?,
            ..matmul.out
        };
        let reads_all = input.buffer() == Some(matmul.out.buffer)
            && region.width() == out.width
            && region.lies_in_rows(input, out);
        let is_narrow = [matmul.out, out]
            .iter()
            .all(|&rows| self.dtype(rows) != Dtype::F32);
        let suits = is_narrow && matmul.batches == 1 && matmul.x.is_aligned() && out.is_aligned();
        let is_gelu = matches!(&region.stages[..], [only] if only.kernel.is_gelu);
        (is_gelu && reads_all && suits).then_some(out)
    }
}

impl Lowering<'_> {
    pub(super) fn by_library(&self, matmul: &Matmul, epilogue: Option<&Region>) -> Vec<Launch> {
        if let Some(out) = epilogue.and_then(|region| self.record.gelu_of(matmul, region)) {
            let gemm = self.gemm(&Matmul { out, ..*matmul });
            return vec![Launch::Gemm(Gemm { gelu: true, ..gemm })];
        }
        let then = epilogue.map(|region| Launch::Kernel(self.region(region)));
        [Launch::Gemm(self.gemm(matmul))]
            .into_iter()
            .chain(then)
            .collect()
    }

    pub(super) fn gemm(&self, matmul: &Matmul) -> Gemm {
        let rows = |matrix: Matrix| {
            let Matrix {
                rows, width, pitch, ..
            } = matrix;
            Rows {
                address: self.address(matrix),
                dtype: self.record.dtype(matrix),
                rows,
                width: width / matmul.batches,
                pitch,
                batch_stride: width / matmul.batches,
            }
        };
        let weight_buffer = &self.record.weight_buffers[matmul.weight];
        let (mut x, mut scales) = (rows(matmul.x), None);
        if let Some((quantized, weights)) = matmul.quantized.zip(weight_buffer.packed()) {
            let PackedRows {
                values,
                block_scales,
                row_scales,
                ..
            } = self.packed_rows(quantized);
            let at = |offset: usize| self.addresses.weight_buffers[matmul.weight] + offset as u64;
            (x.address, x.pitch) = (values, quantized.packed.width);
            scales = Some(match weights.format.block {
                Some(_) => Scales {
                    of_blocks: true,
                    weight: at(weights.block_scales_at()),
                    x: block_scales,
                },
                None => Scales {
                    of_blocks: false,
                    weight: at(weights.row_scales_at()),
                    x: row_scales,
                },
            });
        }
        Gemm {
            x,
            scales,
            weight: Rows {
                address: self.addresses.weight_buffers[matmul.weight],
                dtype: weight_buffer.dtype,
                rows: weight_buffer.rows() / matmul.batches,
                width: weight_buffer.width,
                pitch: weight_buffer.pitch,
                batch_stride: weight_buffer.rows() / matmul.batches * weight_buffer.pitch,
            },
            bias: matmul.bias.map(|bias| self.addresses.weight_buffers[bias]),
            out: rows(matmul.out),
            batches: matmul.batches,
            gelu: false,
            algorithm: match self.tactic {
                Tactic::Library(algorithm) => algorithm,
                _ => 0,
            },
        }
    }
}

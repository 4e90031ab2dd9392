//! How FP8 rows lie in memory, on either back end.

use super::format::Format;
use super::minifloat::FP8;

/// What kernels copy at once.
const CHUNK_BYTES: usize = 16;
const LINE_BYTES: usize = 128;

/// A matrix as its FP8 values, then its block scales or its row scales in f32, then one f32 for the static
/// scale of its inputs. The width is a multiple of 16.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Packed {
    pub format: Format,
    pub rows: usize,
    pub width: usize,
    /// How many rows share their block scales.
    pub block_rows: usize,
    /// Whether the block scales lie block by block, as cuBLASLt wants those of tokens.
    pub by_block: bool,
}

impl Packed {
    pub fn of_tokens(format: Format, rows: usize, width: usize) -> Self {
        Self {
            format,
            rows,
            width,
            block_rows: 1,
            by_block: format.block.is_some(),
        }
    }

    /// The bytes of the block scales of a row, where those lie together.
    pub fn scale_pitch(self) -> usize {
        let blocks = (self.format.block).map_or(0, |block| self.width.div_ceil(block.columns));
        (blocks * size_of::<f32>()).next_multiple_of(CHUNK_BYTES)
    }

    pub fn block_scales_at(self) -> usize {
        self.rows * self.width
    }

    pub fn row_scales_at(self) -> usize {
        self.block_scales_at() + self.rows.div_ceil(self.block_rows) * self.scale_pitch()
    }

    pub fn input_scale_at(self) -> usize {
        let rows = usize::from(self.format.has_row_scales) * self.rows;
        self.row_scales_at() + rows * size_of::<f32>()
    }

    pub fn bytes(self) -> usize {
        match self.rows {
            0 => 0,
            _ => (self.input_scale_at() + size_of::<f32>()).next_multiple_of(LINE_BYTES),
        }
    }

    fn block_scale_at(self, row: usize, block: usize) -> usize {
        let size = size_of::<f32>();
        self.block_scales_at()
            + match self.by_block {
                true => (block * self.rows + row) * size,
                false => row / self.block_rows * self.scale_pitch() + block * size,
            }
    }

    /// What [`Self::widen`] leaves out, so that sums can be scaled instead.
    pub fn row_scale(self, bytes: &[u8], row: usize) -> f32 {
        match self.format.has_row_scales {
            true => read_f32(bytes, self.row_scales_at() + row * size_of::<f32>()),
            false => 1.0,
        }
    }

    /// A row's quantised values times their block scales.
    #[inline(always)]
    pub fn widen(self, bytes: &[u8], row: usize, out: &mut [f32]) {
        let out = &mut out[..self.width];
        for (out, &bits) in out.iter_mut().zip(&bytes[row * self.width..]) {
            *out = FP8.decode(bits);
        }
        let Some(block) = self.format.block else {
            return;
        };
        for (block, values) in out.chunks_mut(block.columns).enumerate() {
            let scale = read_f32(bytes, self.block_scale_at(row, block));
            values.iter_mut().for_each(|value| *value *= scale);
        }
    }

    /// Stores a token. Without a static scale, its scales follow from its values.
    pub fn quantize(self, values: &[f32], scale: Option<f32>, row: usize, bytes: &mut [u8]) {
        let columns = self.format.block.map_or(self.width, |block| block.columns);
        for (block, values) in values.chunks(columns).enumerate() {
            let scale = scale.unwrap_or_else(|| FP8.scale_for(values));
            let scale_at = match self.format.block {
                Some(_) => self.block_scale_at(row, block),
                None => self.row_scales_at() + row * size_of::<f32>(),
            };
            write_f32(bytes, scale_at, scale);
            encode_fp8(
                values,
                scale,
                &mut bytes[row * self.width + block * columns..],
            );
        }
    }
}

pub(crate) fn encode_fp8(values: &[f32], scale: f32, quantized: &mut [u8]) {
    let inverse = scale.recip();
    for (code, value) in quantized.iter_mut().zip(values) {
        *code = FP8.encode(value * inverse);
    }
}

pub(super) fn read_f32(bytes: &[u8], at: usize) -> f32 {
    bytemuck::pod_read_unaligned(&bytes[at..at + size_of::<f32>()])
}

pub(crate) fn write_f32(bytes: &mut [u8], at: usize, value: f32) {
    bytes[at..at + size_of::<f32>()].copy_from_slice(&value.to_le_bytes());
}

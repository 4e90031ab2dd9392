//! How quantised rows lie in memory, on either back end.

use super::format::{Element, Format, Scale};
use super::minifloat::{FP4, FP8, peak};

/// What kernels copy at once.
const CHUNK_BYTES: usize = 16;
const LINE_BYTES: usize = 128;

/// A matrix as its quantised values, then its block scales, then its row scales, then one f32 for the static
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
            by_block: format.block_scale() == Some(Scale::F32),
        }
    }

    pub fn row_bytes(self) -> usize {
        (self.width / self.format.values_per_byte()).next_multiple_of(CHUNK_BYTES)
    }

    /// The bytes of the block scales of a row, where those lie together.
    pub fn scale_pitch(self) -> usize {
        (self.blocks() * self.format.block_scale_bytes()).next_multiple_of(CHUNK_BYTES)
    }

    fn blocks(self) -> usize {
        self.width.div_ceil(self.format.block_columns())
    }

    pub fn block_scales_at(self) -> usize {
        self.rows * self.row_bytes()
    }

    pub fn row_scales_at(self) -> usize {
        self.block_scales_at() + self.rows.div_ceil(self.block_rows) * self.scale_pitch()
    }

    pub fn input_scale_at(self) -> usize {
        let rows = if self.format.has_row_scales {
            self.rows
        } else {
            0
        };
        self.row_scales_at() + rows * size_of::<f32>()
    }

    pub fn bytes(self) -> usize {
        match self.rows {
            0 => 0,
            _ => (self.input_scale_at() + size_of::<f32>()).next_multiple_of(LINE_BYTES),
        }
    }

    pub fn input_scale(self, bytes: &[u8]) -> f32 {
        read_f32(bytes, self.input_scale_at())
    }

    fn block_scale_at(self, row: usize, block: usize) -> usize {
        let size = self.format.block_scale_bytes();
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
        let quantized = &bytes[row * self.row_bytes()..][..self.row_bytes()];
        let out = &mut out[..self.width];
        match self.format.element {
            Element::E4M3 => {
                for (out, &bits) in out.iter_mut().zip(quantized) {
                    *out = FP8.decode(bits);
                }
            }
            Element::E2M1 => {
                let words = quantized.as_chunks().0;
                for (out, &word) in out.as_chunks_mut::<8>().0.iter_mut().zip(words) {
                    for (index, out) in out.iter_mut().enumerate() {
                        *out = FP4
                            .decode((u32::from_le_bytes(word) >> nibble_shift(index)) as u8 & 15);
                    }
                }
            }
        }
        for (block, values) in out.chunks_mut(self.format.block_columns()).enumerate() {
            let scale = match self.format.block_scale() {
                None => return,
                Some(Scale::F32) => read_f32(bytes, self.block_scale_at(row, block)),
                Some(Scale::E4M3) => FP8.decode(bytes[self.block_scale_at(row, block)]),
            };
            values.iter_mut().for_each(|value| *value *= scale);
        }
    }

    /// Stores a token. Without a static scale, its row scale follows from its values.
    pub fn quantize(self, values: &[f32], scale: Option<f32>, row: usize, bytes: &mut [u8]) {
        let row_scale = scale.unwrap_or_else(|| FP8.scale_for(values));
        if self.format.has_row_scales {
            write_f32(
                bytes,
                self.row_scales_at() + row * size_of::<f32>(),
                row_scale,
            );
        }
        let block_bytes = self.format.block_columns() / self.format.values_per_byte();
        for (block, values) in values.chunks(self.format.block_columns()).enumerate() {
            let (quantized_at, scale_at) = (
                row * self.row_bytes() + block * block_bytes,
                self.block_scale_at(row, block),
            );
            let scale = match self.format.block_scale() {
                None => row_scale,
                Some(Scale::F32) => {
                    let scale = FP8.scale_for(values);
                    write_f32(bytes, scale_at, scale);
                    scale
                }
                Some(Scale::E4M3) => {
                    let exact = peak(values) / (FP4.largest * row_scale);
                    bytes[scale_at] = FP8.encode(exact.max(FP8.decode(1)));
                    FP8.decode(bytes[scale_at]) * row_scale
                }
            };
            match self.format.element {
                Element::E4M3 => encode_fp8(values, scale, &mut bytes[quantized_at..]),
                Element::E2M1 => encode_fp4(values, scale, &mut bytes[quantized_at..]),
            }
        }
    }
}

pub(crate) fn encode_fp8(values: &[f32], scale: f32, quantized: &mut [u8]) {
    let inverse = scale.recip();
    for (code, value) in quantized.iter_mut().zip(values) {
        *code = FP8.encode(value * inverse);
    }
}

fn encode_fp4(values: &[f32], scale: f32, quantized: &mut [u8]) {
    let inverse = scale.recip();
    for (word, values) in quantized.as_chunks_mut().0.iter_mut().zip(values.chunks(8)) {
        *word = fp4_word(|index| FP4.encode(values[index] * inverse));
    }
}

/// Checkpoints have FP4 values in order. We keep neighbours 16 bits apart, where one mask takes both.
fn nibble_shift(index: usize) -> usize {
    index / 2 * 4 + index % 2 * 16
}

/// Eight FP4 values, as we keep them.
#[inline(always)]
pub(crate) fn fp4_word(code: impl Fn(usize) -> u8) -> [u8; 4] {
    let placed = (0..8).map(|index| u32::from(code(index)) << nibble_shift(index));
    placed.sum::<u32>().to_le_bytes()
}

fn read_f32(bytes: &[u8], at: usize) -> f32 {
    bytemuck::pod_read_unaligned(&bytes[at..at + size_of::<f32>()])
}

pub(crate) fn write_f32(bytes: &mut [u8], at: usize, value: f32) {
    bytes[at..at + size_of::<f32>()].copy_from_slice(&value.to_le_bytes());
}

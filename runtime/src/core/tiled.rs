//! How 4-bit weights lie in memory, on either back end: in the order of tensor-core fragments.
//!
//! A strip is 16 rows, and lies as tiles of 128 columns. A word is what one lane has of an MMA's 16 x 16 operand:
//! four pairs of neighbours, from two rows that are 8 apart. A tile has each lane's first four words, then its other
//! four, then the scales of each two rows block by block, then their zero points. `tiles.cuh` reads them.

use half::f16;

use super::dtype::Dtype;
use super::format::{Element, Format};
use super::minifloat::peak;
use super::packed::read_f32;

const CODE_BYTES: usize = Tiled::ROWS * Tiled::COLUMNS / 2;
/// The rows of a strip are taken in twos, this far apart.
const QUADS: usize = 8;
/// The columns of a fragment.
const STEP: usize = 16;
const CHUNK_BYTES: usize = 16;
const LINE_BYTES: usize = 128;
/// An FP4 block's scale is kept as 8 bits of an f16 that is this much larger: its exponent, and 3 of its mantissa.
const FP4_SCALE_GAIN: f32 = 65536.0;
const FP4_SCALE_SHIFT: u32 = 7;

/// A matrix as its strips, then an f32 scale for each row, then one for the static scale of its inputs, then any
/// order of its columns.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Tiled {
    pub format: Format,
    /// The run's type, which the scales of integers have, and to which their products are rounded.
    pub dtype: Dtype,
    pub rows: usize,
    pub width: usize,
    /// How many columns share a scale here: a power of two from 16 to 128.
    pub block_columns: usize,
    /// Whether the columns are sorted by their groups, as act-order needs. An i32 then names the input of each, and
    /// is -1 where it only fills a block.
    pub is_reordered: bool,
}

/// A row on its way into a strip, with whole tiles of columns.
pub(crate) struct QuantizedRow {
    pub codes: Vec<u8>,
    /// These two are by block.
    pub scales: Vec<f32>,
    pub zero_points: Vec<u8>,
    pub row_scale: f32,
}

impl Tiled {
    pub const ROWS: usize = 16;
    pub const COLUMNS: usize = 128;

    pub fn strips(self) -> usize {
        self.rows.div_ceil(Self::ROWS)
    }

    /// In a strip.
    pub fn tiles(self) -> usize {
        self.width.div_ceil(Self::COLUMNS)
    }

    /// In a tile's row.
    fn blocks(self) -> usize {
        Self::COLUMNS / self.block_columns
    }

    fn scale_bytes(self) -> usize {
        match self.format.element {
            Element::E2M1 => 1,
            _ => self.dtype.size(),
        }
    }

    /// These two are in a tile.
    fn scale_at(self, row: usize, block: usize) -> usize {
        CODE_BYTES + (2 * (row % QUADS * self.blocks() + block) + row / QUADS) * self.scale_bytes()
    }

    fn zero_points_at(self) -> usize {
        CODE_BYTES + Self::ROWS * self.blocks() * self.scale_bytes()
    }

    pub fn tile_bytes(self) -> usize {
        let zero_points = usize::from(self.format.has_zero_points) * QUADS * self.blocks();
        (self.zero_points_at() + zero_points).next_multiple_of(CHUNK_BYTES)
    }

    pub fn strip_bytes(self) -> usize {
        self.tiles() * self.tile_bytes()
    }

    pub fn row_scales_at(self) -> usize {
        self.strips() * self.strip_bytes()
    }

    pub fn input_scale_at(self) -> usize {
        self.row_scales_at() + self.strips() * Self::ROWS * size_of::<f32>()
    }

    pub fn order_at(self) -> usize {
        self.input_scale_at() + CHUNK_BYTES
    }

    pub fn bytes(self) -> usize {
        let order = usize::from(self.is_reordered) * self.width * size_of::<i32>();
        match self.rows {
            0 => 0,
            _ => (self.order_at() + order).next_multiple_of(LINE_BYTES),
        }
    }

    pub fn order(self, bytes: &[u8]) -> &[i32] {
        bytemuck::cast_slice(&bytes[self.order_at()..][..self.width * size_of::<i32>()])
    }

    pub fn empty_row(self) -> QuantizedRow {
        QuantizedRow {
            codes: vec![0; self.tiles() * Self::COLUMNS],
            scales: vec![0.0; self.tiles() * self.blocks()],
            zero_points: vec![0; self.tiles() * self.blocks()],
            row_scale: 0.0,
        }
    }

    /// Adds a row to a strip that started as zeros, and returns the row's scale.
    pub fn write_row(self, row: usize, from: &mut QuantizedRow, strip: &mut [u8]) -> f32 {
        // With block scales below 1, kernels can fold the gap between two formats' exponents into them.
        let exponent = (peak(&from.scales).to_bits() >> 23).clamp(1, 253);
        let unit = f32::from_bits((exponent + 1) << 23);
        let pairs = [0, 2].map(|pair| {
            std::array::from_fn::<_, 16, _>(|code| self.placed(code as u32, pair + row / QUADS))
        });
        let tiles = strip.chunks_mut(self.tile_bytes());
        for (index, (tile, codes)) in tiles.zip(from.codes.chunks_mut(Self::COLUMNS)).enumerate() {
            for (block, codes) in codes.chunks_mut(self.block_columns).enumerate() {
                let at = index * self.blocks() + block;
                let (scale, out) = (
                    from.scales[at] / unit,
                    &mut tile[self.scale_at(row, block)..],
                );
                match self.format.element {
                    Element::E2M1 => out[0] = encode_fp4_scale(scale, codes),
                    _ => self.dtype.encode_all(&[scale], out),
                }
                if self.format.has_zero_points {
                    tile[self.zero_points_at() + row % QUADS * self.blocks() + block] |=
                        from.zero_points[at] << (row / QUADS * 4);
                }
            }
            for (step, codes) in codes.as_chunks::<STEP>().0.iter().enumerate() {
                for member in 0..4 {
                    let pair = |half: usize| {
                        let placed = |at: usize| {
                            pairs[half][usize::from(codes[8 * half + 2 * member + at] & 15)]
                        };
                        placed(0) | placed(1) << 16
                    };
                    let word = &mut tile[word_at(row, step, member)..][..size_of::<u32>()];
                    let both = bytemuck::pod_read_unaligned::<u32>(word) | pair(0) | pair(1);
                    word.copy_from_slice(&both.to_le_bytes());
                }
            }
        }
        from.row_scale * unit
    }

    /// Where a code's bits lie in its half of a word. Those of FP4 are where few instructions make a bf16 of them.
    fn placed(self, code: u32, pair: usize) -> u32 {
        match (self.format.element, pair) {
            (Element::E2M1, 3) => (code & 6) << 12 | (code & 1) << 11 | (code & 8) << 7,
            (Element::E2M1, _) => ((code & 8) << 12 | (code & 7) << 6) >> (3 * pair),
            _ => code << (4 * pair),
        }
    }

    #[inline(always)]
    fn code(self, half: u32, pair: usize) -> u8 {
        let code = match (self.format.element, pair) {
            (Element::E2M1, 3) => half >> 12 & 6 | half >> 11 & 1 | half >> 7 & 8,
            (Element::E2M1, _) => half << (3 * pair) >> 12 & 8 | half << (3 * pair) >> 6 & 7,
            _ => half >> (4 * pair) & 15,
        };
        code as u8
    }

    /// What [`Self::widen`] leaves out, so that sums can be scaled instead.
    pub fn row_scale(self, bytes: &[u8], row: usize) -> f32 {
        read_f32(bytes, self.row_scales_at() + row * size_of::<f32>())
    }

    /// A row's quantised values times their block scales.
    pub fn widen(self, bytes: &[u8], row: usize, out: &mut [f32]) {
        let (strip, row) = (
            &bytes[row / Self::ROWS * self.strip_bytes()..],
            row % Self::ROWS,
        );
        let tiles = strip.chunks(self.tile_bytes());
        for (tile, out) in tiles.zip(out[..self.width].chunks_mut(Self::COLUMNS)) {
            for (block, out) in out.chunks_mut(self.block_columns).enumerate() {
                let values = self.values_of_block(tile, row, block);
                for (step, out) in (block * self.block_columns / STEP..).zip(out.chunks_mut(STEP)) {
                    let words: [u32; 4] = std::array::from_fn(|member| {
                        bytemuck::pod_read_unaligned(
                            &tile[word_at(row, step, member)..][..size_of::<u32>()],
                        )
                    });
                    for (column, out) in out.iter_mut().enumerate() {
                        let half = words[column % 8 / 2] >> (column % 2 * 16);
                        *out = values[usize::from(self.code(half, column / 8 * 2 + row / QUADS))];
                    }
                }
            }
        }
    }

    /// What each code stands for.
    fn values_of_block(self, tile: &[u8], row: usize, block: usize) -> [f32; 16] {
        let at = self.scale_at(row, block);
        let scale = match self.format.element {
            Element::E2M1 => {
                f16::from_bits(u16::from(tile[at]) << FP4_SCALE_SHIFT).to_f32() / FP4_SCALE_GAIN
            }
            _ => self.dtype.decode(&tile[at..]),
        };
        let zero_point = match self.format.has_zero_points {
            true => {
                tile[self.zero_points_at() + row % QUADS * self.blocks() + block]
                    >> (row / QUADS * 4)
                    & 15
            }
            false => self.format.middle(),
        };
        std::array::from_fn(|code| {
            self.dtype
                .round(self.format.decode(code as u8, zero_point) * scale)
        })
    }
}

fn word_at(row: usize, step: usize, member: usize) -> usize {
    step / 4 * CODE_BYTES / 2
        + (row % QUADS * 4 + member) * CHUNK_BYTES
        + step % 4 * size_of::<u32>()
}

/// The byte has no sign and no zero, so those go into the codes. It is exact down to 2^-30 of a row's largest.
fn encode_fp4_scale(scale: f32, codes: &mut [u8]) -> u8 {
    let gained = f16::from_f32(scale.abs() * FP4_SCALE_GAIN);
    if !gained.is_normal() {
        codes.fill(0);
    } else if scale < 0.0 {
        codes.iter_mut().for_each(|code| *code ^= 8);
    }
    (gained.to_bits() >> FP4_SCALE_SHIFT) as u8
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_code_and_scale_comes_back_exactly() {
        let scales = [448.0, -0.75, 0.0, 0.005859375, 3.25e-3, 1e30];
        for (format, block_columns) in [
            (Format::NVFP4, 16),
            (Format::MXFP4, 32),
            (Format::integers(4, 32, true), 32),
            (Format::integers(4, 128, false), 128),
        ] {
            let tiled = Tiled {
                format,
                dtype: Dtype::F32,
                rows: 16,
                width: 200,
                block_columns,
                is_reordered: false,
            };
            let kinds = if format.element == Element::E2M1 {
                4
            } else {
                6
            };
            let code =
                |row: usize, column: usize| ((row * 7 + column * 3 + column / 16) % 16) as u8;
            let scale = |row: usize, block: usize| scales[(row + block) % kinds];
            let zero_point = |row: usize, block: usize| {
                if format.has_zero_points {
                    code(block, row)
                } else {
                    8
                }
            };
            let mut bytes = vec![0; tiled.bytes()];
            let units = Vec::from_iter((0..16).map(|row| {
                let blocks = 0..256 / block_columns;
                let mut from = QuantizedRow {
                    codes: (0..256).map(|column| code(row, column)).collect(),
                    scales: blocks.clone().map(|block| scale(row, block)).collect(),
                    zero_points: blocks.map(|block| zero_point(row, block)).collect(),
                    row_scale: 1.0,
                };
                tiled.write_row(row, &mut from, &mut bytes)
            }));
            for (row, unit) in units.into_iter().enumerate() {
                let mut found = [f32::NAN; 200];
                tiled.widen(&bytes, row, &mut found);
                let expected = std::array::from_fn(|column| {
                    let block = column / block_columns;
                    format.decode(code(row, column), zero_point(row, block)) * scale(row, block)
                });
                assert_eq!(
                    found.map(|value| value * unit),
                    expected,
                    "{format}, row {row}"
                );
            }
        }
    }
}

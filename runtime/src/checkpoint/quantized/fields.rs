//! Matrices of 4-bit or 8-bit numbers, in any of the orders in which checkpoints pack them.

/// How far one dimension moves through the fields.
#[derive(Clone, Copy)]
pub(super) enum Step {
    By(usize),
    /// Neighbours share an I32, and such words are `stride` fields apart.
    InWords {
        per_word: usize,
        stride: usize,
    },
    /// A word holds the four even ones and then the four odd ones, as in AWQ.
    EvenFirst,
}

impl Step {
    pub fn of(self, index: usize) -> usize {
        match self {
            Self::By(stride) => index * stride,
            Self::InWords { per_word, stride } => index / per_word * stride + index % per_word,
            Self::EvenFirst => index / 8 * 8 + index % 2 * 4 + index % 8 / 2,
        }
    }
}

/// A byte's first field is its low bits.
#[derive(Clone, Copy)]
pub(super) struct Fields<'a> {
    pub bytes: &'a [u8],
    pub bits: usize,
    pub row: Step,
    pub column: Step,
}

impl Fields<'_> {
    pub fn get(&self, row: usize, column: usize) -> u8 {
        self.at(self.row.of(row) + self.column.of(column))
    }

    /// GPTQModel takes the ones from a whole word, so a field of 0 has borrowed from the next.
    pub fn plus_one(&self, row: usize, column: usize) -> u8 {
        let (bit, mask) = (
            (self.row.of(row) + self.column.of(column)) * self.bits,
            (1 << self.bits) - 1,
        );
        let word = u32::from_le_bytes(self.bytes.as_chunks().0[bit / 32]);
        (word.wrapping_add(u32::MAX / mask) >> (bit % 32) & mask) as u8
    }

    #[inline(always)]
    pub fn at(&self, place: usize) -> u8 {
        match self.bits {
            4 => self.bytes[place / 2] >> (place % 2 * 4) & 15,
            _ => self.bytes[place],
        }
    }
}

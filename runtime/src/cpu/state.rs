//! The recurrent state of each sequence.

use super::buffers::zeros;
use crate::core::Result;
use crate::exec::SequenceChunk;

/// What one operation keeps for each slot that has been used.
pub(super) struct States {
    len: usize,
    slots: Vec<Vec<f32>>,
}

impl States {
    pub fn new(len: usize) -> Self {
        Self {
            len,
            slots: Vec::new(),
        }
    }

    fn grow(&mut self, slot: usize) -> Result<()> {
        while self.slots.len() <= slot {
            self.slots.push(zeros(self.len)?);
        }
        Ok(())
    }

    pub fn copy(&mut self, slots: [usize; 2]) -> Result<()> {
        self.grow(slots[0].max(slots[1]))?;
        let [from, to] = self
            .slots
            .get_disjoint_mut(slots)
            .expect("a snapshot has a slot of its own");
        to.copy_from_slice(from);
        Ok(())
    }

    pub fn of(&mut self, chunk: &SequenceChunk) -> Result<&mut [f32]> {
        self.grow(chunk.slot)?;
        let state = &mut self.slots[chunk.slot];
        if chunk.start == 0 {
            state.fill(0.0);
        }
        Ok(state)
    }
}

pub(super) fn with_first_rows(
    chunks: &[SequenceChunk],
) -> impl Iterator<Item = (&SequenceChunk, usize)> {
    chunks.iter().scan(0, |end, chunk| {
        *end += chunk.tokens.len();
        Some((chunk, *end - chunk.tokens.len()))
    })
}

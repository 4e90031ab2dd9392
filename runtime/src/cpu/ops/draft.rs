//! The hidden state that a step leaves for its draft.

use super::{Replay, Run};
use crate::core::Result;
use crate::cpu::buffers::Buffers;
use crate::graph::ops::{LoadHidden, SaveHidden};

impl Run for SaveHidden {
    fn run(&self, cx: &mut Replay, buffers: &Buffers, _: &mut [Vec<f32>]) -> Result<()> {
        *cx.hidden = buffers.rows(self.x).to_vec();
        Ok(())
    }
}

impl Run for LoadHidden {
    fn run(&self, cx: &mut Replay, _: &Buffers, outputs: &mut [Vec<f32>]) -> Result<()> {
        let width = self.out.width;
        let rows = cx
            .chunks
            .iter()
            .flat_map(|chunk| chunk.state_row..chunk.state_row + chunk.tokens.len());
        for (out, row) in outputs[0].chunks_mut(width).zip(rows) {
            out.copy_from_slice(&cx.hidden[row * width..][..width]);
        }
        Ok(())
    }
}

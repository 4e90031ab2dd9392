//! Embedding lookup.

use super::{Replay, Run};
use crate::core::Result;
use crate::cpu::buffers::Buffers;
use crate::graph::ops::Embed;

impl Run for Embed {
    fn run(&self, cx: &mut Replay, _: &Buffers, outputs: &mut [Vec<f32>]) -> Result<()> {
        let table = &cx.weights[self.table];
        let tokens = cx
            .chunks
            .iter()
            .flat_map(|chunk| chunk.tokens.iter().zip(chunk.start..));
        let ids = tokens.map(|(&id, at)| {
            self.position_offset
                .map_or(id as usize, |offset| at + offset)
        });
        for (out, id) in outputs[0].chunks_mut(self.out.width).zip(ids) {
            match id
                .checked_sub(self.first_id)
                .filter(|&row| row < table.rows())
            {
                Some(row) => table.widen_into(row, out),
                None => out.fill(0.0),
            }
        }
        Ok(())
    }
}

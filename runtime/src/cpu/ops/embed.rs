//! Embedding lookup.

use super::{Replay, Run};
use crate::core::Result;
use crate::cpu::buffers::Buffers;
use crate::graph::ops::{Embed, Ids};

impl Run for Embed {
    fn run(&self, cx: &mut Replay, buffers: &Buffers, outputs: &mut [Vec<f32>]) -> Result<()> {
        let table = &cx.weights[self.table];
        let tokens = cx
            .chunks
            .iter()
            .flat_map(|chunk| chunk.tokens.iter().zip(chunk.start..));
        let ids: Vec<Option<usize>> = match self.ids {
            Ids::Tokens => tokens.map(|(&id, _)| Some(id as usize)).collect(),
            Ids::Positions(offset) => tokens.map(|(_, at)| Some(at + offset)).collect(),
            Ids::Numbers { ids, rows_in_table } => {
                let known = |id: f32| {
                    (0.0..rows_in_table as f32)
                        .contains(&id)
                        .then_some(id as usize)
                };
                buffers.rows(ids).to_vec().into_iter().map(known).collect()
            }
        };
        for (out, id) in outputs[0].chunks_mut(self.out.width).zip(ids) {
            match id.map(|id| id.wrapping_sub(self.first_id)) {
                Some(row) if row < table.rows() => table.widen_into(row, out),
                Some(_) => out.fill(0.0),
                None => out.fill(f32::NAN),
            }
        }
        Ok(())
    }
}

//! Keeping only the rows that need logits.

use super::{Replay, Run};
use crate::core::Result;
use crate::cpu::buffers::Buffers;
use crate::exec::logit_row_indices;
use crate::graph::ops::SelectRows;

impl Run for SelectRows {
    fn run(&self, cx: &mut Replay, buffers: &Buffers, outputs: &mut [Vec<f32>]) -> Result<()> {
        for (out, row) in outputs[0]
            .chunks_mut(self.x.width)
            .zip(logit_row_indices(cx.chunks))
        {
            out.copy_from_slice(buffers.rows(self.x).row(row));
        }
        Ok(())
    }
}

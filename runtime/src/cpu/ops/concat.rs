//! Tensors that are made of others.

use super::{Replay, Run};
use crate::core::Result;
use crate::cpu::buffers::Buffers;
use crate::graph::ops::{Arrange, Stack};

impl Run for Arrange {
    fn run(&self, _: &mut Replay, buffers: &Buffers, outputs: &mut [Vec<f32>]) -> Result<()> {
        outputs[0].fill(0.0);
        for &(column, piece) in &self.pieces {
            for (row, out) in outputs[0].chunks_mut(self.out.width).enumerate() {
                out[column..][..piece.width].copy_from_slice(buffers.rows(piece).row(row));
            }
        }
        Ok(())
    }
}

impl Run for Stack {
    fn run(&self, _: &mut Replay, buffers: &Buffers, outputs: &mut [Vec<f32>]) -> Result<()> {
        outputs[0].clear();
        self.parts
            .iter()
            .for_each(|&part| outputs[0].extend(buffers.values(part)));
        Ok(())
    }
}

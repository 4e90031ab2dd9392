//! The weighted sum of a token's experts, which a region computes as it reads it.

use std::ptr;

use super::region::{FusedStage, Operand, Region, Storage};
use crate::graph::{BufferId, COMBINE, Matrix};

/// For each token, its `rows` times their `weights`, and `plus`. Each is a whole, dense buffer.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Combine {
    /// Which of the region's inputs it gives.
    pub input: usize,
    /// One for each slot. Those with a weight of 0 may hold anything.
    pub rows: Matrix,
    pub weights: Matrix,
    pub plus: Option<Matrix>,
}

impl Combine {
    pub fn reads(&self) -> impl Iterator<Item = BufferId> {
        let matrices = [self.rows, self.weights].into_iter().chain(self.plus);
        matrices.map(|matrix| matrix.buffer)
    }

    /// The region that only stores it.
    pub(crate) fn into_region(self, out: Matrix) -> Region {
        let operand = |storage| Operand {
            storage,
            offset: 0,
            outer_strides: vec![out.pitch],
            inner_strides: vec![1],
        };
        Region {
            stages: FusedStage::whole(&COMBINE, 1),
            outer: vec![out.rows],
            inner: vec![out.width],
            reduces: false,
            inputs: vec![operand(Storage::Zeros)],
            combine: Some(self),
            scalars: Vec::new(),
            outputs: vec![operand(Storage::Buffer(out.buffer))],
        }
    }
}

impl Region {
    pub fn only_combines(&self) -> bool {
        ptr::eq(self.stages[0].kernel, &COMBINE)
    }
}

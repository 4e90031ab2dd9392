//! Taking the elements of a table that a tensor of indices names.

use super::region::offsets;
use super::{Replay, Run};
use crate::core::Result;
use crate::cpu::buffers::Buffers;
use crate::graph::ops::{Lookup, Operand};

/// An operand's storage, or `None` for zeros, and where each of its outer indices leads.
pub(super) struct Strided<'a> {
    values: Option<&'a [f32]>,
    offsets: Vec<usize>,
}

impl<'a> Strided<'a> {
    pub fn new(operand: &Operand, sizes: &[usize], cx: &Replay<'a>, buffers: &'a Buffers) -> Self {
        Self {
            values: cx.values(operand.storage, buffers),
            offsets: offsets(operand.offset, sizes, &operand.outer_strides),
        }
    }

    pub fn at(&self, outer: usize) -> f32 {
        self.entry(outer, 0.0, [1, 0])
    }

    pub fn entry(&self, outer: usize, index: f32, [len, stride]: [usize; 2]) -> f32 {
        self.values.map_or(0.0, |values| {
            values[self.offsets[outer] + (index as usize).min(len - 1) * stride]
        })
    }
}

impl Run for Lookup {
    fn run(&self, cx: &mut Replay, buffers: &Buffers, outputs: &mut [Vec<f32>]) -> Result<()> {
        let [table, index] =
            [&self.table, &self.index].map(|it| Strided::new(it, &self.sizes, cx, buffers));
        for (at, out) in outputs[0].iter_mut().enumerate() {
            *out = table.entry(at, index.at(at), [self.len, self.table.inner_strides[0]]);
        }
        Ok(())
    }
}

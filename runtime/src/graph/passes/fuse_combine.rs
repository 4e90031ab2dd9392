//! The weighted sum of a token's experts, which the next region computes as it reads it.

use std::ptr;

use super::fuse_regions::Link;
use crate::graph::kernel::MIX;
use crate::graph::ops::{Op, Operand, Region, Storage};
use crate::graph::record::{BufferId, Matrix, Record};

/// For each token, its `rows` times their `weights`, and `plus`. Each is a whole, dense buffer.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Mix {
    /// Which of the region's inputs it gives.
    pub input: usize,
    /// One for each slot. Those with a weight of 0 may hold anything.
    pub rows: Matrix,
    pub weights: Matrix,
    pub plus: Option<Matrix>,
}

impl Mix {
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
            links: Link::whole(&MIX, 1),
            outer: vec![out.rows],
            inner: vec![out.width],
            reduces: false,
            inputs: vec![operand(Storage::Zeros)],
            mix: Some(self),
            scalars: Vec::new(),
            outputs: vec![operand(Storage::Buffer(out.buffer))],
        }
    }
}

impl Region {
    pub fn only_mixes(&self) -> bool {
        ptr::eq(self.links[0].kernel, &MIX)
    }
}

/// Hands each mix to the region that reads it, where nothing else does.
pub(crate) fn fold(record: &mut Record) {
    let is_mix = |op: &Op| matches!(op, Op::Fused(region) if region.only_mixes());
    if !record.ops.iter().any(is_mix) {
        return;
    }
    let readers = record.readers();
    record.ops.reverse();
    let mut ops = Vec::new();
    while let Some(op) = record.ops.pop() {
        let is_folded = match &op {
            Op::Fused(store) if store.only_mixes() && readers[op.writes()[0]] == 1 => {
                hand_over(store, record.ops.iter_mut().rev()).is_some()
            }
            _ => false,
        };
        if !is_folded {
            ops.push(op);
        }
    }
    record.ops = ops;
}

fn hand_over<'a>(store: &Region, mut later: impl Iterator<Item = &'a mut Op>) -> Option<()> {
    let (mix, stored) = (store.mix?, &store.outputs[0]);
    let buffer = stored.buffer()?;
    let Op::Fused(reader) = later.find(|op| op.reads().contains(&buffer))? else {
        return None;
    };
    let mut places =
        (0..reader.inputs.len()).filter(|&n| reader.inputs[n].storage == stored.storage);
    let (Some(input), None, None) = (places.next(), places.next(), reader.mix) else {
        return None;
    };
    let operand = &reader.inputs[input];
    let has_same_rows = (&reader.outer, reader.width()) == (&store.outer, store.width())
        && operand.outer_strides == stored.outer_strides
        && reader.is_contiguous(operand);
    has_same_rows.then(|| {
        reader.inputs[input].storage = Storage::Zeros;
        reader.mix = Some(Mix { input, ..mix });
    })
}

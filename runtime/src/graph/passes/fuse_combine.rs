//! Hands each MoE combine to the region that reads it, where nothing else does.

use super::Context;
use crate::graph::Record;
use crate::graph::ops::{Combine, Op, Region, Storage};

pub(super) fn run(record: &mut Record, _: &Context) {
    let is_combine = |op: &Op| matches!(op, Op::Fused(region) if region.only_combines());
    if !record.ops.iter().any(is_combine) {
        return;
    }
    let readers = record.readers();
    record.ops.reverse();
    let mut ops = Vec::new();
    while let Some(op) = record.ops.pop() {
        let is_folded = match &op {
            Op::Fused(store) if store.only_combines() && readers[op.writes()[0]] == 1 => {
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
    let (combine, stored) = (store.combine?, &store.outputs[0]);
    let buffer = stored.buffer()?;
    let Op::Fused(reader) = later.find(|op| op.reads().contains(&buffer))? else {
        return None;
    };
    let mut places =
        (0..reader.inputs.len()).filter(|&n| reader.inputs[n].storage == stored.storage);
    let (Some(input), None, None) = (places.next(), places.next(), reader.combine) else {
        return None;
    };
    let operand = &reader.inputs[input];
    let has_same_rows = (&reader.outer, reader.width()) == (&store.outer, store.width())
        && operand.outer_strides == stored.outer_strides
        && reader.is_contiguous(operand);
    has_same_rows.then(|| {
        reader.inputs[input].storage = Storage::Zeros;
        reader.combine = Some(Combine { input, ..combine });
    })
}

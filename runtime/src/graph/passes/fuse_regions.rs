//! Chains regions that the compiler had to keep apart, so that values pass between them in registers.
//!
//! The compiler cannot fuse across an iteration of a loop, or across an all-reduce. A record has no
//! loops, and only the all-reduces that its mapping needs.

use super::Context;
use crate::graph::ops::{Angles, FusedStage, Op, Operand, Region, Storage};
use crate::graph::{BufferId, Record};

const MOST_STAGES: usize = 4;
/// A block keeps a chained row's inputs in registers, and has room for about this many elements.
const MOST_ELEMENTS: usize = 40 << 10;

/// Moves each region down into its first reader, where that is a region over the same elements. Where it is a
/// dispatch or RoPE by tables, the region is put right before it, so that a back end can make one launch of the two.
pub(super) fn run(record: &mut Record, _: &Context) {
    let readers = record.readers();
    // For each buffer, the region that wrote it, while none of that region's results has been read.
    let mut unread: Vec<Option<usize>> = vec![None; record.buffers.len()];
    let mut ops: Vec<Option<Op>> = Vec::new();
    for mut op in std::mem::take(&mut record.ops) {
        for buffer in op.reads() {
            let Some(earlier) = unread[buffer].map(|place| &mut ops[place]) else {
                continue;
            };
            earlier
                .iter()
                .flat_map(Op::writes)
                .for_each(|buffer| unread[buffer] = None);
            if let (Some(Op::Fused(first)), Op::Fused(then)) = (&*earlier, &op)
                && let Some(both) = chain(first, then, &readers)
            {
                (*earlier, op) = (None, Op::Fused(both));
            } else if follows_region(&op, buffer) {
                let region = earlier.take();
                ops.push(region);
            }
        }
        if matches!(op, Op::Fused(_)) {
            op.writes()
                .into_iter()
                .for_each(|buffer| unread[buffer] = Some(ops.len()));
        }
        ops.push(Some(op));
    }
    record.ops = ops.into_iter().flatten().collect();
}

fn follows_region(op: &Op, input: BufferId) -> bool {
    match op {
        Op::Rotary(it) => it.x.buffer == input && matches!(it.angles, Angles::Tables(_)),
        _ => matches!(op, Op::Dispatch(_)),
    }
}

fn chain(first: &Region, then: &Region, readers: &[usize]) -> Option<Region> {
    let is_refused = first.stages.len() + then.stages.len() > MOST_STAGES
        || first.stays_apart()
        || then.stays_apart()
        || first.only_combines()
        || then.combine.is_some();
    if is_refused {
        return None;
    }
    let rows_of = if first.reduces { first } else { then };
    let (mut both, then) = (with_rows_of(rows_of, first)?, with_rows_of(rows_of, then)?);
    both.reduces |= then.reduces;

    let inputs = then.inputs.iter().map(|input| both.take_input(input));
    let inputs: Vec<usize> = inputs.collect::<Option<_>>()?;
    both.drop_outputs(|output| {
        then.inputs.contains(output) && output.buffer().is_some_and(|buffer| readers[buffer] == 1)
    });
    let (scalars, outputs) = (both.scalars.len(), both.outputs.len());
    both.stages.extend(then.stages.iter().map(|stage| {
        FusedStage {
            kernel: stage.kernel,
            inputs: stage.inputs.iter().map(|&input| inputs[input]).collect(),
            first_scalar: scalars + stage.first_scalar,
            stored: stage
                .stored
                .iter()
                .map(|&output| Some(outputs + output?))
                .collect(),
            carried: stage
                .carried
                .iter()
                .map(|&input| Some(inputs[input?]))
                .collect(),
        }
    }));
    both.scalars.extend(then.scalars);
    both.outputs.extend(then.outputs);
    let loaded = both
        .inputs
        .iter()
        .filter(|input| input.storage != Storage::Zeros);
    (loaded.count() * both.width() <= MOST_ELEMENTS).then_some(both)
}

/// The region with its dimensions divided into rows and columns as the other's are. Later row
/// dimensions of size 1 count as columns, so that a norm over the only group has a row for each token.
fn with_rows_of(other: &Region, region: &Region) -> Option<Region> {
    let sizes = |region: &Region| [&region.outer[..], &region.inner].concat();
    if sizes(other) != sizes(region) || region.reduces && region.outer != other.outer {
        return None;
    }
    let ones = other
        .outer
        .iter()
        .skip(1)
        .rev()
        .take_while(|&&size| size == 1);
    let cut = other.outer.len() - ones.count();
    // A mix finds its token by the number of the row.
    if region.combine.is_some() && cut != region.outer.len() {
        return None;
    }
    let divide = |outer: &mut Vec<usize>, inner: &mut Vec<usize>| {
        outer.append(inner);
        *inner = outer.split_off(cut);
    };
    let mut region = region.clone();
    divide(&mut region.outer, &mut region.inner);
    for operand in region.inputs.iter_mut().chain(&mut region.outputs) {
        divide(&mut operand.outer_strides, &mut operand.inner_strides);
        // Back ends know a value that is the same along a row by strides that are all 0.
        operand.inner_strides[..other.outer.len() - cut].fill(0);
    }
    Some(region)
}

impl Region {
    /// The input for a later stage's operand. `None` if that is a result, but from other elements.
    fn take_input(&mut self, operand: &Operand) -> Option<usize> {
        let next = self.inputs.len();
        let Some(output) = self
            .outputs
            .iter()
            .position(|output| output.storage == operand.storage)
        else {
            // Zeros may stand for what is carried or mixed.
            let is_same = |input: &Operand| input == operand && input.storage != Storage::Zeros;
            let same = self.inputs.iter().position(is_same);
            self.inputs.extend(same.is_none().then(|| operand.clone()));
            return same.or(Some(next));
        };
        if self.outputs[output] != *operand {
            return None;
        }
        let mut results = self
            .stages
            .iter_mut()
            .flat_map(|stage| stage.stored.iter().zip(&mut stage.carried));
        let (_, carried) = results.find(|(stored, _)| **stored == Some(output))?;
        if carried.is_none() {
            self.inputs.push(Operand {
                storage: Storage::Zeros,
                offset: 0,
                outer_strides: vec![0; self.outer.len()],
                inner_strides: vec![0; self.inner.len()],
            });
        }
        Some(*carried.get_or_insert(next))
    }

    fn drop_outputs(&mut self, is_dropped: impl Fn(&Operand) -> bool) {
        let outputs = std::mem::take(&mut self.outputs);
        for stored in self.stages.iter_mut().flat_map(|stage| &mut stage.stored) {
            let kept = stored
                .map(|output| &outputs[output])
                .filter(|output| !is_dropped(output));
            *stored = kept.map(|_| self.outputs.len());
            self.outputs.extend(kept.cloned());
        }
    }
}

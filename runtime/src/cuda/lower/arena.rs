//! Gives each buffer of a record a place in one allocation, reusing what is no longer read.

use super::schedule::Fork;
use super::{Group, PeerSlot, Resource};
use crate::graph::ops::{Op, Stack};
use crate::graph::{BufferId, Record};

const ALIGNMENT: usize = 256;
/// What kernels read at once, and so expect every buffer to start on.
const CHUNK_BYTES: usize = 16;

pub(crate) struct Arena {
    /// In bytes, for each buffer.
    pub offsets: Vec<usize>,
    /// For a buffer that lies in the memory shared with peers instead, its slot there.
    pub slots: Vec<Option<usize>>,
    pub bytes: usize,
    /// For a buffer that is written straight into a stack, that stack and its offset there.
    homes: Vec<Option<(BufferId, usize)>>,
}

impl Arena {
    /// No buffer that a launch writes overlaps one that it reads, or one that the other branch of
    /// a fork uses. Those that are `kept` outlast the step.
    pub fn assign(record: &Record, groups: &[Group], forks: &[Fork], kept: &[BufferId]) -> Self {
        let mut ends = Vec::from_iter(0..groups.len());
        for Fork { main, side } in forks {
            ends[main.start..side.end].fill(side.end - 1);
        }
        let mut slots = vec![None; record.buffers.len()];
        for group in groups {
            if let Resource::PeerSlot(PeerSlot { index, input, sum }) = group.kernels.resource() {
                for buffer in input.map(|x| x.buffer).into_iter().chain(sum) {
                    slots[buffer] = Some(index);
                }
            }
        }
        let homes = homes(record, &slots);
        let owner = |buffer: BufferId| homes[buffer].map_or(buffer, |(stack, _)| stack);
        let mut last_use = vec![0; record.buffers.len()];
        for (&time, group) in ends.iter().zip(groups) {
            let used = group
                .ops
                .iter()
                .flat_map(|op| [op.reads(), op.writes()].concat());
            used.for_each(|buffer| last_use[owner(buffer)] = time);
        }
        let results = record.results().map(|result| result.buffer);
        for buffer in results.chain(kept.iter().copied()) {
            last_use[owner(buffer)] = usize::MAX;
        }

        let size = |buffer: BufferId| record.buffers[buffer].bytes().next_multiple_of(ALIGNMENT);
        let (mut offsets, mut bytes) = (vec![0; record.buffers.len()], 0);
        // In order of offset.
        let mut live: Vec<BufferId> = Vec::new();
        for (time, group) in groups.iter().enumerate() {
            live.retain(|&buffer| last_use[buffer] >= time);
            let unstored = group.kernels.unstored();
            for buffer in group.ops.iter().flat_map(|op| op.writes()).map(owner) {
                if live.contains(&buffer) || unstored.contains(&buffer) {
                    continue;
                }
                let (mut offset, mut index) = (0, 0);
                while let Some(&next) = live.get(index)
                    && offsets[next] < offset + size(buffer)
                {
                    (offset, index) = (offsets[next] + size(next), index + 1);
                }
                live.insert(index, buffer);
                offsets[buffer] = offset;
                bytes = bytes.max(offset + size(buffer));
            }
        }
        for (buffer, home) in homes.iter().enumerate() {
            if let Some((stack, skipped)) = *home {
                offsets[buffer] = offsets[stack] + skipped;
            }
        }
        Self {
            offsets,
            slots,
            bytes,
            homes,
        }
    }

    /// Whether the parts are written straight into the stack.
    pub fn holds(&self, Stack { parts, out }: &Stack) -> bool {
        parts
            .iter()
            .all(|&part| self.homes[part].is_some_and(|(stack, _)| stack == *out))
    }
}

/// A stack's parts are written into it, unless one has another place, holds parts itself, or would start off a chunk.
fn homes(record: &Record, slots: &[Option<usize>]) -> Vec<Option<(BufferId, usize)>> {
    let mut homes: Vec<Option<(BufferId, usize)>> = vec![None; record.buffers.len()];
    for op in &record.ops {
        let Op::Stack(Stack { parts, out }) = op else {
            continue;
        };
        let start = |n: usize| {
            parts[..n]
                .iter()
                .map(|&part| record.buffers[part].bytes())
                .sum::<usize>()
        };
        let is_free = |n: usize| {
            let part = parts[n];
            homes[part].is_none()
                && !homes.iter().flatten().any(|&(stack, _)| stack == part)
                && slots[part].is_none()
                && !parts[..n].contains(&part)
                && start(n) % CHUNK_BYTES == 0
        };
        if slots[*out].is_none() && (0..parts.len()).all(is_free) {
            (0..parts.len()).for_each(|n| homes[parts[n]] = Some((*out, start(n))));
        }
    }
    homes
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::core::Dtype;
    use crate::graph::Buffer;

    #[test]
    fn a_stack_that_holds_its_parts_is_copied_into_another() {
        let buffer = |len| Buffer {
            len,
            dtype: Dtype::F32,
            overlaps: false,
            strategy: None,
            line: "",
        };
        let stack = |parts: [BufferId; 2], out| {
            Op::Stack(Stack {
                parts: parts.into(),
                out,
            })
        };
        let record = Record {
            buffers: [4, 4, 8, 4, 12].map(buffer).into(),
            ops: vec![stack([0, 1], 2), stack([3, 2], 4)],
            ..Record::default()
        };
        assert_eq!(
            homes(&record, &[None; 5]),
            [Some((2, 0)), Some((2, 16)), None, None, None]
        );
    }
}

//! Gives each buffer of a record a place in one allocation, reusing what is no longer read.

use super::placement::{Form, Group};
use super::schedule::Fork;
use crate::record::{BufferId, Record};

const ALIGNMENT: usize = 256;

pub(super) struct Arena {
    /// In bytes, for each buffer.
    pub offsets: Vec<usize>,
    /// For a buffer that lies in the memory shared with peers instead, its slot there.
    pub slots: Vec<Option<usize>>,
    pub bytes: usize,
}

impl Arena {
    /// No buffer that a launch writes overlaps one that it reads, or one that the other branch of
    /// a fork uses.
    pub fn assign(record: &Record, groups: &[Group], forks: &[Fork]) -> Self {
        let mut ends = Vec::from_iter(0..groups.len());
        for Fork { main, side } in forks {
            ends[main.start..side.end].fill(side.end - 1);
        }
        let mut last_use = vec![0; record.buffers.len()];
        for (&time, group) in ends.iter().zip(groups) {
            for op in group.ops {
                op.reads()
                    .into_iter()
                    .chain(op.writes())
                    .for_each(|buffer| last_use[buffer] = time);
            }
        }
        for result in record.results() {
            last_use[result.buffer] = usize::MAX;
        }

        let size = |buffer: BufferId| record.buffers[buffer].bytes().next_multiple_of(ALIGNMENT);
        let mut arena = Self {
            offsets: vec![0; record.buffers.len()],
            slots: vec![None; record.buffers.len()],
            bytes: 0,
        };
        // In order of offset.
        let mut live: Vec<BufferId> = Vec::new();
        for (time, group) in groups.iter().enumerate() {
            if let Form::BetweenPeers(turn) = &group.form {
                turn.in_slot()
                    .for_each(|buffer| arena.slots[buffer] = Some(turn.slot));
            }
            live.retain(|&buffer| last_use[buffer] >= time);
            for buffer in group.ops.iter().flat_map(|op| op.writes()) {
                let (mut offset, mut index) = (0, 0);
                while let Some(&next) = live.get(index)
                    && arena.offsets[next] < offset + size(buffer)
                {
                    (offset, index) = (arena.offsets[next] + size(next), index + 1);
                }
                live.insert(index, buffer);
                arena.offsets[buffer] = offset;
                arena.bytes = arena.bytes.max(offset + size(buffer));
            }
        }
        arena
    }
}

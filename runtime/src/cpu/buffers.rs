//! The memory of a record's buffers.

use std::collections::HashMap;

use super::memory::out_of_memory;
use crate::core::Result;
use crate::graph::{BufferId, Matrix, Record};

/// Rows of values.
#[derive(Clone, Copy)]
pub(crate) struct Rows<'a> {
    pub values: &'a [f32],
    pub rows: usize,
    pub width: usize,
    pub pitch: usize,
}

impl<'a> Rows<'a> {
    pub fn row(self, index: usize) -> &'a [f32] {
        &self.values[index * self.pitch..][..self.width]
    }

    /// Without the first rows.
    pub fn skip(self, rows: usize) -> Self {
        Self {
            values: &self.values[rows * self.pitch..],
            rows: self.rows - rows,
            ..self
        }
    }

    pub fn to_vec(self) -> Vec<f32> {
        Vec::from_iter((0..self.rows).map(|index| self.row(index))).concat()
    }

    /// Some of each row's values.
    pub fn columns(self, first: usize, width: usize) -> Self {
        Self {
            values: &self.values[first..],
            width,
            ..self
        }
    }

    /// The first rows.
    pub fn take(self, rows: usize) -> Self {
        Self {
            rows: rows.min(self.rows),
            ..self
        }
    }
}

/// Buffers whose lives do not overlap share memory, which so stays in the processor's caches.
pub(super) struct Buffers {
    slot_of_buffer: Vec<usize>,
    slots: Vec<Vec<f32>>,
}

impl Buffers {
    pub fn allocate(record: &Record) -> Result<Self> {
        let touched = Vec::from_iter(
            record
                .ops
                .iter()
                .map(|op| [op.reads(), op.writes()].concat()),
        );
        let mut last_use = vec![0; record.buffers.len()];
        for (index, buffers) in touched.iter().enumerate() {
            buffers.iter().for_each(|&buffer| last_use[buffer] = index);
        }
        for result in record.results() {
            last_use[result.buffer] = usize::MAX;
        }

        // Slot 0 serves the buffers of no length, which nothing writes.
        let mut slots = vec![Vec::new()];
        let mut slot_of_buffer = vec![0; record.buffers.len()];
        let mut free_by_len = HashMap::<usize, Vec<usize>>::new();
        for (index, (op, mut touched)) in record.ops.iter().zip(touched).enumerate() {
            for buffer in op.writes() {
                let len = record.buffers[buffer].len;
                slot_of_buffer[buffer] = match free_by_len.entry(len).or_default().pop() {
                    Some(slot) => slot,
                    None => {
                        slots.push(zeros(len)?);
                        slots.len() - 1
                    }
                };
            }
            touched.sort_unstable();
            touched.dedup();
            for buffer in touched
                .into_iter()
                .filter(|&buffer| last_use[buffer] == index)
            {
                let free = free_by_len.entry(record.buffers[buffer].len).or_default();
                free.push(slot_of_buffer[buffer]);
            }
        }
        Ok(Self {
            slot_of_buffer,
            slots,
        })
    }

    pub fn values(&self, buffer: BufferId) -> &[f32] {
        &self.slots[self.slot_of_buffer[buffer]]
    }

    pub fn rows(
        &self,
        Matrix {
            buffer,
            offset,
            rows,
            width,
            pitch,
        }: Matrix,
    ) -> Rows<'_> {
        Rows {
            values: &self.values(buffer)[offset..],
            rows,
            width,
            pitch,
        }
    }

    /// Lets `fill` write these buffers while it reads the others.
    pub fn write<T>(
        &mut self,
        outputs: &[BufferId],
        fill: impl FnOnce(&Self, &mut [Vec<f32>]) -> T,
    ) -> T {
        let take =
            |&buffer: &BufferId| std::mem::take(&mut self.slots[self.slot_of_buffer[buffer]]);
        let mut taken: Vec<_> = outputs.iter().map(take).collect();
        let result = fill(self, &mut taken);
        for (&buffer, values) in outputs.iter().zip(taken) {
            self.slots[self.slot_of_buffer[buffer]] = values;
        }
        result
    }
}

pub(super) fn zeros(len: usize) -> Result<Vec<f32>> {
    let zeros = bytemuck::allocation::try_zeroed_vec(len);
    zeros.map_err(|()| out_of_memory(len.saturating_mul(size_of::<f32>())))
}

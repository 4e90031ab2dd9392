//! The host's memory that a step is described in, and that its tokens come back to. There are two
//! of each, so that a step can be on its way before the one ahead of it has been read.

use std::sync::Arc;

use super::driver::{Address, Gpu};
use super::events::Event;
use super::memory::Pinned;
use super::step::{Edit, Shape, device_edits};
use crate::core::{MAX_WANTED_ROWS, Result};
use crate::cuda::lower::{KernelLaunch, begin};
use crate::exec::{Span, Step};

const LEAST_EDIT_BYTES: usize = 1 << 20;

/// An id and a logit, as in `step.cuh`.
pub(crate) type Winner = [u32; 2];

pub(crate) struct Mailbox {
    gpu: Arc<Gpu>,
    descriptions: [Pinned; 2],
    /// The last of each is in use. Freeing an outgrown one would wait for the GPU.
    edits: [Vec<Pinned>; 2],
    ends: [Event; 2],
    winners: Pinned,
    /// Steps, counted from the first.
    posted: usize,
    collected: usize,
}

impl Mailbox {
    pub fn new(gpu: &Arc<Gpu>, description_bytes: usize) -> Result<Self> {
        let description = || Pinned::zeroed(gpu, description_bytes);
        Ok(Self {
            gpu: gpu.clone(),
            descriptions: [description()?, description()?],
            edits: Default::default(),
            ends: [Event::new(gpu)?, Event::new(gpu)?],
            winners: Pinned::zeroed(gpu, 2 * MAX_WANTED_ROWS * size_of::<Winner>())?,
            posted: 0,
            collected: 0,
        })
    }

    pub fn winners(&self) -> Address {
        self.winners.address()
    }

    /// Whether a step has been posted and not collected.
    pub fn is_waiting(&self) -> bool {
        self.collected < self.posted
    }

    /// Describes the next step, and gives the launch that takes that `to` the GPU.
    pub fn describe(
        &mut self,
        step: &Step,
        shape: Shape,
        group: usize,
        to: Address,
    ) -> Result<KernelLaunch> {
        let (half, ids) = (self.posted % 2, shape.layout().ids);
        let edits = self.list_edits(half, step.spans_of(group))?;
        let description = &mut self.descriptions[half];
        let words = shape.describe(
            step,
            group,
            half * MAX_WANTED_ROWS,
            edits,
            description.as_mut(),
        );
        let followers = if step.follows {
            step.spans_of(group).len()
        } else {
            0
        };
        let last_winners = (1 - half) * MAX_WANTED_ROWS * size_of::<Winner>();
        let last_winners = self.winners.address() + last_winners as u64;
        Ok(begin(
            [description.address(), to],
            words,
            ids..ids + followers,
            last_winners,
        ))
    }

    fn list_edits(&mut self, half: usize, spans: &[Span]) -> Result<Address> {
        let lists = spans.iter().flat_map(device_edits).map(|list| &list.edits);
        let (count, buffers) = (
            lists.clone().map(Vec::len).sum::<usize>(),
            &mut self.edits[half],
        );
        if count
            > buffers
                .last_mut()
                .map_or(0, |last| last.as_mut::<Edit>().len())
        {
            let bytes = (count * size_of::<Edit>()).next_power_of_two();
            buffers.push(Pinned::zeroed(&self.gpu, bytes.max(LEAST_EDIT_BYTES))?);
        }
        let Some(buffer) = buffers.last_mut() else {
            return Ok(0);
        };
        for (out, edit) in buffer.as_mut::<Edit>().iter_mut().zip(lists.flatten()) {
            // No vocabulary reaches the top bit.
            let id = edit.id.min(i32::MAX as u32);
            *out = [id | u32::from(edit.has_occurred) << 31, edit.bias.to_bits()];
        }
        Ok(buffer.address())
    }

    /// Notes that the step which was last described is on the stream.
    pub fn post(&mut self) -> Result<()> {
        self.ends[self.posted % 2].mark(self.gpu.stream)?;
        self.posted += 1;
        Ok(())
    }

    /// Waits for the oldest step, and gives what its first `rows` drew.
    pub fn collect(&mut self, rows: usize) -> Result<Vec<Winner>> {
        let half = self.collected % 2;
        self.collected += 1;
        self.ends[half].wait()?;
        Ok(self.winners.read(half * MAX_WANTED_ROWS, rows))
    }
}

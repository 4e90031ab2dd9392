//! The host's memory that a step is described in, and that its tokens come back to. There are two
//! of each, so that a step can be on its way before the one ahead of it has been read.

use std::sync::Arc;

use crate::core::{MAX_LOGIT_ROWS, Result};
use crate::cuda::compile::KernelLaunch;
use crate::cuda::lower::{Edit, SampledToken, Shape, device_edits};
use crate::cuda::ops::utility::begin;
use crate::cuda::sys::{Address, Event, Gpu, Pinned};
use crate::exec::{SequenceChunk, Step};

const LEAST_EDIT_BYTES: usize = 1 << 20;

pub(crate) struct StepStaging {
    gpu: Arc<Gpu>,
    descriptions: [Pinned; 2],
    /// The last of each is in use. Freeing an outgrown one would wait for the GPU.
    edits: [Vec<Pinned>; 2],
    ends: [Event; 2],
    sampled_tokens: Pinned,
    /// Steps, counted from the first.
    submitted: usize,
    collected: usize,
}

impl StepStaging {
    pub fn new(gpu: &Arc<Gpu>, description_bytes: usize) -> Result<Self> {
        let description = || Pinned::zeroed(gpu, description_bytes);
        Ok(Self {
            gpu: gpu.clone(),
            descriptions: [description()?, description()?],
            edits: Default::default(),
            ends: [Event::new(gpu)?, Event::new(gpu)?],
            sampled_tokens: Pinned::zeroed(gpu, 2 * MAX_LOGIT_ROWS * size_of::<SampledToken>())?,
            submitted: 0,
            collected: 0,
        })
    }

    pub fn sampled_tokens(&self) -> Address {
        self.sampled_tokens.address()
    }

    /// Whether a step has been posted and not collected.
    pub fn is_waiting(&self) -> bool {
        self.collected < self.submitted
    }

    /// Describes the next step, and gives the launch that takes that `to` the GPU.
    pub fn describe(
        &mut self,
        step: &Step,
        shape: Shape,
        group: usize,
        to: Address,
    ) -> Result<KernelLaunch> {
        let (half, ids) = (self.submitted % 2, shape.layout().ids);
        let edits = self.list_edits(half, step.chunks_of(group))?;
        let description = &mut self.descriptions[half];
        let words = shape.describe(
            step,
            group,
            half * MAX_LOGIT_ROWS,
            edits,
            description.as_mut(),
        );
        let followers = if step.is_async {
            step.chunks_of(group).len()
        } else {
            0
        };
        let last_sampled_tokens = (1 - half) * MAX_LOGIT_ROWS * size_of::<SampledToken>();
        let last_sampled_tokens = self.sampled_tokens.address() + last_sampled_tokens as u64;
        Ok(begin(
            [description.address(), to],
            words,
            ids..ids + followers,
            last_sampled_tokens,
        ))
    }

    fn list_edits(&mut self, half: usize, chunks: &[SequenceChunk]) -> Result<Address> {
        let lists = chunks.iter().flat_map(device_edits).map(|list| &list.edits);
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
    pub fn submit(&mut self) -> Result<()> {
        self.ends[self.submitted % 2].mark(self.gpu.stream)?;
        self.submitted += 1;
        Ok(())
    }

    /// Waits for the oldest step, and gives what its first `rows` sampled.
    pub fn collect(&mut self, rows: usize) -> Result<Vec<SampledToken>> {
        let half = self.collected % 2;
        self.collected += 1;
        self.ends[half].wait()?;
        Ok(self.sampled_tokens.read(half * MAX_LOGIT_ROWS, rows))
    }
}

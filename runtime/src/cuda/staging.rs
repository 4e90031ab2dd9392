//! The host's memory for a step's description and tensors. There are two of each, so that a step can be on its way
//! before the one ahead of it has been read.

use std::sync::Arc;

use crate::core::Result;
use crate::cuda::compile::KernelLaunch;
use crate::cuda::lower::Shape;
use crate::cuda::ops::utility::begin;
use crate::cuda::sys::{Address, Event, Gpu, Pinned};
use crate::cuda::transfers::Staged;
use crate::exec::Step;

pub(crate) struct StepStaging {
    gpu: Arc<Gpu>,
    descriptions: [Pinned; 2],
    pub tensors: [Staged; 2],
    ends: [Event; 2],
    /// The last logit row of each chunk of the last step, within its group.
    last_rows: Vec<u32>,
    /// Steps whose forward pass is on the stream, counted from the first.
    pub started: usize,
    /// Those whose sampling is too.
    pub submitted: usize,
    pub collected: usize,
}

impl StepStaging {
    pub fn new(gpu: &Arc<Gpu>, description_bytes: usize) -> Result<Self> {
        let description = || Pinned::zeroed(gpu, description_bytes);
        Ok(Self {
            gpu: gpu.clone(),
            descriptions: [description()?, description()?],
            tensors: [Staged::empty(gpu)?, Staged::empty(gpu)?],
            ends: [Event::new(gpu)?, Event::new(gpu)?],
            last_rows: Vec::new(),
            started: 0,
            submitted: 0,
            collected: 0,
        })
    }

    /// Makes room for tensors. A step in flight keeps its results.
    pub fn reserve(&mut self, bytes: usize) -> Result<()> {
        for Staged { memory: old, .. } in &mut self.tensors {
            let kept = old.as_mut::<u8>().len();
            if bytes > kept {
                let mut new = Pinned::zeroed(&self.gpu, bytes)?;
                self.gpu.synchronize()?;
                new.as_mut::<u8>()[..kept].copy_from_slice(old.as_mut());
                *old = new;
            }
        }
        Ok(())
    }

    /// Describes the next step, and gives the launch that takes that `to` the GPU.
    pub fn describe(
        &mut self,
        step: &Step,
        shape: Shape,
        group: usize,
        to: Address,
        sampled_ids: Address,
    ) -> KernelLaunch {
        let (description, at) = (&mut self.descriptions[self.started % 2], shape.layout());
        let words = shape.describe(step, group, &self.last_rows, description.as_mut());
        let ends = step.groups().flat_map(|chunks| {
            chunks.iter().scan(0, |end, chunk| {
                *end += chunk.logit_rows() as u32;
                Some(end.saturating_sub(1))
            })
        });
        self.last_rows.splice(.., ends);
        begin(
            [description.address(), to],
            words,
            at.ids..at.positions,
            sampled_ids,
        )
    }

    /// Notes that all of the newest step is on the stream.
    pub fn submit(&mut self) -> Result<()> {
        self.ends[self.submitted % 2].mark(self.gpu.stream)?;
        self.submitted += 1;
        Ok(())
    }

    /// Counts a step as collected if it was started, whatever has become of it.
    pub fn give_up(&mut self, step: usize) {
        if self.started > step {
            (self.submitted, self.collected) = (self.submitted.max(step + 1), step + 1);
        }
    }

    /// Waits for the oldest step, and says which half it had.
    pub fn collect(&mut self) -> Result<usize> {
        let half = self.collected % 2;
        self.collected += 1;
        self.ends[half].wait().map(|()| half)
    }
}

//! What the host gives a step, on its way to the GPU, and what it reads back.

use std::ops::Range;

use rayon::prelude::*;

use crate::core::{Dtype, Result};
use crate::cuda::sys::{DeviceSlice, Gpu, Pinned};
use crate::exec::{Floats, Step};
use crate::graph::ops::HostInput;

/// The fewest elements that are worth handing to another thread.
const TASK_ELEMENTS: usize = 1 << 16;

/// They pass through page-locked memory: first the results, and then the inputs.
pub(crate) struct Transfers {
    pub given: Vec<(HostInput, DeviceSlice)>,
    /// A dense model's, in f32, if this rank reports them.
    pub results: Vec<(&'static str, DeviceSlice)>,
}

impl Transfers {
    fn places(&self) -> impl Iterator<Item = Range<usize>> {
        let runs = self
            .results
            .iter()
            .map(|it| it.1)
            .chain(self.given.iter().map(|it| it.1));
        runs.scan(0, |end, run| {
            *end += run.bytes();
            Some(*end - run.bytes()..*end)
        })
    }

    pub fn bytes(&self) -> usize {
        self.places().last().map_or(0, |place| place.end)
    }

    /// Each copy runs while the next is being rounded.
    pub fn start_uploads(&self, step: &Step, staging: &mut Pinned) -> Result<()> {
        for ((given, run), place) in self
            .given
            .iter()
            .zip(self.places().skip(self.results.len()))
        {
            let values = given.values(step);
            let tasks =
                staging.as_mut()[place.clone()].par_chunks_mut(TASK_ELEMENTS * run.dtype.size());
            (tasks.zip(values.par_chunks(TASK_ELEMENTS)))
                .for_each(|(out, values)| run.dtype.encode_all(values, out));
            // An input that only passes through to a later stage is left out.
            if !values.is_empty() {
                staging.start_upload(place, run.address)?;
            }
        }
        Ok(())
    }

    pub fn start_downloads(&self, staging: &mut Pinned) -> Result<()> {
        let mut results = self.results.iter().zip(self.places());
        results.try_for_each(|((_, run), place)| staging.start_download(run.address, place))
    }

    /// Once the step has ended. Most of the time goes into faulting in new pages, which threads can share.
    pub fn results(&self, staging: &Pinned) -> impl Iterator<Item = (String, Floats)> {
        self.results
            .iter()
            .zip(self.places())
            .map(|(&(name, run), place)| {
                let values: &[f32] = staging.read(place.start / size_of::<f32>(), run.len);
                let copy = values.par_iter().with_min_len(4 * TASK_ELEMENTS).copied();
                (name.into(), Floats(copy.collect()))
            })
    }
}

pub(crate) fn download(gpu: &Gpu, run: DeviceSlice) -> Result<Floats> {
    if run.dtype == Dtype::F32 {
        let mut values = vec![0f32; run.len];
        return gpu
            .download(run.address, &mut values)
            .map(|()| Floats(values));
    }
    let mut bytes = vec![0u8; run.bytes()];
    gpu.download(run.address, &mut bytes)?;
    Ok(Floats(run.dtype.decode_all(&bytes)))
}

//! What the host gives a step, on its way to the GPU, and what it reads back.

use std::sync::Arc;

use rayon::prelude::*;

use crate::core::{Dtype, Result};
use crate::cuda::sys::{DeviceSlice, Gpu, Pinned};
use crate::exec::{Floats, Step};
use crate::graph::ops::HostInput;

/// The fewest elements that are worth handing to another thread.
const TASK_ELEMENTS: usize = 1 << 16;

pub(crate) struct Uploads {
    given: Vec<(HostInput, DeviceSlice)>,
    staging: Pinned,
}

impl Uploads {
    /// `None` if there is nothing to upload.
    pub fn new(gpu: &Arc<Gpu>, given: Vec<(HostInput, DeviceSlice)>) -> Result<Option<Self>> {
        let bytes = given.iter().map(|(_, run)| run.bytes()).sum();
        let staging = (bytes > 0)
            .then(|| Pinned::zeroed(gpu, bytes))
            .transpose()?;
        Ok(staging.map(|staging| Self { given, staging }))
    }

    /// Each copy runs while the next is being rounded.
    pub fn start(&mut self, step: &Step) -> Result<()> {
        let mut end = 0;
        for (given, run) in &self.given {
            let bytes = end..end + run.bytes();
            end = bytes.end;
            let values = given.values(step);
            let tasks = self.staging.as_mut()[bytes.clone()]
                .par_chunks_mut(TASK_ELEMENTS * run.dtype.size());
            (tasks.zip(values.par_chunks(TASK_ELEMENTS)))
                .for_each(|(out, values)| run.dtype.encode_all(values, out));
            self.staging.start_upload(bytes, run.address)?;
        }
        Ok(())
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

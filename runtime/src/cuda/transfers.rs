//! What the host gives a step, on its way to the GPU, and what it reads back.

use std::sync::Arc;

use rayon::prelude::*;

use super::driver::Gpu;
use super::lower::Run;
use super::memory::Pinned;
use crate::Result;
use crate::backend::Sample;
use crate::record::Given;
use crate::reply::Floats;

/// The fewest elements that are worth handing to another thread.
const TASK_ELEMENTS: usize = 1 << 15;

pub(super) struct Uploads {
    given: Vec<(Given, Run)>,
    staging: Pinned,
}

impl Uploads {
    /// `None` if there is nothing to upload.
    pub fn new(gpu: &Arc<Gpu>, given: Vec<(Given, Run)>) -> Result<Option<Self>> {
        let bytes = given.iter().map(|(_, run)| run.bytes()).sum();
        let staging = (bytes > 0)
            .then(|| Pinned::zeroed(gpu, bytes))
            .transpose()?;
        Ok(staging.map(|staging| Self { given, staging }))
    }

    /// Each copy runs while the next is being rounded.
    pub fn start(&mut self, sample: Option<&Sample>) -> Result<()> {
        let mut end = 0;
        for (given, run) in &self.given {
            let bytes = end..end + run.bytes();
            end = bytes.end;
            let elements =
                self.staging.as_mut()[bytes.clone()].par_chunks_exact_mut(run.dtype.size());
            (elements
                .zip(given.values(sample))
                .with_min_len(TASK_ELEMENTS))
            .for_each(|(out, &value)| run.dtype.encode(value, out));
            self.staging.start_upload(bytes, run.address)?;
        }
        Ok(())
    }
}

pub(super) fn download(gpu: &Gpu, run: Run) -> Result<Floats> {
    let mut bytes = vec![0u8; run.bytes()];
    gpu.download(run.address, &mut bytes)?;
    Ok(Floats(run.dtype.decode_all(&bytes)))
}

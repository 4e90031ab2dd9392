//! What the host gives a step, on its way to the GPU, and what it reads back.

use std::ops::Range;
use std::sync::{Arc, Weak};

use rayon::prelude::*;

use crate::core::{COPY_TASK_ELEMENTS, Dtype, Result, copy_of};
use crate::cuda::lower::Shape;
use crate::cuda::sys::{DeviceSlice, Gpu, Pinned};
use crate::exec::{Floats, Step};
use crate::graph::ops::HostInput;

/// Page-locked memory for a step's tensors: first the results, and then the inputs.
pub(crate) struct Staged {
    pub memory: Pinned,
    /// The shape of the last step that used it, and where each of its inputs came from.
    last: Option<(Shape, Vec<Option<Weak<Floats>>>)>,
}

impl Staged {
    pub fn empty(gpu: &Arc<Gpu>) -> Result<Self> {
        Ok(Self {
            memory: Pinned::zeroed(gpu, 0)?,
            last: None,
        })
    }
}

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

    /// Each copy runs while the next is being rounded. A sampling loop gives most inputs again, which
    /// `staging` then has already.
    pub fn start_uploads(&self, step: &Step, shape: Shape, staging: &mut Staged) -> Result<()> {
        let last = staging.last.take().filter(|last| last.0 == shape);
        let wholes = self.given.iter().map(|it| it.0.whole(step));
        let wholes = Vec::from_iter(wholes.map(|whole| whole.map(Arc::downgrade)));
        let is_staged = |index: usize| {
            let before = last.as_ref().and_then(|last| last.1[index].as_ref());
            (before.zip(wholes[index].as_ref())).is_some_and(|(before, now)| before.ptr_eq(now))
        };
        let places = self.places().skip(self.results.len());
        for (index, ((given, run), place)) in self.given.iter().zip(places).enumerate() {
            let values = given.values(step);
            if !is_staged(index) {
                let bytes = &mut staging.memory.as_mut()[place.clone()];
                let tasks = bytes.par_chunks_mut(COPY_TASK_ELEMENTS * run.dtype.size());
                (tasks.zip(values.par_chunks(COPY_TASK_ELEMENTS)))
                    .for_each(|(out, values)| run.dtype.encode_all(values, out));
            }
            // An input that only passes through to a later stage is left out.
            if !values.is_empty() {
                staging.memory.start_upload(place, run.address)?;
            }
        }
        staging.last = Some((shape, wholes));
        Ok(())
    }

    pub fn start_downloads(&self, staging: &mut Staged) -> Result<()> {
        let mut results = self.results.iter().zip(self.places());
        results.try_for_each(|((_, run), place)| staging.memory.start_download(run.address, place))
    }

    /// Once the step has ended.
    pub fn results(&self, staging: &Staged) -> impl Iterator<Item = (String, Floats)> {
        self.results
            .iter()
            .zip(self.places())
            .map(|(&(name, run), place)| {
                let values = staging.memory.read(place.start / size_of::<f32>(), run.len);
                (name.into(), Floats(copy_of(values)))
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

//! Times work by the GPU's own clock.
#![allow(unsafe_code)]

use std::sync::Arc;

use cudarc::driver::{result, sys};

use super::driver::{self, Gpu};
use crate::{Error, Result};

/// The first driver with the form of `cuEventElapsedTime` that cudarc calls.
const OLDEST_DRIVER: (i32, i32) = (12, 8);

pub(super) struct Stopwatch {
    gpu: Arc<Gpu>,
    start: sys::CUevent,
    stop: sys::CUevent,
}

impl Stopwatch {
    pub fn new(gpu: &Arc<Gpu>) -> Result<Self> {
        if driver::version()? < OLDEST_DRIVER {
            let (major, minor) = OLDEST_DRIVER;
            return Err(Error::Device(format!(
                "tuning needs a driver that runs CUDA {major}.{minor} or later"
            )));
        }
        let event = || result::event::create(sys::CUevent_flags::CU_EVENT_DEFAULT);
        Ok(Self {
            gpu: gpu.clone(),
            start: event()?,
            stop: event()?,
        })
    }

    /// Times what `work` puts on the stream.
    pub fn around(&self, work: impl FnOnce() -> Result<()>) -> Result<()> {
        // SAFETY: the event and the stream are alive.
        let record = |event| unsafe { result::event::record(event, self.gpu.stream) };
        record(self.start)?;
        work()?;
        Ok(record(self.stop)?)
    }

    /// Fails unless that has ended.
    pub fn microseconds(&self) -> Result<f64> {
        // SAFETY: both events are alive.
        let milliseconds = unsafe { result::event::elapsed(self.start, self.stop) }?;
        Ok(1e3 * f64::from(milliseconds))
    }
}

impl Drop for Stopwatch {
    fn drop(&mut self) {
        // SAFETY: both are ours, and the stream is idle.
        self.gpu.release(|| unsafe {
            Ok(result::event::destroy(self.start).and(result::event::destroy(self.stop))?)
        });
    }
}

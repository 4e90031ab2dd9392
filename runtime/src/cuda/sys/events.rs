//! Points in a stream's work: to wait for, to fork from, and to time by the GPU's own clock.
#![allow(unsafe_code)]

use std::sync::Arc;

use cudarc::driver::result;
use cudarc::driver::sys::{self, CUevent_flags};

use super::driver::{self, Gpu, Stream};
use super::releases::Release;
use crate::core::{Error, Result};

/// The first driver with the form of `cuEventElapsedTime` that cudarc calls.
const OLDEST_DRIVER: Release = (12, 8);

pub(crate) struct Event {
    gpu: Arc<Gpu>,
    event: sys::CUevent,
}

// SAFETY: see `Gpu`.
unsafe impl Send for Event {}

impl Event {
    pub fn new(gpu: &Arc<Gpu>) -> Result<Self> {
        Self::with(gpu, CUevent_flags::CU_EVENT_DISABLE_TIMING)
    }

    fn with(gpu: &Arc<Gpu>, flags: CUevent_flags) -> Result<Self> {
        Ok(Self {
            gpu: gpu.clone(),
            event: result::event::create(flags)?,
        })
    }

    /// Marks the end of what is on the stream so far.
    pub fn mark(&self, stream: Stream) -> Result<()> {
        // SAFETY: the event and the stream are alive.
        Ok(unsafe { result::event::record(self.event, stream) }?)
    }

    pub fn wait(&self) -> Result<()> {
        // SAFETY: the event is alive.
        Ok(unsafe { result::event::synchronize(self.event) }?)
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: the event is ours, and the stream is idle.
        self.gpu
            .release(|| Ok(unsafe { result::event::destroy(self.event) }?));
    }
}

/// A second stream, for the length of a capture. The graph keeps only the branches that it made.
pub(crate) struct Side {
    pub stream: Stream,
    event: Event,
}

impl Side {
    pub fn new(gpu: &Arc<Gpu>) -> Result<Self> {
        Ok(Self {
            event: Event::new(gpu)?,
            stream: result::stream::create(result::stream::StreamKind::NonBlocking)?,
        })
    }

    /// Makes this stream go on from where the main one is.
    pub fn fork(&self) -> Result<()> {
        self.order(self.event.gpu.stream, self.stream)
    }

    /// Makes the main stream wait for this one.
    pub fn join(&self) -> Result<()> {
        self.order(self.stream, self.event.gpu.stream)
    }

    fn order(&self, first: Stream, then: Stream) -> Result<()> {
        let flags = sys::CUevent_wait_flags::CU_EVENT_WAIT_DEFAULT;
        self.event.mark(first)?;
        // SAFETY: the stream and the event are alive.
        Ok(unsafe { result::stream::wait_event(then, self.event.event, flags) }?)
    }
}

impl Drop for Side {
    fn drop(&mut self) {
        // SAFETY: the stream is ours, and the capture that used it has ended.
        (self.event.gpu).release(|| Ok(unsafe { result::stream::destroy(self.stream) }?));
    }
}

pub(crate) struct Stopwatch {
    start: Event,
    stop: Event,
}

impl Stopwatch {
    pub fn new(gpu: &Arc<Gpu>) -> Result<Self> {
        if driver::version()? < OLDEST_DRIVER {
            let (major, minor) = OLDEST_DRIVER;
            return Err(Error::Device(format!(
                "tuning needs a driver that runs CUDA {major}.{minor} or later"
            )));
        }
        let event = || Event::with(gpu, CUevent_flags::CU_EVENT_DEFAULT);
        Ok(Self {
            start: event()?,
            stop: event()?,
        })
    }

    /// Times what `work` puts on the stream.
    pub fn around(&self, work: impl FnOnce() -> Result<()>) -> Result<()> {
        let stream = self.start.gpu.stream;
        self.start.mark(stream)?;
        work()?;
        self.stop.mark(stream)
    }

    /// Fails unless that has ended.
    pub fn microseconds(&self) -> Result<f64> {
        // SAFETY: both events are alive.
        let milliseconds = unsafe { result::event::elapsed(self.start.event, self.stop.event) }?;
        Ok(1e3 * f64::from(milliseconds))
    }
}

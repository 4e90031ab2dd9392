//! The CUDA driver, behind types that own what they allocate.
//!
//! cudarc's own safe layer records events for each buffer, which graph capture does not survive,
//! and cannot ask for programmatic dependent launch. So this file uses its thin wrappers.
#![allow(unsafe_code)]

use std::ptr;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use cudarc::driver::sys::{self, CUdevice_attribute as Attribute};
use cudarc::driver::{DriverError, result};

use super::releases::{self, Release};
use super::simulate::Simulated;
use super::target::Target;
use crate::core::{Error, Result};

const OLDEST_SM: usize = 80;
/// The first driver whose graphs can hold an early start.
const EARLY_STARTS: Release = (12, 3);

/// A place in device memory.
pub(crate) type Address = u64;
pub(crate) type Stream = sys::CUstream;

/// Freeing things can wait for the whole device, which spoils a capture on any thread. So the
/// engines of a process take turns at both.
fn take_turn() -> MutexGuard<'static, ()> {
    static TURN: Mutex<()> = Mutex::new(());
    TURN.lock().unwrap_or_else(PoisonError::into_inner)
}

impl From<DriverError> for Error {
    fn from(error: DriverError) -> Self {
        let meaning = error
            .error_string()
            .map(|text| text.to_string_lossy())
            .unwrap_or_default();
        Self::Device(format!("CUDA failed: {meaning} ({:?})", error.0))
    }
}

pub(crate) fn missing_library(name: &str, source: &str) -> Error {
    Error::Device(format!(
        "{name} was not found. It comes with {source}; put its folder on LD_LIBRARY_PATH, or run on the CPU"
    ))
}

/// The newest CUDA release that the driver runs, as major and minor.
pub(crate) fn version() -> Result<Release> {
    // SAFETY: this only tries to load NVIDIA's library.
    if !unsafe { sys::is_culib_present() } {
        return Err(missing_library("libcuda.so", "the NVIDIA driver"));
    }
    let mut version = 0;
    // SAFETY: the library is present, and the pointer is to a live integer.
    unsafe { sys::cuDriverGetVersion(&mut version) }.result()?;
    Ok((version as usize / 1000, version as usize % 1000 / 10))
}

/// One GPU, as the driver describes it.
pub(crate) struct Card {
    device: sys::CUdevice,
    pub name: String,
    pub bytes: usize,
    pub l2_bytes: usize,
    /// The same in every process, whatever number the GPU has there.
    pub uuid: [u8; 16],
    pub target: Target,
    pub(super) starts_early: bool,
}

impl Card {
    pub fn check(&self) -> Result<()> {
        let (name, sm) = (&self.name, self.target.sm);
        if sm < OLDEST_SM {
            return Err(Error::Device(format!(
                "the {name} is sm_{sm}; sm_{OLDEST_SM} or later is needed"
            )));
        }
        releases::check_nvrtc_knows(name, sm)
    }
}

pub(crate) fn cards() -> Result<Vec<Card>> {
    let (major, minor) = version()?;
    if major < 12 {
        return Err(Error::Device(format!(
            "the driver runs CUDA {major}.{minor}; 12.0 or later is needed"
        )));
    }
    result::init()?;
    let card = |ordinal| {
        let device = result::device::get(ordinal)?;
        let read = |attribute| {
            // SAFETY: the driver has just returned this device.
            unsafe { result::device::get_attribute(device, attribute) }.map(|n| n as usize)
        };
        let target = Target {
            sm: 10 * read(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?
                + read(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?,
            multiprocessors: read(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?,
            shared_bytes: match Simulated::SmallSharedMemory.is_on() {
                true => Target::typical(OLDEST_SM, 1).shared_bytes,
                false => read(Attribute::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)?,
            },
            peer_bytes: 0,
            has_nccl: false,
            overlaps: false,
            has_scaled_gemm: false,
        };
        // SAFETY: as above.
        let bytes = unsafe { result::device::total_mem(device) }?;
        Ok(Card {
            device,
            name: result::device::get_name(device)?,
            bytes,
            l2_bytes: read(Attribute::CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE)?,
            uuid: bytemuck::cast(result::device::get_uuid(device)?.bytes),
            target,
            starts_early: target.sm >= 90 && (major, minor) >= EARLY_STARTS,
        })
    };
    (0..result::device::get_count()?).map(card).collect()
}

/// A context and its one stream.
pub(crate) struct Gpu {
    pub card: Card,
    context: sys::CUcontext,
    pub stream: sys::CUstream,
}

// SAFETY: the driver's handles may be used from any thread that has bound the context.
unsafe impl Send for Gpu {}
// SAFETY: as above; the driver locks what it must.
unsafe impl Sync for Gpu {}

impl Gpu {
    pub fn open(card: Card) -> Result<Arc<Self>> {
        // SAFETY: the driver returned this device.
        let context = unsafe { result::primary_ctx::retain(card.device) }?;
        let mut gpu = Self {
            card,
            context,
            stream: ptr::null_mut(),
        };
        gpu.bind()?;
        gpu.stream = result::stream::create(result::stream::StreamKind::NonBlocking)?;
        Ok(Arc::new(gpu))
    }

    /// Makes the calling thread's driver calls go to this GPU.
    pub fn bind(&self) -> Result<()> {
        // SAFETY: the context is retained until `drop`.
        Ok(unsafe { result::ctx::set_current(self.context) }?)
    }

    pub fn free_bytes(&self) -> Result<usize> {
        Ok(result::mem_get_info()?.0)
    }

    pub fn total_bytes(&self) -> Result<usize> {
        Ok(result::mem_get_info()?.1)
    }

    pub fn synchronize(&self) -> Result<()> {
        // SAFETY: the stream lives until `drop`.
        Ok(unsafe { result::stream::synchronize(self.stream) }?)
    }

    /// Whether the stream has finished, without waiting for it.
    pub fn is_idle(&self) -> Result<bool> {
        // SAFETY: the stream lives until `drop`.
        match unsafe { sys::cuStreamQuery(self.stream) } {
            sys::CUresult::CUDA_ERROR_NOT_READY => Ok(false),
            status => Ok(status.result().map(|()| true)?),
        }
    }

    /// Waits for the stream, then reads device memory.
    pub fn download<T: bytemuck::Pod>(&self, from: Address, to: &mut [T]) -> Result<()> {
        // SAFETY: `to` stays borrowed until the copy has ended; the driver checks `from`.
        unsafe { result::memcpy_dtoh_async(to, from, self.stream) }?;
        self.synchronize()
    }

    /// Starts to write zeros.
    pub fn clear(&self, at: Address, bytes: usize) -> Result<()> {
        // SAFETY: the stream lives until `drop`, and the driver checks the range.
        Ok(unsafe { result::memset_d8_async(at, 0, bytes, self.stream) }?)
    }

    /// Captures what `work` puts on the stream.
    pub fn capture(self: &Arc<Self>, work: impl FnOnce() -> Result<()>) -> Result<Graph> {
        let mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        let turn = take_turn();
        // SAFETY: the capture is ended whatever `work` returns, and the graph is destroyed once,
        // after its executable copy has been made.
        unsafe {
            result::stream::begin_capture(self.stream, mode)?;
            let worked = work();
            let graph = result::stream::end_capture(self.stream);
            drop(turn);
            let mut executable = ptr::null_mut();
            let made = graph.and_then(|graph| {
                let made = sys::cuGraphInstantiateWithFlags(&mut executable, graph, 0).result();
                result::graph::destroy(graph).and(made)
            });
            let graph = made.map(|()| Graph {
                gpu: self.clone(),
                executable,
            });
            worked.and(graph.map_err(Error::from))
        }
    }

    /// Frees something once the stream has stopped using it. A destructor cannot report a failure,
    /// and after one the context is lost anyway.
    pub fn release(&self, free: impl FnOnce() -> Result<()>) {
        let _turn = take_turn();
        if let Err(error) = self.bind().and(self.synchronize()).and(free()) {
            tracing::debug!(%error, "a GPU resource was not freed");
        }
    }
}

impl Drop for Gpu {
    fn drop(&mut self) {
        // SAFETY: everything that used the stream or the context held an `Arc` of this.
        self.release(|| unsafe {
            let destroyed = result::stream::destroy(self.stream);
            Ok(result::primary_ctx::release(self.card.device).and(destroyed)?)
        });
    }
}

/// Captured work. Its owner keeps the kernels and the memory that it names alive.
pub(crate) struct Graph {
    gpu: Arc<Gpu>,
    executable: sys::CUgraphExec,
}

// SAFETY: see `Gpu`.
unsafe impl Send for Graph {}

impl Graph {
    /// Puts it on the GPU now, so that its first launch need not.
    pub fn upload(&self) -> Result<()> {
        // SAFETY: the graph and the stream are alive.
        Ok(unsafe { sys::cuGraphUpload(self.executable, self.gpu.stream) }.result()?)
    }

    pub fn launch(&self) -> Result<()> {
        // SAFETY: both handles are alive.
        Ok(unsafe { result::graph::launch(self.executable, self.gpu.stream) }?)
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        // SAFETY: the graph is ours, and the stream is idle.
        self.gpu
            .release(|| Ok(unsafe { result::graph::exec_destroy(self.executable) }?));
    }
}

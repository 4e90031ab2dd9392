//! The driver's kinds of memory, each freed by its owner.
#![allow(unsafe_code)]

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;

use cudarc::driver::{result, sys};

use super::driver::{Address, Gpu};
use crate::core::{Dtype, Error, Result};

/// Device memory.
pub(crate) struct Memory {
    gpu: Arc<Gpu>,
    pub address: Address,
    pub bytes: usize,
}

impl Memory {
    pub fn zeroed(gpu: &Arc<Gpu>, bytes: usize) -> Result<Self> {
        // SAFETY: the memory is not read before it has been cleared below.
        let address = unsafe { result::malloc_sync(bytes.max(1)) }?;
        let memory = Self {
            gpu: gpu.clone(),
            address,
            bytes,
        };
        gpu.clear(address, bytes)?;
        Ok(memory)
    }

    /// What another process on this machine needs to map it.
    pub fn export(&self) -> Result<Vec<u8>> {
        let mut handle = sys::CUipcMemHandle { reserved: [0; _] };
        // SAFETY: the address starts a live allocation, and the handle is ours to fill.
        unsafe { sys::cuIpcGetMemHandle(&mut handle, self.address) }.result()?;
        Ok(bytemuck::cast_slice(&handle.reserved).to_vec())
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        // SAFETY: the allocation is ours, and the stream is idle.
        self.gpu
            .release(|| Ok(unsafe { result::free_sync(self.address) }?));
    }
}

/// Another process's device memory.
pub(crate) struct Mapped {
    gpu: Arc<Gpu>,
    pub address: Address,
}

impl Mapped {
    /// Fails unless this GPU can read the one that holds it.
    pub fn open(gpu: &Arc<Gpu>, exported: &[u8]) -> Result<Self> {
        let reserved = bytemuck::try_pod_read_unaligned(exported)
            .map_err(|_| Error::Device("a peer sent a damaged memory handle".into()))?;
        let flags = sys::CUipcMem_flags::CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS as u32;
        let mut address = 0;
        // SAFETY: the driver checks the handle, and the pointer is to a live integer.
        unsafe {
            sys::cuIpcOpenMemHandle_v2(&mut address, sys::CUipcMemHandle { reserved }, flags)
        }
        .result()?;
        Ok(Self {
            gpu: gpu.clone(),
            address,
        })
    }
}

impl Drop for Mapped {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours, and the stream is idle.
        self.gpu
            .release(|| Ok(unsafe { sys::cuIpcCloseMemHandle(self.address) }.result()?));
    }
}

/// Page-locked host memory, which the GPU can also address. Its owner synchronises the stream
/// between the GPU's use of it and its own.
pub(crate) struct Pinned {
    gpu: Arc<Gpu>,
    pointer: *mut u8,
    bytes: usize,
}

// SAFETY: this owns the memory, as a `Box` would.
unsafe impl Send for Pinned {}

impl Pinned {
    pub fn zeroed(gpu: &Arc<Gpu>, bytes: usize) -> Result<Self> {
        // SAFETY: the bytes are initialised at once, within the allocation.
        unsafe {
            let pointer =
                result::malloc_host(bytes.max(1), sys::CU_MEMHOSTALLOC_DEVICEMAP)?.cast::<u8>();
            pointer.write_bytes(0, bytes);
            Ok(Self {
                gpu: gpu.clone(),
                pointer,
                bytes,
            })
        }
    }

    /// With unified addressing, the GPU uses the host's pointer.
    pub fn address(&self) -> Address {
        self.pointer as Address
    }

    pub fn as_mut<T: bytemuck::Pod>(&mut self) -> &mut [T] {
        // SAFETY: the memory is initialised, and ours for as long as the borrow.
        bytemuck::cast_slice_mut(unsafe {
            std::slice::from_raw_parts_mut(self.pointer, self.bytes)
        })
    }

    /// Some of its elements. The GPU may meanwhile write others.
    pub fn read<T: bytemuck::Pod>(&self, first: usize, count: usize) -> &[T] {
        let [first, count] = [first, count].map(|elements| elements * size_of::<T>());
        assert!(first + count <= self.bytes);
        // SAFETY: the bytes are initialised, and within the allocation.
        bytemuck::cast_slice(unsafe { std::slice::from_raw_parts(self.pointer.add(first), count) })
    }

    /// The first word, which kernels may read and write while the host does.
    pub fn flag(&self) -> &AtomicU32 {
        assert!(self.bytes >= size_of::<u32>());
        // SAFETY: the memory starts on a page, and while it is borrowed so, it has no other view.
        unsafe { AtomicU32::from_ptr(self.pointer.cast()) }
    }

    /// Starts to copy these bytes to the device.
    pub fn start_upload(&self, bytes: Range<usize>, to: Address) -> Result<()> {
        // SAFETY: the memory is initialised. It outlives the copy, as `drop` waits for the stream;
        // the driver checks `to`.
        unsafe {
            let all = std::slice::from_raw_parts(self.pointer, self.bytes);
            Ok(result::memcpy_htod_async(to, &all[bytes], self.gpu.stream)?)
        }
    }

    /// Starts to fill these bytes from the device.
    pub fn start_download(&mut self, from: Address, bytes: Range<usize>) -> Result<()> {
        let stream = self.gpu.stream;
        // SAFETY: as for `start_upload`.
        Ok(unsafe { result::memcpy_dtoh_async(&mut self.as_mut::<u8>()[bytes], from, stream) }?)
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        // SAFETY: the allocation is ours, and the stream is idle.
        self.gpu
            .release(|| Ok(unsafe { result::free_host(self.pointer.cast()) }?));
    }
}

/// Elements in device memory.
#[derive(Clone, Copy)]
pub(crate) struct DeviceSlice {
    pub address: Address,
    pub len: usize,
    pub dtype: Dtype,
}

impl DeviceSlice {
    pub fn bytes(self) -> usize {
        self.len * self.dtype.size()
    }
}

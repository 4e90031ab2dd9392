//! Loading and launching a kernel.
#![allow(unsafe_code)]

use std::ffi::{CString, c_void};
use std::ptr;
use std::sync::Arc;

use cudarc::driver::result;
use cudarc::driver::sys::{self, CUfunction_attribute as Setting};

use super::driver::{Address, Gpu, Stream};
use super::tensor_map::{OptionalMap, TensorMap};
use crate::core::Result;

#[derive(Clone, Copy)]
pub(crate) struct Grid {
    pub blocks: (usize, usize),
    pub threads: usize,
    pub shared_bytes: usize,
    /// Blocks in a cluster.
    pub cluster: usize,
}

/// The value of one parameter of a kernel.
pub(crate) enum Argument {
    /// A number or a pointer. One of 32 bits is the low half.
    Scalar(u64),
    Struct(Vec<u64>),
    TensorMap(TensorMap),
}

impl From<Address> for Argument {
    fn from(value: Address) -> Self {
        Self::Scalar(value)
    }
}

impl From<i64> for Argument {
    fn from(value: i64) -> Self {
        Self::Scalar(value as u64)
    }
}

impl From<i32> for Argument {
    fn from(value: i32) -> Self {
        Self::Scalar(value as u64)
    }
}

impl From<u32> for Argument {
    fn from(value: u32) -> Self {
        Self::Scalar(value.into())
    }
}

impl From<f32> for Argument {
    fn from(value: f32) -> Self {
        Self::Scalar(value.to_bits().into())
    }
}

impl From<TensorMap> for Argument {
    fn from(value: TensorMap) -> Self {
        Self::TensorMap(value)
    }
}

impl From<OptionalMap> for Argument {
    fn from(OptionalMap(map): OptionalMap) -> Self {
        let words = size_of::<sys::CUtensorMap>() / size_of::<u64>();
        map.map_or(Self::Struct(vec![0; words]), Self::TensorMap)
    }
}

/// A loaded kernel.
pub(crate) struct Function {
    gpu: Arc<Gpu>,
    module: sys::CUmodule,
    function: sys::CUfunction,
}

// SAFETY: see `Gpu`.
unsafe impl Send for Function {}

impl Function {
    pub fn load(gpu: &Arc<Gpu>, cubin: &[u8], name: &str) -> Result<Self> {
        let name = CString::new(name).expect("a kernel's name is an identifier");
        // SAFETY: the image is NVRTC's output, whose checksum was checked if it came from disk.
        let module = unsafe { result::module::load_data(cubin.as_ptr().cast()) }?;
        let mut loaded = Self {
            gpu: gpu.clone(),
            module,
            function: ptr::null_mut(),
        };
        // SAFETY: the module is loaded.
        loaded.function = unsafe { result::module::get_function(module, name) }?;
        // Kernels share an SM only if they divide its memory in the same way.
        loaded.set(
            Setting::CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT,
            100,
        )?;
        Ok(loaded)
    }

    fn set(&self, setting: Setting, value: usize) -> Result<()> {
        // SAFETY: the function's module is loaded until `drop`.
        Ok(unsafe {
            result::function::set_function_attribute(self.function, setting, value as i32)
        }?)
    }

    /// `early` lets it start before the kernel ahead of it has ended.
    pub fn launch(
        &self,
        grid: Grid,
        arguments: &[Argument],
        stream: Stream,
        early: bool,
    ) -> Result<()> {
        self.set(
            Setting::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
            grid.shared_bytes,
        )?;
        let early_start = sys::CUlaunchAttribute {
            id: sys::CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
            pad: [0; 4],
            value: sys::CUlaunchAttributeValue {
                programmaticStreamSerializationAllowed: 1,
            },
        };
        let (x, y, z) = (grid.cluster as u32, 1, 1);
        let cluster = sys::CUlaunchAttribute {
            id: sys::CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION,
            pad: [0; 4],
            value: sys::CUlaunchAttributeValue {
                clusterDim: sys::CUlaunchAttributeValue_union__bindgen_ty_1 { x, y, z },
            },
        };
        let mut attributes = Vec::from_iter((grid.cluster > 1).then_some(cluster));
        attributes.extend((early && self.gpu.card.starts_early).then_some(early_start));
        let config = sys::CUlaunchConfig {
            gridDimX: grid.blocks.0 as u32,
            gridDimY: grid.blocks.1 as u32,
            gridDimZ: 1,
            blockDimX: grid.threads as u32,
            blockDimY: 1,
            blockDimZ: 1,
            sharedMemBytes: grid.shared_bytes as u32,
            hStream: stream,
            attrs: attributes.as_mut_ptr(),
            numAttrs: attributes.len() as u32,
        };
        let encode = |argument: &Argument| match argument {
            Argument::TensorMap(map) => map.encode(),
            _ => Ok(sys::CUtensorMap { opaque: [0; _] }),
        };
        let maps = arguments.iter().map(encode).collect::<Result<Vec<_>>>()?;
        let pointer = |(argument, map): (&Argument, &sys::CUtensorMap)| -> *const c_void {
            match argument {
                Argument::Scalar(word) => ptr::from_ref(word).cast(),
                Argument::Struct(words) => words.as_ptr().cast(),
                Argument::TensorMap(_) => ptr::from_ref(map).cast(),
            }
        };
        let mut arguments =
            Vec::from_iter(arguments.iter().zip(&maps).map(|it| pointer(it).cast_mut()));
        // SAFETY: a kernel's parameter list is generated from its arguments, with a check of each
        // struct's size. The driver copies them before it returns.
        let launched = unsafe {
            sys::cuLaunchKernelEx(
                &config,
                self.function,
                arguments.as_mut_ptr(),
                ptr::null_mut(),
            )
        };
        Ok(launched.result()?)
    }
}

impl Drop for Function {
    fn drop(&mut self) {
        // SAFETY: the module is ours, and the stream is idle.
        self.gpu
            .release(|| Ok(unsafe { result::module::unload(self.module) }?));
    }
}

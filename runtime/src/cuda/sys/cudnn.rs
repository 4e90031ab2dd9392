//! Bidirectional attention through cuDNN, where that is installed and takes the shape.
#![allow(unsafe_code)]

use std::collections::HashMap;
use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr;
use std::sync::{Arc, OnceLock};

use cudarc::cudnn::sys::cudnnBackendAttributeName_t::*;
use cudarc::cudnn::sys::cudnnBackendAttributeType_t::*;
use cudarc::cudnn::sys::cudnnBackendDescriptorType_t::*;
use cudarc::cudnn::sys::{
    cudnnBackendAttributeName_t as Name, cudnnBackendAttributeType_t as Type,
    cudnnBackendDescriptorType_t as Kind, cudnnBackendHeurMode_t as Mode,
    cudnnDataType_t as Element,
};
use libloading::Library;

use super::driver::{Address, Gpu, Stream, missing_library};
use super::memory::Memory;
use super::releases::{Release, of_number};
use super::symbols::functions;
use crate::core::{Dtype, Error, Result};

/// The first release whose attention is one operation.
const LEAST_VERSION: usize = 91_301;
/// Of the queries, the keys, the values, the result and the scale.
const IDS: [i64; 5] = [1, 2, 3, 4, 5];

type Status = c_int;
type Handle = *mut c_void;

functions! {
    version = "cudnnGetVersion" () -> usize;
    meaning = "cudnnGetErrorString" (Status) -> *const c_char;
    open = "cudnnCreate" (*mut Handle) -> Status;
    close = "cudnnDestroy" (Handle) -> Status;
    set_stream = "cudnnSetStream" (Handle, Stream) -> Status;
    create = "cudnnBackendCreateDescriptor" (Kind, *mut Handle) -> Status;
    destroy = "cudnnBackendDestroyDescriptor" (Handle) -> Status;
    set = "cudnnBackendSetAttribute" (Handle, Name, Type, i64, *const c_void) -> Status;
    get = "cudnnBackendGetAttribute" (Handle, Name, Type, i64, *mut i64, *mut c_void) -> Status;
    finish = "cudnnBackendFinalize" (Handle) -> Status;
    execute = "cudnnBackendExecute" (Handle, Handle, Handle) -> Status;
}

impl Api {
    fn get() -> Result<&'static Self> {
        static API: OnceLock<Option<Api>> = OnceLock::new();
        let api = API.get_or_init(|| {
            // SAFETY: this only loads NVIDIA's library.
            let api = Self::find(unsafe { Library::new("libcudnn.so.9") }.ok()?).ok()?;
            (api.release() >= LEAST_VERSION).then_some(api)
        });
        api.as_ref().ok_or_else(|| {
            missing_library(
                "libcudnn.so.9",
                "cuDNN 9.13.1 or later, or pip's nvidia-cudnn-cu12 or -cu13",
            )
        })
    }

    fn release(&self) -> usize {
        // SAFETY: it takes no arguments.
        unsafe { (self.version)() }
    }

    fn check(&self, status: Status) -> Result<()> {
        if status == 0 {
            return Ok(());
        }
        // SAFETY: it returns a C string that cuDNN keeps.
        let meaning = unsafe { CStr::from_ptr((self.meaning)(status)) }.to_string_lossy();
        Err(Error::Device(format!("cuDNN failed: {meaning}")))
    }
}

/// The library's version, as major and minor.
pub(crate) fn version() -> Result<Release> {
    Ok(of_number(Api::get()?.release()))
}

/// What a plan is made for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Geometry {
    pub dtype: Dtype,
    pub head_width: usize,
    /// The heads, the tokens and the pitch of the queries, the keys, the values and the result.
    pub tensors: [[usize; 3]; 4],
}

#[derive(Clone, Copy)]
pub(crate) struct Attention {
    pub geometry: Geometry,
    pub addresses: [Address; 4],
    pub scale: f32,
}

pub(crate) struct Cudnn {
    api: &'static Api,
    gpu: Arc<Gpu>,
    handle: Handle,
    /// `None` where cuDNN has declined.
    plans: HashMap<Geometry, Option<Plan>>,
}

// SAFETY: a handle and its descriptors may be used from any thread, one at a time.
unsafe impl Send for Cudnn {}

struct Plan {
    /// The plan, and then all that it was made from.
    descriptors: Vec<Descriptor>,
    workspace: Memory,
}

impl Cudnn {
    pub fn open(gpu: &Arc<Gpu>) -> Result<Self> {
        let (api, mut handle) = (Api::get()?, ptr::null_mut());
        // SAFETY: the context is bound, and the pointer is to a live handle.
        api.check(unsafe { (api.open)(&mut handle) })?;
        Ok(Self {
            api,
            gpu: gpu.clone(),
            handle,
            plans: HashMap::new(),
        })
    }

    /// Makes a plan, which takes about a second, and cannot be done during a capture.
    pub fn prepare(&mut self, geometry: Geometry) {
        if !self.plans.contains_key(&geometry) {
            let plan = self.plan(geometry).inspect_err(
                |cause| tracing::warn!(%cause, ?geometry, "attention runs on our own kernel"),
            );
            self.plans.insert(geometry, plan.ok());
        }
    }

    /// `None` without a plan.
    pub fn launch(&self, attention: &Attention, stream: Stream) -> Option<Result<()>> {
        let plan = self.plans.get(&attention.geometry)?.as_ref()?;
        Some(self.execute(plan, attention, stream))
    }

    fn execute(&self, plan: &Plan, attention: &Attention, stream: Stream) -> Result<()> {
        let (api, scale) = (self.api, ptr::from_ref(&attention.scale) as Address);
        let pack = Descriptor::new(api, CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR)?
            .with(CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS, CUDNN_TYPE_INT64, &IDS)?
            .with(
                CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS,
                CUDNN_TYPE_VOID_PTR,
                &[&attention.addresses[..], &[scale]].concat(),
            )?
            .with(
                CUDNN_ATTR_VARIANT_PACK_WORKSPACE,
                CUDNN_TYPE_VOID_PTR,
                &[plan.workspace.address],
            )?
            .finished()?;
        // SAFETY: the handle and the stream are alive.
        api.check(unsafe { (api.set_stream)(self.handle, stream) })?;
        // SAFETY: the addresses are of buffers with the plan's geometry. The scale is read during the call.
        api.check(unsafe { (api.execute)(self.handle, plan.descriptors[0].handle, pack.handle) })
    }

    fn plan(&self, geometry: Geometry) -> Result<Plan> {
        let (api, operation) = (self.api, operation(self.api, geometry)?);
        let graph = Descriptor::new(api, CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR)?
            .with(
                CUDNN_ATTR_OPERATIONGRAPH_HANDLE,
                CUDNN_TYPE_HANDLE,
                &[self.handle],
            )?
            .holding(CUDNN_ATTR_OPERATIONGRAPH_OPS, &operation[0])?
            .finished()?;
        let heuristic = Descriptor::new(api, CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR)?
            .holding(CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH, &graph)?
            .with(
                CUDNN_ATTR_ENGINEHEUR_MODE,
                CUDNN_TYPE_HEUR_MODE,
                &[Mode::CUDNN_HEUR_MODE_A],
            )?
            .finished()?;
        let best = Descriptor::new(api, CUDNN_BACKEND_ENGINECFG_DESCRIPTOR)?;
        heuristic.read(
            CUDNN_ATTR_ENGINEHEUR_RESULTS,
            CUDNN_TYPE_BACKEND_DESCRIPTOR,
            best.handle,
        )?;
        let plan = Descriptor::new(api, CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR)?
            .with(
                CUDNN_ATTR_EXECUTION_PLAN_HANDLE,
                CUDNN_TYPE_HANDLE,
                &[self.handle],
            )?
            .holding(CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG, &best)?
            .finished()?;
        let bytes = plan.read(
            CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE,
            CUDNN_TYPE_INT64,
            0_usize,
        )?;
        Ok(Plan {
            descriptors: [plan, best, heuristic, graph]
                .into_iter()
                .chain(operation)
                .collect(),
            workspace: Memory::zeroed(&self.gpu, bytes)?,
        })
    }
}

impl Drop for Cudnn {
    fn drop(&mut self) {
        self.plans.clear();
        // SAFETY: the handle is ours, and the stream is idle.
        self.gpu
            .release(|| self.api.check(unsafe { (self.api.close)(self.handle) }));
    }
}

/// The operation, and then its tensors.
fn operation(api: &'static Api, geometry: Geometry) -> Result<Vec<Descriptor>> {
    let Geometry {
        dtype,
        head_width,
        tensors,
    } = geometry;
    let element = match dtype {
        Dtype::F32 => Element::CUDNN_DATA_FLOAT,
        Dtype::Bf16 => Element::CUDNN_DATA_BFLOAT16,
        Dtype::F16 => Element::CUDNN_DATA_HALF,
    };
    let tensor = |id: i64, element: Element, sizes: [usize; 4], strides: [usize; 4]| {
        Descriptor::new(api, CUDNN_BACKEND_TENSOR_DESCRIPTOR)?
            .with(CUDNN_ATTR_TENSOR_UNIQUE_ID, CUDNN_TYPE_INT64, &[id])?
            .with(
                CUDNN_ATTR_TENSOR_DATA_TYPE,
                CUDNN_TYPE_DATA_TYPE,
                &[element],
            )?
            .with(CUDNN_ATTR_TENSOR_DIMENSIONS, CUDNN_TYPE_INT64, &sizes)?
            .with(CUDNN_ATTR_TENSOR_STRIDES, CUDNN_TYPE_INT64, &strides)?
            .with(
                CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT,
                CUDNN_TYPE_INT64,
                &[16_i64],
            )
    };
    let mut all = Vec::new();
    for (id, [heads, tokens, pitch]) in IDS.into_iter().zip(tensors) {
        let strides = [tokens * pitch, head_width, pitch, 1];
        all.push(tensor(id, element, [1, heads, tokens, head_width], strides)?.finished()?);
    }
    let scale = tensor(IDS[4], Element::CUDNN_DATA_FLOAT, [1; 4], [1; 4])?;
    all.push(
        scale
            .with(CUDNN_ATTR_TENSOR_IS_BY_VALUE, CUDNN_TYPE_BOOLEAN, &[true])?
            .finished()?,
    );

    let roles = [
        CUDNN_ATTR_OPERATION_SDPA_FWD_QDESC,
        CUDNN_ATTR_OPERATION_SDPA_FWD_KDESC,
        CUDNN_ATTR_OPERATION_SDPA_FWD_VDESC,
        CUDNN_ATTR_OPERATION_SDPA_FWD_ODESC,
        CUDNN_ATTR_OPERATION_SDPA_FWD_SCALEDESC,
    ];
    let mut operation = Descriptor::new(api, CUDNN_BACKEND_OPERATION_SDPA_FWD_DESCRIPTOR)?;
    for (role, tensor) in roles.into_iter().zip(&all) {
        operation = operation.holding(role, tensor)?;
    }
    all.insert(0, operation.finished()?);
    Ok(all)
}

struct Descriptor {
    api: &'static Api,
    handle: Handle,
}

impl Descriptor {
    fn new(api: &'static Api, kind: Kind) -> Result<Self> {
        let mut handle = ptr::null_mut();
        // SAFETY: the pointer is to a live handle.
        api.check(unsafe { (api.create)(kind, &mut handle) })?;
        Ok(Self { api, handle })
    }

    /// `T` has the size of cuDNN's `kind`.
    fn with<T>(self, name: Name, kind: Type, values: &[T]) -> Result<Self> {
        let count = values.len() as i64;
        // SAFETY: the descriptor is alive, and cuDNN copies the values.
        let status =
            unsafe { (self.api.set)(self.handle, name, kind, count, values.as_ptr().cast()) };
        self.api.check(status).map(|()| self)
    }

    fn holding(self, name: Name, other: &Self) -> Result<Self> {
        self.with(name, CUDNN_TYPE_BACKEND_DESCRIPTOR, &[other.handle])
    }

    fn finished(self) -> Result<Self> {
        // SAFETY: the descriptor is alive, as are those that it holds.
        self.api
            .check(unsafe { (self.api.finish)(self.handle) })
            .map(|()| self)
    }

    /// An attribute's first value. A descriptor is read into the one that `value` is.
    fn read<T>(&self, name: Name, kind: Type, mut value: T) -> Result<T> {
        let (mut count, place) = (0, ptr::from_mut(&mut value).cast());
        // SAFETY: `T` has the size of cuDNN's `kind`, and one is asked for.
        let status = unsafe { (self.api.get)(self.handle, name, kind, 1, &mut count, place) };
        self.api.check(status)?;
        match count {
            0 => Err(Error::Device("cuDNN has no kernel for this".into())),
            _ => Ok(value),
        }
    }
}

impl Drop for Descriptor {
    fn drop(&mut self) {
        // SAFETY: it was created once, and is destroyed once.
        unsafe { (self.api.destroy)(self.handle) };
    }
}

#[test]
#[ignore = "needs cuDNN"]
fn the_library_accepts_the_description_of_packed_heads() {
    let packed = [24, 4608, 3 * 3072];
    let geometry = Geometry {
        dtype: Dtype::Bf16,
        head_width: 128,
        tensors: [packed, packed, packed, [24, 4608, 3072]],
    };
    assert_eq!(
        operation(Api::get().unwrap(), geometry).unwrap().len(),
        1 + IDS.len()
    );
}

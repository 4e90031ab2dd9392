//! From a kernel's files, constants and parameters to a cubin.

pub(crate) mod cubins;
mod declare;
mod kernel;
mod source;
mod wgmma;

pub(crate) use self::declare::{CudaStruct, Param, Params, cuda_struct, params};
pub(crate) use self::kernel::KernelLaunch;
pub(crate) use self::source::{
    CLUSTERS, File, HOPPER, RING, Source, TENSOR_CORES, TMA, files, kernels_digest,
};

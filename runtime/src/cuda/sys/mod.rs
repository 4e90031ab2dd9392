//! NVIDIA's driver and libraries, behind safe types. All `unsafe` of the CUDA back end is here.

pub(crate) mod blas;
pub(crate) mod cudnn;
pub(crate) mod driver;
mod events;
mod function;
mod memory;
pub(crate) mod nccl;
pub(crate) mod nvml;
pub(crate) mod nvrtc;
pub(crate) mod releases;
mod simulate;
mod symbols;
mod target;
mod tensor_map;

pub(crate) use self::blas::{Blas, Gemm, MOST_ALGORITHMS, Rows, Scales};
pub(crate) use self::cudnn::{Attention, Cudnn, Geometry};
pub(crate) use self::driver::{Address, Card, Gpu, Graph, Stream};
pub(crate) use self::events::{Event, Side, Stopwatch};
pub(crate) use self::function::{Argument, Function, Grid};
pub(crate) use self::memory::{DeviceSlice, Mapped, Memory, Pinned};
pub(crate) use self::nccl::Nccl;
pub(crate) use self::releases::Release;
pub(crate) use self::simulate::Simulated;
pub(crate) use self::target::{MOST_PEERS, Target, one_shot_bytes};
pub(crate) use self::tensor_map::{Dimension, LINE, OptionalMap, TensorMap};

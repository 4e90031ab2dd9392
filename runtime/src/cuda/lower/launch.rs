//! What lowering gives, and a graph is captured from.

use crate::cuda::compile::KernelLaunch;
use crate::cuda::sys::{Attention, DeviceSlice, Gemm};
use crate::graph::ops::{AllToAll, Exchange};

pub(crate) enum Launch {
    Kernel(KernelLaunch),
    Gemm(Gemm),
    /// By cuDNN if it can, or else by our kernel.
    Attention(Attention, KernelLaunch),
    Nccl(Exchange<DeviceSlice>),
    AllToAll(AllToAll<DeviceSlice>),
    BetweenPeers(Exchange<DeviceSlice>),
    /// What comes until the join runs beside these, which have the second stream.
    Fork(Vec<Launch>),
    Join,
}

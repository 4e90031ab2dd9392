//! What lowering gives, and a graph is captured from.

use super::source::Source;
use crate::core::Dtype;
use crate::cuda::blas::Gemm;
use crate::cuda::cudnn::Attention;
use crate::cuda::driver::Address;
use crate::cuda::tensor_map::TensorMap;
use crate::graph::ops::{AllToAll, Exchange};

pub(crate) enum Launch {
    Kernel(KernelLaunch),
    Gemm(Gemm),
    /// By cuDNN if it can, or else by our kernel.
    Attention(Attention, KernelLaunch),
    Nccl(Exchange<Run>),
    AllToAll(AllToAll<Run>),
    BetweenPeers(Exchange<Run>),
    /// What comes until the join runs beside these, which have the second stream.
    Fork(Vec<Launch>),
    Join,
}

/// Elements in device memory.
#[derive(Clone, Copy)]
pub(crate) struct Run {
    pub address: Address,
    pub len: usize,
    pub dtype: Dtype,
}

impl Run {
    pub fn bytes(self) -> usize {
        self.len * self.dtype.size()
    }
}

pub(crate) struct KernelLaunch {
    pub source: Source,
    pub grid: (usize, usize),
    pub threads: usize,
    pub shared_bytes: usize,
    /// Blocks in a cluster.
    pub cluster: usize,
    /// The first parameters.
    pub maps: Vec<TensorMap>,
    /// The memory of each other parameter. An `int` reads the low half of its word.
    pub arguments: Vec<Vec<u64>>,
}

impl KernelLaunch {
    pub(super) fn new(source: Source, blocks: usize, threads: usize, arguments: &[u64]) -> Self {
        Self {
            source: source.int("THREADS", threads),
            grid: (blocks, 1),
            threads,
            shared_bytes: 0,
            cluster: 1,
            maps: Vec::new(),
            arguments: arguments.iter().map(|&word| vec![word]).collect(),
        }
    }

    /// The kernel checks the size against that of its own struct.
    pub(super) fn with_shared(self, shared_bytes: usize) -> Self {
        Self {
            source: self.source.int("SHARED_BYTES", shared_bytes),
            shared_bytes,
            ..self
        }
    }
}

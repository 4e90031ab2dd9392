//! One launch of one of our kernels.

use super::declare::Params;
use super::source::Source;
use crate::core::Result;
use crate::cuda::sys::{Argument, Function, Grid, Stream};

pub(crate) struct KernelLaunch {
    pub source: Source,
    pub grid: Grid,
    pub arguments: Vec<Argument>,
}

impl KernelLaunch {
    pub fn new(source: Source, blocks: usize, threads: usize, params: impl Params) -> Self {
        let params = params.into_list();
        Self {
            source: source.int("THREADS", threads).with_params(&params),
            grid: Grid {
                blocks: (blocks, 1),
                threads,
                shared_bytes: 0,
                cluster: 1,
            },
            arguments: params.into_iter().map(|param| param.value).collect(),
        }
    }

    /// The kernel checks the size against that of its own struct.
    pub fn with_shared(mut self, shared_bytes: usize) -> Self {
        self.source = self.source.int("SHARED_BYTES", shared_bytes);
        self.grid.shared_bytes = shared_bytes;
        self
    }

    /// The grid's second dimension.
    pub fn with_height(mut self, blocks: usize) -> Self {
        self.grid.blocks.1 = blocks;
        self
    }

    pub fn with_cluster(mut self, blocks: usize) -> Self {
        self.grid.cluster = blocks;
        self
    }

    /// `function` is the compiled source.
    pub fn start(&self, function: &Function, stream: Stream, early: bool) -> Result<()> {
        function.launch(self.grid, &self.arguments, stream, early)
    }
}

//! Turns launches into a graph.

use std::collections::HashMap;

use rayon::prelude::*;

use super::Cuda;
use crate::core::Result;
use crate::cuda::compile::{KernelLaunch, Source, cubins};
use crate::cuda::lower::Launch;
use crate::cuda::sys::{Function, Graph, Side, Stream};

/// What tells one kernel's source from another's.
pub(crate) type SourceKey = (&'static str, String);

impl Cuda {
    pub(super) fn capture(&mut self, launches: &[Launch]) -> Result<Graph> {
        self.load_kernels(launches)?;
        for launch in flattened(launches) {
            if let (Launch::Attention(attention, _), Some(cudnn)) = (launch, &mut self.cudnn) {
                cudnn.prepare(attention.geometry);
            }
        }
        let forks = launches.iter().any(|it| matches!(it, Launch::Fork(_)));
        let side = forks.then(|| Side::new(&self.gpu)).transpose()?;
        self.gpu
            .capture(|| self.launch(launches, self.gpu.stream, side.as_ref(), false))
    }

    pub(super) fn load_kernels<'a>(
        &mut self,
        launches: impl IntoIterator<Item = &'a Launch>,
    ) -> Result<()> {
        self.load_sources(distinct_sources(launches))
    }

    /// Compiles side by side. One that fails does not keep the others from loading.
    pub(super) fn load_sources(&mut self, mut sources: HashMap<SourceKey, &Source>) -> Result<()> {
        sources.retain(|key, _| !self.functions.contains_key(key));
        let sm = self.gpu.card.target.sm;
        let compile = |(key, source)| (key, cubins::cubin(source, sm));
        let cubins: Vec<(SourceKey, _)> = sources.into_par_iter().map(compile).collect();
        let mut outcome = Ok(());
        for (key, cubin) in cubins {
            match cubin.and_then(|cubin| Function::load(&self.gpu, &cubin, key.0)) {
                Ok(function) => drop(self.functions.insert(key, function)),
                Err(error) => outcome = Err(error),
            }
        }
        outcome
    }

    /// Its kernel has been loaded.
    pub(super) fn start_kernel(
        &self,
        kernel: &KernelLaunch,
        stream: Stream,
        early: bool,
    ) -> Result<()> {
        kernel.start(&self.functions[&key(&kernel.source)], stream, early)
    }

    fn launch(
        &self,
        launches: &[Launch],
        stream: Stream,
        side: Option<&Side>,
        mut follows_library: bool,
    ) -> Result<()> {
        let comm = || {
            self.comm
                .as_ref()
                .expect("a rank by itself has no exchanges")
        };
        for launch in launches {
            match launch {
                Launch::Kernel(kernel) => self.start_kernel(kernel, stream, !follows_library),
                Launch::Attention(attention, own) => (self.cudnn.as_ref())
                    .and_then(|cudnn| cudnn.launch(attention, stream))
                    .unwrap_or_else(|| self.start_kernel(own, stream, !follows_library)),
                Launch::Gemm(gemm) => self.blas.launch(gemm, stream),
                Launch::Nccl(exchange) => comm().over_nccl(*exchange),
                Launch::AllToAll(all) => comm().all_to_all(all),
                Launch::BetweenPeers(exchange) => comm().between_peers(*exchange),
                // A fork within the second stream stays on it.
                Launch::Fork(beside) => side.map_or(Ok(()), Side::fork).and_then(|()| {
                    let stream = side.map_or(stream, |side| side.stream);
                    self.launch(beside, stream, None, follows_library)
                }),
                Launch::Join => side.map_or(Ok(()), Side::join),
            }?;
            if !matches!(launch, Launch::Fork(_) | Launch::Join) {
                follows_library = matches!(
                    launch,
                    Launch::Nccl(_) | Launch::AllToAll(_) | Launch::Attention(..)
                );
            }
        }
        Ok(())
    }
}

pub(super) fn key(source: &Source) -> SourceKey {
    (source.name, source.given.clone())
}

pub(super) fn distinct_sources<'a>(
    launches: impl IntoIterator<Item = &'a Launch>,
) -> HashMap<SourceKey, &'a Source> {
    kernels(launches)
        .map(|kernel| (key(&kernel.source), &kernel.source))
        .collect()
}

pub(super) fn kernels<'a>(
    launches: impl IntoIterator<Item = &'a Launch>,
) -> impl Iterator<Item = &'a KernelLaunch> {
    flattened(launches)
        .into_iter()
        .filter_map(|launch| match launch {
            Launch::Kernel(kernel) | Launch::Attention(_, kernel) => Some(kernel),
            _ => None,
        })
}

/// Those of both streams.
fn flattened<'a>(launches: impl IntoIterator<Item = &'a Launch>) -> Vec<&'a Launch> {
    let each = launches.into_iter().flat_map(|launch| match launch {
        Launch::Fork(beside) => flattened(beside),
        _ => vec![launch],
    });
    each.collect()
}

//! Rotary positions from tables, by themselves or after a region.

use super::launch::KernelLaunch;
use super::source::{Source, files};
use super::{Lowering, THREADS, VECTOR_LANES};
use crate::graph::ops::{Region, Turn};

impl Lowering<'_> {
    pub(super) fn turn(&self, turn: &Turn) -> KernelLaunch {
        let source = self
            .with_tables(Source::new("turn", files!["turn.cu"]), turn)
            .int("X_PITCH", turn.x.pitch)
            .flag("INTERLEAVED", turn.interleaved);
        let elements = turn.out.elements();
        let addresses = [turn.x, turn.cos, turn.sin, turn.out].map(|rows| self.address(rows));
        let arguments = [&addresses[..], &[elements as u64]].concat();
        KernelLaunch::new(source, elements.div_ceil(THREADS), THREADS, &arguments)
    }

    pub(super) fn turned(&self, region: &Region, turn: &Turn) -> KernelLaunch {
        let source = self.with_tables(Source::new("turned", files!["turned.cu"]), turn);
        let mut launch = self.region_in(source, region, VECTOR_LANES);
        (launch.arguments)
            .extend([turn.cos, turn.sin, turn.out].map(|rows| vec![self.address(rows)]));
        launch
    }

    fn with_tables(&self, source: Source, turn: &Turn) -> Source {
        source
            .dtype("T", self.record.dtype(turn.out))
            .int("TOKEN_WIDTH", turn.out.width)
            .int("HEAD_WIDTH", turn.head_width)
            .int("PAIRS", turn.cos.width)
    }
}

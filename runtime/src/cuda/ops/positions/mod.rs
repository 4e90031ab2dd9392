//! Turns a list of the step into numbers.

use crate::core::Result;
use crate::cuda::compile::{KernelLaunch, Source, files, params};
use crate::cuda::lower::{Launch, Lower, Lowering, Resource, THREADS, TuningCandidate};
use crate::graph::ops::{Positions, TokenFact};

params! {
    struct PositionsParams {
        of_token: *const i32,
        of_chunk: *const i32,
        out: *mut f32,
        tokens: i32,
    }
}

impl Lower for Positions {
    fn lower(&self, cx: &Lowering) -> Result<Vec<Launch>> {
        let at = cx.shape.layout();
        let (of_token, of_chunk) = match self.fact {
            TokenFact::Position => (cx.step(at.positions), 0),
            TokenFact::IsLong => (cx.step(at.token_chunks), cx.step(at.long_chunks)),
        };
        let params = PositionsParams {
            of_token,
            of_chunk,
            out: cx.address(self.out),
            tokens: self.out.rows as i32,
        };
        let source = Source::new("positions", files!["positions.cu"]);
        Ok(vec![Launch::Kernel(KernelLaunch::new(
            source,
            self.out.rows.div_ceil(THREADS),
            THREADS,
            params,
        ))])
    }

    fn candidate(&self, _: &Lowering) -> Option<TuningCandidate> {
        None
    }

    fn resource(&self) -> Resource {
        Resource::None
    }
}

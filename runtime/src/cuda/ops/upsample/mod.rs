//! Upsampling that no convolution follows.

use crate::core::Result;
use crate::cuda::compile::{KernelLaunch, Source, files, params};
use crate::cuda::lower::{Launch, Lower, Lowering, Resource, THREADS, TuningCandidate, lanes};
use crate::graph::ops::Upsample;

params! {
    struct UpsampleParams {
        x: *const T,
        out: *mut T,
        pixels: i32,
        columns: i32,
    }
}

impl Lower for Upsample {
    fn lower(&self, cx: &Lowering) -> Result<Vec<Launch>> {
        let Self {
            x,
            factors,
            columns,
            out,
        } = *self;
        let lanes = lanes([x.offset, x.pitch, x.width]);
        let source = Source::new("upsample", files!["upsample.cu"])
            .dtype("T", cx.record.dtype(x))
            .int("WIDTH", x.width)
            .int("X_PITCH", x.pitch)
            .int("LANES", lanes)
            .int("HEIGHT_FACTOR", factors[0])
            .int("WIDTH_FACTOR", factors[1]);
        let params = UpsampleParams {
            x: cx.address(x),
            out: cx.address(out),
            pixels: out.rows as i32,
            columns: columns as i32,
        };
        let blocks = (out.elements() / lanes).div_ceil(THREADS);
        Ok(vec![Launch::Kernel(KernelLaunch::new(
            source, blocks, THREADS, params,
        ))])
    }

    fn candidate(&self, _: &Lowering) -> Option<TuningCandidate> {
        None
    }

    fn resource(&self) -> Resource {
        Resource::None
    }
}

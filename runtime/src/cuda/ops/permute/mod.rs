//! A matmul's input, in the order of its weight's columns.

use super::matmul::ROUTING;
use crate::core::Result;
use crate::cuda::compile::{KernelLaunch, Source, files, params};
use crate::cuda::lower::{
    Launch, Lower, Lowering, Resource, THREADS, TuningCandidate, VECTOR_LANES,
};
use crate::graph::ops::Permute;

params! {
    struct PermuteParams {
        x: *const T,
        orders: *const u8,
        experts: *const i32,
        out: *mut T,
        rows: i64,
    }
}

impl Lower for Permute {
    fn lower(&self, cx: &Lowering) -> Result<Vec<Launch>> {
        let Self {
            x,
            weight,
            routing,
            out,
        } = *self;
        let tiled = cx.record.weight_buffers[weight]
            .tiled()
            .expect("only 4-bit weights are reordered");
        let source = Source::new("permute", files![ROUTING, "permute.cu"])
            .dtype("T", cx.record.dtype(x))
            .int("WIDTH", out.width)
            .int("X_PITCH", x.pitch)
            .int("SLOTS_PER_ROW", out.rows / x.rows)
            .long("MATRIX_BYTES", tiled.bytes())
            .flag("HAS_EXPERTS", routing.is_some());
        let params = PermuteParams {
            x: cx.address(x),
            orders: cx.addresses.weight_buffers[weight] + tiled.order_at() as u64,
            experts: routing.map_or(0, |routing| cx.slot_experts(routing)),
            out: cx.address(out),
            rows: out.rows as i64,
        };
        let blocks = (out.elements() / VECTOR_LANES).div_ceil(THREADS);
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

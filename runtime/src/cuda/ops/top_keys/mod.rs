//! The indexer of sparse attention.

use super::kv_cache::{KV_CACHE, with_cache};
use crate::core::{Error, Result};
use crate::cuda::compile::{KernelLaunch, Source, TENSOR_CORES, files, params};
use crate::cuda::lower::{
    Launch, Lower, Lowering, Resource, STATIC_SHARED_BYTES, THREADS, TuningCandidate,
};
use crate::graph::ops::TopKeys;

/// Each warp scores 16 keys at a time.
const LEAST_RUN: usize = THREADS / 32 * 16;

params! {
    struct TopKeysParams {
        q: *const T,
        weights: *const Weight,
        keys: *const T,
        out: *mut f32,
        positions: *const i32,
        first_pages: *const i32,
        page_lists: *const i32,
    }
}

impl Lower for TopKeys {
    fn lower(&self, cx: &Lowering) -> Result<Vec<Launch>> {
        let (shape, dtype, at) = (
            cx.record.caches[self.cache],
            cx.record.dtype(self.q),
            cx.shape.layout(),
        );
        let (heads, run) = (
            self.weights.width,
            self.out.width.next_power_of_two().max(LEAST_RUN),
        );
        // Four lanes read 16 bytes each of a head. An odd number of such reads puts neighbours into different banks.
        let reads = (shape.head_width * dtype.size()).div_ceil(64);
        let shared_bytes = 2 * run * size_of::<u64>()
            + heads.next_multiple_of(8) * ((reads | 1) * 64 + size_of::<f32>());
        if shared_bytes + STATIC_SHARED_BYTES > cx.target.shared_bytes {
            return Err(Error::Device(format!(
                "an indexer with {heads} heads of width {} is too large for this GPU",
                shape.head_width
            )));
        }
        let source = Source::new("top_keys", files![TENSOR_CORES, KV_CACHE, "top_keys.cu"])
            .dtype("T", dtype);
        let source = with_cache(source, shape)
            .dtype("Weight", cx.record.dtype(self.weights))
            .int("HEADS", heads)
            .int("READS", reads)
            .int("PICKS", self.out.width)
            .int("RUN", run)
            .int("Q_PITCH", self.q.pitch)
            .int("WEIGHT_PITCH", self.weights.pitch);
        let params = TopKeysParams {
            q: cx.address(self.q),
            weights: cx.address(self.weights),
            keys: cx.addresses.caches[self.cache][0],
            out: cx.address(self.out),
            positions: cx.step(at.positions),
            first_pages: cx.step(cx.pages_of(Some(self.cache)).first_pages),
            page_lists: cx.step(at.page_lists),
        };
        Ok(vec![Launch::Kernel(
            KernelLaunch::new(source, self.q.rows, THREADS, params).with_shared(shared_bytes),
        )])
    }

    fn candidate(&self, _: &Lowering) -> Option<TuningCandidate> {
        None
    }

    fn resource(&self) -> Resource {
        Resource::None
    }
}

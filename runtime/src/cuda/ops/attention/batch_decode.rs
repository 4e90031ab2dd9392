//! Paged attention for decoding a large batch, with the positions of all sequences dealt out evenly, as in Stream-K.

use super::decode::has_few_heads;
use super::shaping::Shaping;
use crate::core::MAX_LOGIT_ROWS;
use crate::cuda::compile::{KernelLaunch, Source, TENSOR_CORES, files, params};
use crate::cuda::lower::{Lowering, STATIC_SHARED_BYTES};
use crate::cuda::ops::kv_cache::{CacheScales, KV_CACHE, ROPE, cache_scales};
use crate::cuda::sys::Target;
use crate::graph::ops::{Attend, CacheShape, KvWrite};

const HEAD_WIDTHS: [usize; 3] = [64, 128, 256];
/// The columns of a tensor-core fragment.
const WARP_HEADS: usize = 8;
const MOST_WARPS: usize = 8;
/// In each warp's ring. More of either gain nothing.
const PANELS: usize = 3;
/// What a warp copies at once, of keys or of values, unless 16 positions are more.
const PANEL_BYTES: usize = 4096;
/// The first that can convert FP8.
const FP8_SM: usize = 89;

params! {
    struct BatchDecodeParams {
        q: *const T,
        k: *const T,
        v: *const T,
        keys: *mut Cached,
        values: *mut Cached,
        out: *mut T,
        tiles: *const Tile,
        work: *const AttentionWork,
        page_lists: *const i32,
        partials: *mut Partial,
        counters: *mut u32,
        scales: CacheScales,
        is_beside: i32,
        shaping: Shaping,
    }
}

/// A warp may share the first of its heads with the warp before it, and the last with the next.
pub(super) fn scratch_bytes(target: Target) -> usize {
    2 * target.multiprocessors * MOST_WARPS * partial_bytes(HEAD_WIDTHS[2])
}

/// The size of `Partial` in `batch_decode.cu`.
fn partial_bytes(width: usize) -> usize {
    (width + 16) * WARP_HEADS * size_of::<f32>()
}

/// How a block of `batch_decode.cu` uses shared memory.
struct Sizes {
    keys: usize,
    heads: usize,
    warps: usize,
    warp_bytes: usize,
}

impl Lowering<'_> {
    fn sizes(&self, attend: &Attend, shape: CacheShape) -> Sizes {
        let row_bytes = shape.head_width * shape.element_bytes(self.record.dtype(attend.q));
        let keys = (PANEL_BYTES / row_bytes).max(16);
        let heads = (attend.q.width / (shape.heads * shape.head_width)).min(WARP_HEADS);
        // The new token in 16 bits, and at most a cosine and a sine for each two columns.
        let warp_bytes = PANELS * keys * row_bytes + (2 * (heads + 2) + 4) * shape.head_width + 128;
        let room = self.target.shared_bytes - 2 * STATIC_SHARED_BYTES;
        Sizes {
            keys,
            heads,
            warps: (room / warp_bytes).min(MOST_WARPS),
            warp_bytes,
        }
    }

    pub(super) fn suits_batch_decode(&self, attend: &Attend) -> bool {
        let shape = attend.keys.shape(self.record);
        self.record.dtype(attend.q).size() == 2
            && HEAD_WIDTHS.contains(&shape.head_width)
            && shape.value_width == shape.head_width
            && (shape.exponents.is_none() || self.target.sm >= FP8_SM)
            && !has_few_heads(self.record, attend, self.shape.sequences, self.target)
    }

    pub(super) fn batch_decode(&self, write: &KvWrite, attend: &Attend) -> KernelLaunch {
        let (shape, rotation) = (self.record.caches[write.cache], write.rotation.as_ref());
        let Sizes {
            keys,
            heads,
            warps,
            warp_bytes,
        } = self.sizes(attend, shape);
        let inputs = [
            rotation.map_or(attend.q, |rotation| rotation.x),
            write.k,
            write.v,
        ];
        let files = files![
            TENSOR_CORES,
            KV_CACHE,
            "softmax.cuh",
            ROPE,
            "side_by_side.cuh",
            "batch_decode.cuh",
            "batch_decode.cu"
        ];
        let source = self
            .with_new_tokens(
                Source::new("batch_decode", files),
                shape,
                inputs.map(Some),
                rotation,
            )
            .int("GROUP", attend.q.width / (shape.heads * shape.head_width))
            .int("HEADS", heads)
            .int("KEYS", keys)
            .int("PANELS", PANELS)
            .int("MOST_SEQUENCES", MAX_LOGIT_ROWS)
            .int("PARTIAL_BYTES", partial_bytes(shape.head_width));

        let ([q, k, v], at) = (
            inputs.map(|matrix| self.address(matrix)),
            self.pages_of(Some(write.cache)),
        );
        let [keys, values] = self.addresses.caches[write.cache];
        let params = BatchDecodeParams {
            q,
            k,
            v,
            keys,
            values,
            out: self.address(attend.out),
            tiles: self.step(at.tiles),
            work: self.step(at.work),
            page_lists: self.step(self.shape.layout().page_lists),
            partials: self.addresses.partials,
            counters: self.addresses.counters,
            scales: cache_scales(shape),
            is_beside: self.attends_side_by_side(attend).into(),
            shaping: self.shaping(attend),
        };
        KernelLaunch::new(
            self.with_softmax(source, attend),
            self.target.multiprocessors,
            32 * warps,
            params,
        )
        .with_shared(warps * warp_bytes)
    }
}

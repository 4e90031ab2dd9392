//! Absorbed MLA on Hopper, with TMA and wgmma, for tokens with many heads.

use super::MAX_HEAD_WIDTH;
use crate::core::PAGE_TOKENS;
use crate::cuda::compile::{
    CLUSTERS, HOPPER, KernelLaunch, RING, TENSOR_CORES, TMA, files, params,
};
use crate::cuda::lower::{Lowering, Tactic, WARPGROUP_ROWS, WARPGROUP_THREADS};
use crate::cuda::ops::kv_cache::KV_CACHE;
use crate::cuda::sys::{LINE, TensorMap};
use crate::graph::Matrix;
use crate::graph::ops::{Attend, LatentKeys};

const STAGES: usize = 2;
/// With fewer, most of a wgmma's rows would be wasted.
const LEAST_HEADS: usize = 32;

params! {
    struct HopperMlaParams {
        q: TensorMap,
        absorbed: TensorMap,
        keys: TensorMap,
        latents: TensorMap,
        out: *mut T,
        positions: *const i32,
        first_pages: *const i32,
        page_lists: *const i32,
        partials: *mut Partial,
    }
}

impl Lowering<'_> {
    pub(super) fn suits_hopper_mla(&self, attend: &Attend, keys: LatentKeys) -> bool {
        let (q, shape) = (attend.q, self.record.caches[keys.cache]);
        self.target.has_wgmma_for(self.record.dtype(q))
            && self.tactic == Tactic::Default
            && keys.picks.is_none()
            && shape.exponents.is_none()
            && shape.head_width == LINE
            && shape.value_width.is_multiple_of(2 * LINE)
            && shape.value_width <= MAX_HEAD_WIDTH
            && q.width >= LEAST_HEADS * LINE
            && q.is_aligned()
            && q.pitch == q.width
    }

    /// The grid's second dimension is left to the caller.
    pub(super) fn hopper_mla(&self, attend: &Attend, keys: LatentKeys) -> KernelLaunch {
        let (q, shape) = (attend.q, self.record.caches[keys.cache]);
        let (heads, dtype) = (q.width / shape.head_width, self.record.dtype(q));
        let files = files![
            TENSOR_CORES,
            KV_CACHE,
            "softmax.cuh",
            HOPPER,
            CLUSTERS,
            RING,
            TMA,
            "mla.cuh",
            "hopper_mla.cu"
        ];
        let source = self
            .mla_source("hopper_mla", files, attend, keys, PAGE_TOKENS)
            .wgmma_for(dtype, PAGE_TOKENS, shape.value_width / 2)
            .int("STAGES", STAGES)
            .flag("DECODES", self.shape.decodes);
        let by_head = |rows: Matrix| {
            let width = rows.width / heads;
            self.map(
                Matrix {
                    rows: rows.rows * heads,
                    width,
                    pitch: width,
                    ..rows
                },
                WARPGROUP_ROWS,
            )
        };
        let [cached_keys, latents] = self.page_maps(keys.cache, PAGE_TOKENS);
        let at = self.shape.layout();
        let params = HopperMlaParams {
            q: by_head(q),
            absorbed: by_head(keys.absorbed),
            keys: cached_keys,
            latents,
            out: self.address(attend.out),
            positions: self.step(at.positions),
            first_pages: self.step(self.pages_of(Some(keys.cache)).first_pages),
            page_lists: self.step(at.page_lists),
            partials: self.addresses.partials,
        };
        KernelLaunch::new(
            source,
            q.rows * heads.div_ceil(WARPGROUP_ROWS),
            3 * WARPGROUP_THREADS,
            params,
        )
        .with_shared((1 + STAGES) * PAGE_TOKENS * (shape.value_width + LINE) * dtype.size())
    }
}

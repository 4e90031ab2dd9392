//! MLA in its absorbed form.

use super::MAX_HEAD_WIDTH;
use crate::core::Result;
use crate::cuda::compile::{KernelLaunch, Source, TENSOR_CORES, files, params};
use crate::cuda::lower::{Lowering, lanes};
use crate::cuda::ops::kv_cache::{CacheScales, KV_CACHE, cache_scales, with_cache};
use crate::cuda::sys::Target;
use crate::graph::ops::{Attend, LatentKeys};

/// The rows of a tensor-core fragment.
const BLOCK_HEADS: usize = 16;
/// One for each thread of the block that merges them.
const MAX_SPLITS: usize = 128;
/// Positions are split only while that leaves at most this many blocks for each SM.
const RESIDENT_BLOCKS: usize = 2;

params! {
    struct MlaParams {
        q: *const T,
        absorbed: *const T,
        keys: *const Cached,
        latents: *const Cached,
        out: *mut T,
        positions: *const i32,
        first_pages: *const i32,
        page_lists: *const i32,
        partials: *mut Partial,
        picks: *const f32,
        scales: CacheScales,
    }
}

params! {
    struct MergeParams {
        partials: *const Partial,
        most_splits: i32,
        out: *mut T,
        positions: *const i32,
        first_pages: *const i32,
    }
}

/// Room for the results of all splits.
pub(crate) fn scratch_bytes(target: Target) -> usize {
    RESIDENT_BLOCKS * target.multiprocessors * partial_bytes(MAX_HEAD_WIDTH)
}

/// The size of `Partial` in `mla.cuh`.
fn partial_bytes(width: usize) -> usize {
    BLOCK_HEADS * (2 + width) * size_of::<f32>()
}

impl Lowering<'_> {
    pub(super) fn mla(
        &self,
        attend: &Attend,
        LatentKeys {
            cache,
            absorbed,
            picks,
            ..
        }: LatentKeys,
    ) -> Result<Vec<KernelLaunch>> {
        let (q, shape) = (attend.q, self.record.caches[cache]);
        let (heads, dtype) = (q.width / shape.head_width, self.record.dtype(q));
        // Each of up to four warps mixes whole fragments.
        let width = shape.value_width.next_multiple_of(64);
        let depth = width + shape.head_width.next_multiple_of(32);
        let shared_bytes = |(keys, stages): (usize, usize)| {
            (BLOCK_HEADS + stages * keys) * (depth + 8) * dtype.size()
                + BLOCK_HEADS * (keys + 8) * size_of::<f32>()
        };
        // One stage cannot load while it multiplies, but is all that f32 has room for in 99 KB.
        let choices = [2, 1]
            .into_iter()
            .flat_map(|stages| self.key_counts(32).map(move |keys| (keys, stages)));
        let (keys, stages) = self.first_that_fits(shape, choices, shared_bytes)?;
        let source = |name, files| {
            let source = with_cache(Source::new(name, files).dtype("T", dtype), shape);
            self.with_softmax(source, attend)
                .int("HEADS", heads)
                .int("PICKS", picks.map_or(0, |picks| picks.width))
                .int("PICKS_PITCH", picks.map_or(0, |picks| picks.pitch))
                .int("KEYS", keys)
                .int("PADDED_VALUE_WIDTH", width)
                .int("PARTIAL_BYTES", partial_bytes(width))
        };

        let at = self.shape.layout();
        let [cached_keys, latents] = self.addresses.caches[cache];
        let (out, partials) = (self.address(attend.out), self.addresses.partials);
        let [positions, first_pages, page_lists] = [
            at.positions,
            self.pages_of(Some(cache)).first_pages,
            at.page_lists,
        ]
        .map(|list| self.step(list));
        let files = files![
            TENSOR_CORES,
            KV_CACHE,
            "cache_copy.cuh",
            "softmax.cuh",
            "mla.cuh",
            "mla.cu"
        ];
        let attending = source("mla", files)
            .int("Q_PITCH", q.pitch)
            .int("ABSORBED_PITCH", absorbed.pitch)
            .int("DEPTH", depth)
            .int("STAGES", stages)
            .int(
                "LANES",
                lanes([q.offset, q.pitch, shape.head_width, shape.value_width]),
            );
        let params = MlaParams {
            q: self.address(q),
            absorbed: self.address(absorbed),
            keys: cached_keys,
            latents,
            out,
            positions,
            first_pages,
            page_lists,
            partials,
            picks: picks.map_or(0, |picks| self.address(picks)),
            scales: cache_scales(shape),
        };
        let blocks = q.rows * heads.div_ceil(BLOCK_HEADS);
        let splits = (RESIDENT_BLOCKS * self.target.multiprocessors / blocks).clamp(1, MAX_SPLITS);
        let launch =
            KernelLaunch::new(attending, blocks, keys / 8 * 32, params).with_height(splits);

        let merge = (splits > 1).then(|| {
            let files = files!["softmax.cuh", "mla.cuh", "mla_merge.cu"];
            let params = MergeParams {
                partials,
                most_splits: splits as i32,
                out,
                positions,
                first_pages,
            };
            KernelLaunch::new(
                source("mla_merge", files),
                q.rows * heads,
                MAX_SPLITS,
                params,
            )
        });
        Ok([launch.with_shared(shared_bytes((keys, stages)))]
            .into_iter()
            .chain(merge)
            .collect())
    }
}

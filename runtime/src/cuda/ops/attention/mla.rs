//! MLA in its absorbed form.

use super::MAX_HEAD_WIDTH;
use crate::core::{PAGE_TOKENS, Result};
use crate::cuda::compile::{File, KernelLaunch, Source, TENSOR_CORES, files, params};
use crate::cuda::lower::{Lowering, WARPGROUP_ROWS, lanes};
use crate::cuda::ops::kv_cache::{CacheScales, KV_CACHE, cache_scales, with_cache};
use crate::cuda::sys::Target;
use crate::graph::ops::{Attend, CacheShape, LatentKeys};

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

/// Room for the results of all splits, of which Hopper's kernel has the most.
pub(crate) fn scratch_bytes(target: Target) -> usize {
    WARPGROUP_ROWS / BLOCK_HEADS * target.multiprocessors * partial_bytes(MAX_HEAD_WIDTH)
}

/// The size of `Partial` in `mla.cuh`.
fn partial_bytes(width: usize) -> usize {
    BLOCK_HEADS * (2 + width) * size_of::<f32>()
}

impl Lowering<'_> {
    pub(super) fn mla(&self, attend: &Attend, keys: LatentKeys) -> Result<Vec<KernelLaunch>> {
        let (launch, positions, resident) = match self.suits_hopper_mla(attend, keys) {
            true => (self.hopper_mla(attend, keys), PAGE_TOKENS, 1),
            false => {
                let (launch, positions) = self.any_mla(attend, keys)?;
                (launch, positions, RESIDENT_BLOCKS)
            }
        };
        let splits =
            (resident * self.target.multiprocessors / launch.grid.blocks.0).clamp(1, MAX_SPLITS);
        let merge = (splits > 1).then(|| {
            let files = files!["softmax.cuh", "mla.cuh", "mla_merge.cu"];
            let params = MergeParams {
                partials: self.addresses.partials,
                most_splits: splits as i32,
                out: self.address(attend.out),
                positions: self.step(self.shape.layout().positions),
                first_pages: self.step(self.pages_of(Some(keys.cache)).first_pages),
            };
            let blocks = attend.q.elements() / self.record.caches[keys.cache].head_width;
            KernelLaunch::new(
                self.mla_source("mla_merge", files, attend, keys, positions),
                blocks,
                MAX_SPLITS,
                params,
            )
        });
        Ok([launch.with_height(splits)]
            .into_iter()
            .chain(merge)
            .collect())
    }

    /// With the constants of `mla.cuh`, for a kernel that takes so many `positions` at a time.
    pub(super) fn mla_source(
        &self,
        name: &'static str,
        files: &'static [File],
        attend: &Attend,
        keys: LatentKeys,
        positions: usize,
    ) -> Source {
        let shape = self.record.caches[keys.cache];
        let source = with_cache(
            Source::new(name, files).dtype("T", self.record.dtype(attend.q)),
            shape,
        );
        self.with_softmax(source, attend)
            .int("HEADS", attend.q.width / shape.head_width)
            .int("PICKS", keys.picks.map_or(0, |picks| picks.width))
            .int("PICKS_PITCH", keys.picks.map_or(0, |picks| picks.pitch))
            .int("KEYS", positions)
            .int("PADDED_VALUE_WIDTH", padded(shape))
            .int("PARTIAL_BYTES", partial_bytes(padded(shape)))
    }

    /// For any GPU and type. Also returns the positions that it takes at a time.
    fn any_mla(&self, attend: &Attend, latent: LatentKeys) -> Result<(KernelLaunch, usize)> {
        let LatentKeys {
            cache,
            absorbed,
            picks,
            ..
        } = latent;
        let (q, shape) = (attend.q, self.record.caches[cache]);
        let (heads, dtype) = (q.width / shape.head_width, self.record.dtype(q));
        let depth = padded(shape) + shape.head_width.next_multiple_of(32);
        let shared_bytes = |(keys, stages): (usize, usize)| {
            (BLOCK_HEADS + stages * keys) * (depth + 8) * dtype.size()
                + BLOCK_HEADS * (keys + 8) * size_of::<f32>()
        };
        // One stage cannot load while it multiplies, but is all that f32 has room for in 99 KB.
        let choices = [2, 1]
            .into_iter()
            .flat_map(|stages| self.key_counts(32).map(move |keys| (keys, stages)));
        let (keys, stages) = self.first_that_fits(shape, choices, shared_bytes)?;
        let files = files![
            TENSOR_CORES,
            KV_CACHE,
            "cache_copy.cuh",
            "softmax.cuh",
            "mla.cuh",
            "mla.cu"
        ];
        let source = self
            .mla_source("mla", files, attend, latent, keys)
            .int("Q_PITCH", q.pitch)
            .int("ABSORBED_PITCH", absorbed.pitch)
            .int("DEPTH", depth)
            .int("STAGES", stages)
            .int(
                "LANES",
                lanes([q.offset, q.pitch, shape.head_width, shape.value_width]),
            );
        let (at, [cached_keys, latents]) = (self.shape.layout(), self.addresses.caches[cache]);
        let params = MlaParams {
            q: self.address(q),
            absorbed: self.address(absorbed),
            keys: cached_keys,
            latents,
            out: self.address(attend.out),
            positions: self.step(at.positions),
            first_pages: self.step(self.pages_of(Some(cache)).first_pages),
            page_lists: self.step(at.page_lists),
            partials: self.addresses.partials,
            picks: picks.map_or(0, |picks| self.address(picks)),
            scales: cache_scales(shape),
        };
        let launch = KernelLaunch::new(
            source,
            q.rows * heads.div_ceil(BLOCK_HEADS),
            keys / 8 * 32,
            params,
        );
        Ok((launch.with_shared(shared_bytes((keys, stages))), keys))
    }
}

/// A latent's width, so that each of up to four warps mixes whole fragments.
fn padded(shape: CacheShape) -> usize {
    shape.value_width.next_multiple_of(64)
}

//! Latent attention in its absorbed form, and the copy out of the cache for its expanded form.

use super::attention::{MAX_HEAD_WIDTH, cache_scales, with_cache, with_softmax};
use super::launch::KernelLaunch;
use super::source::{Source, files};
use super::target::Target;
use super::{Lowering, lanes};
use crate::core::{PAGE_TOKENS, Result};
use crate::graph::ops::Attend;
use crate::graph::{CacheId, Matrix};

/// The rows of a tensor-core fragment.
const BLOCK_HEADS: usize = 16;
/// One for each thread of the block that merges them.
const MAX_SPLITS: usize = 128;
/// Positions are split only while that leaves at most this many blocks for each multiprocessor.
const RESIDENT_BLOCKS: usize = 2;

/// Room for the results of all splits.
pub(crate) fn scratch_bytes(target: Target) -> usize {
    RESIDENT_BLOCKS * target.multiprocessors * partial_bytes(MAX_HEAD_WIDTH)
}

/// The size of `Partial` in `latent.cuh`.
fn partial_bytes(width: usize) -> usize {
    BLOCK_HEADS * (2 + width) * size_of::<f32>()
}

impl Lowering<'_> {
    pub(super) fn latent(&self, attend: &Attend, absorbed: Matrix) -> Result<Vec<KernelLaunch>> {
        let (q, shape) = (attend.q, self.record.caches[attend.cache]);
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
            with_softmax(source, attend.scale, None, None)
                .int("HEADS", heads)
                .int("KEYS", keys)
                .int("PADDED_VALUE_WIDTH", width)
                .int("PARTIAL_BYTES", partial_bytes(width))
        };

        let at = self.shape.layout();
        let [cached_keys, latents] = self.addresses.caches[attend.cache];
        let (out, partials) = (self.address(attend.out), self.addresses.partials);
        let [positions, first_pages, page_lists] =
            [at.positions, at.first_pages, at.page_lists].map(|list| self.step(list));
        let files = files![
            "tensor_cores.cuh",
            "attention.cuh",
            "cache_copy.cuh",
            "softmax.cuh",
            "latent.cuh",
            "latent.cu"
        ];
        let attending = source("latent", files)
            .int("Q_PITCH", q.pitch)
            .int("ABSORBED_PITCH", absorbed.pitch)
            .int("DEPTH", depth)
            .int("STAGES", stages)
            .int(
                "LANES",
                lanes([q.offset, q.pitch, shape.head_width, shape.value_width]),
            );
        let arguments = [
            self.address(q),
            self.address(absorbed),
            cached_keys,
            latents,
            out,
            positions,
            first_pages,
            page_lists,
            partials,
            cache_scales(shape),
        ];
        let blocks = q.rows * heads.div_ceil(BLOCK_HEADS);
        let splits = (RESIDENT_BLOCKS * self.target.multiprocessors / blocks).clamp(1, MAX_SPLITS);
        let mut launch = KernelLaunch::new(attending, blocks, keys / 8 * 32, &arguments);
        launch.grid.1 = splits;

        let merge = (splits > 1).then(|| {
            let files = files!["softmax.cuh", "latent.cuh", "latent_merge.cu"];
            let arguments = [partials, splits as u64, out, positions, first_pages];
            KernelLaunch::new(
                source("latent_merge", files),
                q.rows * heads,
                MAX_SPLITS,
                &arguments,
            )
        });
        Ok([launch.with_shared(shared_bytes((keys, stages)))]
            .into_iter()
            .chain(merge)
            .collect())
    }

    /// A page is one long row of a table.
    pub(super) fn recall(&self, cache: CacheId, outs: [Matrix; 2]) -> Vec<KernelLaunch> {
        let scales = self.record.caches[cache].scales();
        let copy = |(side, (table, out)): (usize, (_, Matrix))| {
            let width = PAGE_TOKENS * out.width;
            let pages = Matrix {
                rows: out.rows / PAGE_TOKENS,
                width,
                pitch: width,
                ..out
            };
            self.gather(
                (table, scales.map(|scales| scales[side])),
                0..i32::MAX.into(),
                [0, width],
                self.shape.layout().page_lists,
                pages,
            )
        };
        self.addresses.caches[cache]
            .into_iter()
            .zip(outs)
            .enumerate()
            .map(copy)
            .collect()
    }
}

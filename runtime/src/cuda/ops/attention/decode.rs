//! Paged attention for decoding, split over positions as in Flash-Decoding.

use super::MAX_HEAD_WIDTH;
use super::shaping::Shaping;
use crate::core::Result;
use crate::cuda::compile::{KernelLaunch, Source, TENSOR_CORES, files, params};
use crate::cuda::lower::{Lowering, THREADS, Tactic};
use crate::cuda::ops::kv_cache::{CacheScales, KV_CACHE, ROPE, cache_scales};
use crate::cuda::sys::Target;
use crate::graph::ops::{Attend, KvWrite};

/// The upper half of a tensor-core fragment.
const DECODE_HEADS: usize = 8;
/// One for each lane of the warp that merges them.
const MAX_SPLITS: usize = 32;
/// A shorter split usually spends more on merging than it saves.
const LEAST_SPLIT: usize = 256;

params! {
    struct DecodeParams {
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
        units: i64,
        most_splits: i64,
        shaping: Shaping,
    }
}

/// Positions are split only while that leaves at most one block for each SM.
pub(super) fn scratch_bytes(target: Target) -> usize {
    target.multiprocessors * DECODE_HEADS * partial_bytes(MAX_HEAD_WIDTH)
}

/// The size of `Partial` in `decode.cu`.
fn partial_bytes(width: usize) -> usize {
    (2 + width) * size_of::<f32>()
}

impl Lowering<'_> {
    pub(super) fn decode(&self, write: &KvWrite, attend: &Attend) -> Result<KernelLaunch> {
        let (shape, size) = (
            self.record.caches[write.cache],
            self.record.dtype(attend.q).size(),
        );
        let group = attend.q.width / (shape.heads * shape.head_width);
        // Eight lanes read a chunk each of a value.
        let width = shape
            .head_width
            .max(shape.value_width)
            .next_multiple_of(8 * 16 / size);
        let shared_bytes =
            |heads: usize| (heads + 2) * width * size + THREADS / 32 * heads * partial_bytes(width);
        let heads =
            self.first_that_fits(shape, (1..=group.min(DECODE_HEADS)).rev(), shared_bytes)?;

        let rotation = write.rotation.as_ref();
        let inputs = [
            rotation.map_or(attend.q, |rotation| rotation.x),
            write.k,
            write.v,
        ];
        let files = files![TENSOR_CORES, KV_CACHE, "softmax.cuh", ROPE, "decode.cu"];
        let least_split = match self.tactic {
            Tactic::Split(positions) => positions,
            _ => LEAST_SPLIT,
        };
        let source = self
            .with_new_tokens(
                Source::new("decode", files),
                shape,
                inputs.map(Some),
                rotation,
            )
            .int("GROUP", group)
            .int("HEADS", heads)
            .int("LEAST_SPLIT", least_split)
            .int("PADDED_WIDTH", width);

        let [q, k, v] = inputs.map(|matrix| self.address(matrix));
        let [keys, values] = self.addresses.caches[write.cache];
        let units = self.shape.sequences * shape.heads * group.div_ceil(heads);
        let splits = (self.target.multiprocessors / units).clamp(1, MAX_SPLITS);
        let at = self.pages_of(Some(write.cache));
        let params = DecodeParams {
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
            units: units as i64,
            most_splits: splits as i64,
            shaping: self.shaping(attend),
        };
        let blocks = units.max(self.target.multiprocessors);
        let launch = KernelLaunch::new(self.with_softmax(source, attend), blocks, THREADS, params);
        Ok(launch.with_shared(shared_bytes(heads)))
    }
}

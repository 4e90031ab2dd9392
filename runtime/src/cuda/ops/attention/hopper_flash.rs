//! FlashAttention-3 on Hopper, with TMA and wgmma: over the paged cache, or dense.

use super::shaping::Shaping;
use crate::core::Dtype;
use crate::core::PAGE_TOKENS;
use crate::cuda::compile::{
    CLUSTERS, File, HOPPER, KernelLaunch, Params, RING, Source, TENSOR_CORES, TMA, files, params,
};
use crate::cuda::lower::{Lowering, TILE_ROWS, Tactic, WARPGROUP_THREADS};
use crate::cuda::ops::kv_cache::{KV_CACHE, Tokens, with_cache};
use crate::cuda::sys::{Dimension, TensorMap};
use crate::graph::ops::{Attend, DenseKeys};
use crate::graph::{CacheId, Matrix};

/// The positions in a step. Without pages to keep to, it can be as long as registers allow.
pub(crate) const PAGED_KEYS: usize = 2 * PAGE_TOKENS;
const MOST_KEYS: usize = 144;
const STAGES: usize = 2;
/// Shorter packed sequences spend more on starting each tile here than `bidirectional.cu` takes.
const LEAST_MEAN_LENGTH: usize = 1024;
/// The most columns of a head's results that a warpgroup's registers hold.
const WIDEST_SLICE: usize = 256;

params! {
    struct CausalParams {
        q: TensorMap,
        keys: TensorMap,
        values: TensorMap,
        out: *mut T,
        tiles: *const Tile,
        page_lists: *const i32,
        work: *const AttentionWork,
        skips_decoding: i32,
        is_beside: i32,
        shaping: Shaping,
    }
}

params! {
    struct BidirectionalParams {
        q: TensorMap,
        keys: TensorMap,
        values: TensorMap,
        out: *mut T,
        packing: *const f32,
        tiles: i32,
        query_count: i32,
        key_count: i32,
        shaping: Shaping,
    }
}

impl Lowering<'_> {
    pub(super) fn suits_hopper_causal(&self, attend: &Attend) -> bool {
        let shape = attend.keys.shape(self.record);
        shape.exponents.is_none()
            && shape.value_width == shape.head_width
            && self.suits_hopper(shape.head_width, &[attend.q])
    }

    pub(super) fn suits_hopper_bidirectional(&self, attend: &Attend, keys: DenseKeys) -> bool {
        let sequences = keys.tiles.map_or(0, |_| self.shape.bucket.tokens);
        let pays =
            keys.head_width >= WIDEST_SLICE || attend.q.rows >= sequences * LEAST_MEAN_LENGTH;
        pays && self.suits_hopper(keys.head_width, &[attend.q, keys.k, keys.v])
    }

    fn suits_hopper(&self, head_width: usize, inputs: &[Matrix]) -> bool {
        self.target.has_wgmma_for(self.record.dtype(inputs[0]))
            && [64, 128, 256, 512].contains(&head_width)
            && inputs.iter().all(|rows| rows.is_aligned() && rows.rows > 0)
    }

    /// For copying one head of the keys, or of the values, at some `positions` of a page.
    pub(super) fn page_maps(&self, cache: CacheId, positions: usize) -> [TensorMap; 2] {
        let (addresses, widths) = (
            self.addresses.caches[cache],
            self.record.caches[cache].pitches(),
        );
        // The step names only pages that exist.
        let rows = |stride| Dimension {
            size: i32::MAX as usize,
            stride,
            in_box: positions,
        };
        [0, 1].map(|side| TensorMap {
            address: addresses[side],
            width: widths[side],
            dimensions: vec![rows(widths[side])],
        })
    }

    pub(super) fn hopper_causal(
        &self,
        attend: &Attend,
        cache: CacheId,
        tokens: Tokens,
    ) -> KernelLaunch {
        let (width, tiles) = (self.record.caches[cache].head_width, self.shape.tiles());
        let at = self.pages_of(Some(cache));
        let step = keys_of_wide(width).unwrap_or(PAGED_KEYS);
        let [keys, values] = self.page_maps(cache, step.min(PAGE_TOKENS));
        let params = CausalParams {
            q: self.map(attend.q, TILE_ROWS),
            keys,
            values,
            out: self.address(attend.out),
            tiles: self.step(at.tiles),
            page_lists: self.step(self.shape.layout().page_lists),
            work: self.step(at.work),
            skips_decoding: (tokens == Tokens::OfPrompts).into(),
            is_beside: (tokens == Tokens::OfPrompts && self.attends_side_by_side(attend)).into(),
            shaping: self.shaping(attend),
        };
        self.any_hopper(
            (
                "hopper_causal",
                files!["side_by_side.cuh", "hopper_causal.cu"],
            ),
            attend,
            (tiles, 1),
            step,
            params,
        )
    }

    pub(super) fn hopper_bidirectional(
        &self,
        attend: &Attend,
        DenseKeys {
            k,
            v,
            head_width,
            tiles: packing,
        }: DenseKeys,
    ) -> KernelLaunch {
        let keys = match self.tactic {
            _ if let Some(keys) = keys_of_wide(head_width) => keys,
            Tactic::Keys(keys) => keys,
            _ if packing.is_none() && k.rows.div_ceil(MOST_KEYS) < k.rows.div_ceil(PAGED_KEYS) => {
                MOST_KEYS
            }
            _ => PAGED_KEYS,
        };
        let tiles = packing.map_or(attend.q.rows.div_ceil(TILE_ROWS), |tiles| tiles.rows);
        // Two blocks with tiles of one head fetch its keys once. That saves power, which limits a long run.
        let is_paired = packing.is_none() && head_width <= WIDEST_SLICE && tiles.is_multiple_of(2);
        let multicast = if is_paired { 2 } else { 1 };
        let params = BidirectionalParams {
            q: self.map(attend.q, TILE_ROWS),
            keys: self.map(k, keys / multicast),
            values: self.map(v, keys / multicast),
            out: self.address(attend.out),
            packing: packing.map_or(0, |tiles| self.address(tiles)),
            tiles: tiles as i32,
            query_count: attend.q.rows as i32,
            key_count: k.rows as i32,
            shaping: self.shaping(attend),
        };
        let mut launch = self.any_hopper(
            ("hopper_bidirectional", files!["hopper_bidirectional.cu"]),
            attend,
            (tiles, multicast),
            keys,
            params,
        );
        launch.source = launch.source.flag("IS_PACKED", packing.is_some());
        launch
    }

    /// A launch of a kernel that follows `hopper_flash.cuh`.
    fn any_hopper(
        &self,
        (name, file): (&'static str, &[File]),
        attend: &Attend,
        (tiles, multicast): (usize, usize),
        keys: usize,
        params: impl Params,
    ) -> KernelLaunch {
        let (q, shape) = (attend.q, attend.keys.shape(self.record));
        let (dtype, heads) = (self.record.dtype(q), q.width / shape.head_width);
        let files = files![
            TENSOR_CORES,
            KV_CACHE,
            "softmax.cuh",
            HOPPER,
            CLUSTERS,
            RING,
            TMA,
            "hopper_flash.cuh"
        ];
        // f16 has too small a range for every slope, and the widest heads leave no shared memory.
        let multiplies_bias = attend.shaping.is_linear_bias
            && attend.softmax.soft_cap.is_none()
            && dtype == Dtype::Bf16
            && shape.head_width <= WIDEST_SLICE;
        let numbers = usize::from(multiplies_bias) * keys * 128;
        let (width, slice) = (shape.head_width, shape.head_width.min(WIDEST_SLICE));
        let source = with_cache(Source::new(name, files).then(file).dtype("T", dtype), shape)
            .wgmma_for(dtype, keys, slice)
            .int("SLICE_WIDTH", slice)
            .int("GROUP", heads / shape.heads)
            .int("KEYS", keys)
            .int("STAGES", STAGES)
            .int("MULTICAST", multicast)
            .flag("MULTIPLIES_BIAS", multiplies_bias);
        let blocks = (tiles * heads * width / slice).min(self.target.multiprocessors);
        KernelLaunch::new(
            self.with_softmax(source, attend),
            blocks / multicast * multicast,
            3 * WARPGROUP_THREADS,
            params,
        )
        .with_cluster(multicast)
        .with_shared((TILE_ROWS * width + STAGES * keys * (width + slice)) * dtype.size() + numbers)
    }
}

/// The positions in a step, for heads so wide that shared memory decides it.
fn keys_of_wide(head_width: usize) -> Option<usize> {
    (head_width >= WIDEST_SLICE).then(|| PAGE_TOKENS * WIDEST_SLICE / head_width)
}

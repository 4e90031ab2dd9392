//! Flash attention for many tokens of a sequence: over the paged cache, over expanded latents, or dense.

use super::shaping::Shaping;
use crate::core::{PAGE_TOKENS, Result};
use crate::cuda::compile::{HOPPER, KernelLaunch, Params, Source, TENSOR_CORES, files, params};
use crate::cuda::lower::{Launch, Lowering, SPARE_TILES, TILE_ROWS, Tactic};
use crate::cuda::ops::kv_cache::{CacheScales, KV_CACHE, Tokens, cache_scales, with_cache};
use crate::cuda::sys::{Address, Attention, Geometry};
use crate::graph::ops::{Attend, DenseKeys, ExpandedKeys, Operation, PACKED_TILE_ROWS, Softmax};
use crate::graph::{CacheId, Matrix, StepSize};

/// Less takes only microseconds on any kernel, and is not worth the time that cuDNN takes to plan.
const LEAST_LIBRARY_FLOPS: f64 = 1e9;
const _: () = assert!(TILE_ROWS == PACKED_TILE_ROWS);

params! {
    struct FlashParams {
        q: *const T,
        q_tails: *const T,
        keys: *const Cached,
        key_tails: *const Cached,
        values: *const Cached,
        out: *mut T,
        tiles: *const Tile,
        work: *const AttentionWork,
        skips_decoding: i32,
        page_lists: *const i32,
        scales: CacheScales,
        shaping: Shaping,
    }
}

params! {
    struct DenseParams {
        q: *const T,
        keys: *const T,
        values: *const T,
        out: *mut T,
        all_queries: i32,
        all_keys: i32,
        packing: *const f32,
        shaping: Shaping,
    }
}

impl Lowering<'_> {
    pub(super) fn flash_paged(
        &self,
        attend: &Attend,
        cache: CacheId,
        tokens: Tokens,
    ) -> Result<KernelLaunch> {
        if self.suits_hopper_causal(attend) && self.tactic != Tactic::WithoutTma {
            return Ok(self.hopper_causal(attend, cache, tokens));
        }
        let [keys, values] = self.addresses.caches[cache];
        self.causal(attend, tokens, None, [keys, 0, values])
    }

    pub(super) fn flash_expanded(
        &self,
        attend: &Attend,
        keys: ExpandedKeys,
    ) -> Result<KernelLaunch> {
        self.causal(
            attend,
            Tokens::All,
            Some(keys.q_rope),
            [keys.k, keys.k_rope, keys.v].map(|rows| self.address(rows)),
        )
    }

    pub(super) fn bidirectional(&self, attend: &Attend, keys: DenseKeys) -> Result<Launch> {
        let (
            &Attend { q, out, .. },
            DenseKeys {
                k,
                v,
                head_width,
                tiles,
            },
        ) = (attend, keys);
        let (launch, by_cudnn) = if self.suits_hopper_bidirectional(attend, keys) {
            (
                self.hopper_bidirectional(attend, keys),
                self.tactic == Tactic::Cudnn,
            )
        } else {
            let params = DenseParams {
                q: self.address(q),
                keys: self.address(k),
                values: self.address(v),
                out: self.address(out),
                all_queries: q.rows as i32,
                all_keys: k.rows as i32,
                packing: tiles.map_or(0, |tiles| self.address(tiles)),
                shaping: self.shaping(attend),
            };
            let mut launch = self.any_tiles(
                "bidirectional",
                attend,
                None,
                tiles.map_or(q.rows.div_ceil(TILE_ROWS), |tiles| tiles.rows),
                params,
            )?;
            launch.source = launch
                .source
                .then(files!["bidirectional.cu"])
                .flag("IS_PACKED", tiles.is_some())
                .int("K_PITCH", k.pitch)
                .int("V_PITCH", v.pitch);
            (
                launch,
                self.suits_cudnn(attend, keys) && self.tactic != Tactic::WithoutCudnn,
            )
        };
        if !by_cudnn {
            return Ok(Launch::Kernel(launch));
        }
        let tensors = [q, k, v, out].map(|rows| [rows.width / head_width, rows.rows, rows.pitch]);
        let attention = Attention {
            geometry: Geometry {
                dtype: self.record.dtype(q),
                head_width,
                tensors,
            },
            addresses: [q, k, v, out].map(|rows| self.address(rows)),
            scale: attend.softmax.scale,
        };
        Ok(Launch::Attention(attention, launch))
    }

    pub(super) fn suits_cudnn(&self, attend: &Attend, keys: DenseKeys) -> bool {
        self.record.dtype(attend.q).size() == 2
            && attend.q.is_aligned()
            && keys.tiles.is_none()
            && attend.shaping.score.is_none()
            && keys.head_width == keys.head_pitch()
            && attend.softmax == Softmax::new(attend.softmax.scale)
            && attend.cost(self.record, StepSize::default()).flops >= LEAST_LIBRARY_FLOPS
    }

    /// The `tail` of a query or a key is its RoPE part, where that lies apart.
    fn causal(
        &self,
        attend: &Attend,
        tokens: Tokens,
        tail: Option<Matrix>,
        [keys, key_tails, values]: [Address; 3],
    ) -> Result<KernelLaunch> {
        let at = self.pages_of(attend.keys.cache());
        let params = FlashParams {
            q: self.address(attend.q),
            q_tails: tail.map_or(0, |tail| self.address(tail)),
            keys,
            key_tails,
            values,
            out: self.address(attend.out),
            tiles: self.step(at.tiles),
            work: self.step(at.work),
            skips_decoding: (tokens == Tokens::OfPrompts).into(),
            page_lists: self.step(self.shape.layout().page_lists),
            scales: cache_scales(attend.keys.shape(self.record)),
            shaping: self.shaping(attend),
        };
        let tiles = self
            .shape
            .tiles()
            .min(self.shape.bucket.tokens.div_ceil(TILE_ROWS) + SPARE_TILES);
        let mut launch = self.any_tiles("flash", attend, tail, tiles, params)?;
        launch.source = launch.source.then(files!["flash.cu"]);
        Ok(launch)
    }

    /// A launch of a kernel that follows `flash.cuh`.
    fn any_tiles(
        &self,
        name: &'static str,
        attend: &Attend,
        tail: Option<Matrix>,
        tiles: usize,
        params: impl Params,
    ) -> Result<KernelLaunch> {
        let (&Attend { q, out, .. }, shape) = (attend, attend.keys.shape(self.record));
        let (heads, dtype) = (out.width / shape.value_width, self.record.dtype(q));
        let [width, value_width] =
            [shape.head_width, shape.value_width].map(|width| width.next_multiple_of(16));
        let wgmma = self.target.has_wgmma_for(dtype)
            && self.tactic != Tactic::WithoutWgmma
            && [64, 128, 192].contains(&width)
            && [64, 128].contains(&value_width);
        let padding = if wgmma { 0 } else { 2 * 8 };
        let shared_bytes = |keys: usize| 2 * keys * (width + value_width + padding) * dtype.size();
        let keys = self.first_that_fits(shape, self.key_counts(PAGE_TOKENS), shared_bytes)?;
        // Narrow heads leave registers over. With wgmma they go to a second block, which multiplies
        // during the first's softmax; without, to a second band, which halves the reads of shared memory.
        let is_narrow = width.max(value_width) * dtype.size() <= 128;
        let spare = 1 + usize::from(is_narrow && self.tactic != Tactic::Single);
        let (resident_blocks, bands) = if wgmma { (spare, 1) } else { (1, spare) };

        let panel: &[_] = if wgmma {
            files![HOPPER, "hopper_panel.cuh"]
        } else {
            files!["panel.cuh"]
        };
        let source = Source::new(
            name,
            files![TENSOR_CORES, KV_CACHE, "cache_copy.cuh", "softmax.cuh"],
        )
        .then(panel)
        .then(files!["flash.cuh"]);
        let source = if wgmma {
            source.wgmma_for(dtype, keys, value_width)
        } else {
            source
        };
        let is_paired = [q.offset, q.pitch, shape.head_width, shape.value_width]
            .iter()
            .all(|count| count % 2 == 0);
        let source = self
            .with_softmax(with_cache(source.dtype("T", dtype), shape), attend)
            .int("RESIDENT_BLOCKS", resident_blocks)
            .int("BANDS", bands)
            .int("KEYS", keys)
            .int("GROUP", heads / shape.heads)
            .int("Q_PITCH", q.pitch)
            .int("TAIL_WIDTH", tail.map_or(0, |tail| tail.width / heads))
            .int("Q_TAIL_PITCH", tail.map_or(0, |tail| tail.pitch))
            .int("PADDED_WIDTH", width)
            .int("PADDED_VALUE_WIDTH", value_width)
            .flag("PAIRED", is_paired);

        let threads = TILE_ROWS / (16 * bands) * 32;
        let launch = KernelLaunch::new(source, tiles * heads, threads, params);
        Ok(launch.with_shared(shared_bytes(keys)))
    }
}

//! Our mixed-input GEMM, for 4-bit weights and more tokens than a GEMV takes.

use itertools::iproduct;

use super::Tiles;
use crate::core::Tiled;
use crate::cuda::compile::{
    CLUSTERS, HOPPER, KernelLaunch, RING, Source, TENSOR_CORES, TMA, files, params,
};
use crate::cuda::lower::{
    Lowering, MixedTiling, STATIC_SHARED_BYTES, Tactic, WARPGROUP_THREADS, lanes,
};
use crate::cuda::ops::region::{EPILOGUE, Operands, region_lanes};
use crate::cuda::sys::OptionalMap;
use crate::graph::ops::{Matmul, Region};

/// Expanding a tile takes as long as multiplying it by so many tokens.
const EXPANSION_TOKENS: usize = 40;
/// The least time of a step in clock cycles, since each warp's MMAs wait for each other.
const STEP_LATENCY: usize = 800;
/// The sums that go through shared memory at a time, unless the depth is split.
const PIECE_SUMS: usize = 4096;
const LEAST_STAGES: usize = 2;
const MOST_STAGES: usize = 16;

params! {
    struct MixedGemmParams {
        x: *const T,
        x_map: OptionalMap,
        weight: *const u8,
        bias: *const T,
        out: *mut Out,
        tiles: *const ExpertTile,
        /// Of tiles or, without a list of them, of rows.
        count: i32,
        epilogue: Operands<Epilogue>,
    }
}

/// Whether the kernels for 4-bit weights can finish with this epilogue, whose parts must start on strips.
pub(crate) fn suits_strips(matmul: &Matmul, epilogue: &Region) -> bool {
    let (width, columns) = (matmul.out.width, epilogue.width());
    width == columns || width == 2 * columns && columns.is_multiple_of(Tiled::ROWS)
}

impl MixedTiling {
    /// Sets of warps that divide the depth, in a tile that has fewer strips than there are warps.
    fn slices(self) -> usize {
        (self.warps * Tiled::ROWS).div_ceil(self.width)
    }

    fn strips(self) -> usize {
        self.width.div_ceil(self.warps * Tiled::ROWS)
    }

    fn steps(self, weights: Tiled) -> usize {
        weights.tiles().div_ceil(self.splits * self.slices())
    }

    fn stage_bytes(self, weights: Tiled) -> usize {
        let x = self.tokens * Tiled::COLUMNS * weights.dtype.size();
        (self.slices() * (x + self.width / Tiled::ROWS * weights.tile_bytes()))
            .next_multiple_of(1024)
    }

    /// In tokens.
    fn piece(self) -> usize {
        match self.splits {
            1 => self
                .tokens
                .min(PIECE_SUMS / (self.slices() * self.width).next_power_of_two()),
            _ => self.tokens,
        }
    }

    fn shared_bytes(self, weights: Tiled, stages: usize) -> usize {
        let sums = self.slices() * self.piece() * (self.width + 4) * size_of::<f32>();
        match (self.splits, stages * self.stage_bytes(weights)) {
            (1, ring) => ring + sums,
            (_, ring) => ring.max(sums),
        }
    }
}

impl Lowering<'_> {
    fn tiled(&self, matmul: &Matmul) -> Tiled {
        self.record.weight_buffers[matmul.weight]
            .tiled()
            .expect("it is chosen only for 4-bit weights")
    }

    fn uses_wgmma(&self, weights: Tiled) -> bool {
        self.target.has_wgmma_for(weights.dtype)
    }

    /// In a tile, as registers allow.
    pub fn most_mixed_tokens(&self, weights: Tiled) -> usize {
        if self.uses_wgmma(weights) {
            128
        } else {
            128 / weights.dtype.size()
        }
    }

    /// The likeliest first. For experts, `listed` has the tokens in a tile, and how many tiles to expect.
    pub(super) fn mixed_tilings(
        &self,
        matmul: &Matmul,
        listed: Option<(usize, usize)>,
    ) -> Vec<MixedTiling> {
        let (weights, sms) = (self.tiled(matmul), self.target.multiprocessors);
        let most = matmul
            .x
            .rows
            .next_power_of_two()
            .clamp(8, self.most_mixed_tokens(weights));
        let counts = listed.map_or(vec![most, most / 2], |(tokens, _)| vec![tokens]);
        let tiles = |it: MixedTiling| {
            listed.map_or(matmul.x.rows.div_ceil(it.tokens), |(_, tiles)| tiles)
                * matmul.out.width.div_ceil(it.width)
        };
        let can_run = |&it: &MixedTiling| {
            // Clusters of four leave a few SMs out.
            let reach = if it.splits > 2 { sms * 7 / 8 } else { sms };
            let can_split =
                self.target.sm == 90 && listed.is_none() && tiles(it) * it.splits <= reach;
            it.tokens >= 8
                && (it.splits == 1 || can_split && it.steps(weights) >= LEAST_STAGES)
                && it.shared_bytes(weights, LEAST_STAGES) + STATIC_SHARED_BYTES
                    <= self.target.shared_bytes
        };
        // In clock cycles. A step is bound by its instructions, by their latency, or by what L2 gives one SM.
        let time = |&it: &MixedTiling| {
            let step = (it.warps * it.strips() * (it.tokens + EXPANSION_TOKENS))
                .max(STEP_LATENCY)
                .max(it.stage_bytes(weights) / 32);
            let end = 500
                + it.splits * it.slices() * it.width * it.tokens / 10
                + if it.splits > 1 { 1500 } else { 0 };
            (tiles(it) * it.splits).div_ceil(sms) * (it.steps(weights) * step + end)
        };
        // A scheduler is busiest with four strips, which a narrow tile has only if more warps divide its depth.
        let warps = |tokens, width| match (tokens, width) {
            (_, 192) => 12,
            (..=32, ..=128) if self.uses_wgmma(weights) => 16,
            _ => 8,
        };
        let widths = if self.uses_wgmma(weights) {
            &[256, 192, 128, 64][..]
        } else {
            &[256, 128, 64, 32]
        };
        let all =
            iproduct!(counts, widths, [1, 2, 4]).map(|(tokens, &width, splits)| MixedTiling {
                tokens,
                width,
                splits,
                warps: warps(tokens, width),
            });
        let mut all = Vec::from_iter(all.filter(can_run));
        all.sort_by_key(time);
        all
    }

    pub(super) fn unrouted_mixed_gemm(
        &self,
        matmul: &Matmul,
        epilogue: Option<&Region>,
    ) -> KernelLaunch {
        let tiling = match self.tactic {
            Tactic::Mixed(tiling) => tiling,
            _ => self.mixed_tilings(matmul, None)[0],
        };
        self.mixed_gemm(
            matmul,
            epilogue,
            tiling,
            Tiles::of_rows(matmul, tiling.tokens),
        )
    }

    pub(super) fn mixed_gemm(
        &self,
        matmul: &Matmul,
        epilogue: Option<&Region>,
        tiling: MixedTiling,
        tiles: Tiles,
    ) -> KernelLaunch {
        let MixedTiling {
            tokens,
            width,
            splits,
            warps,
        } = tiling;
        let (weights, room) = (
            self.tiled(matmul),
            self.target.shared_bytes - STATIC_SHARED_BYTES,
        );
        let fits = |&stages: &usize| tiling.shared_bytes(weights, stages) <= room;
        let stages = (LEAST_STAGES..=MOST_STAGES)
            .rfind(fits)
            .unwrap_or(LEAST_STAGES);

        // Many of the experts' tiles are less than half full.
        let run = if tiles.list.is_some() && tokens >= 64 {
            tokens / 2
        } else {
            tokens
        };
        let (mut source, wgmma) = (
            Source::new("mixed_gemm", files![TENSOR_CORES, CLUSTERS, RING]),
            self.uses_wgmma(weights),
        );
        if wgmma {
            source = source.then(files![HOPPER]).wgmma(weights.dtype, run);
        }
        let lanes = epilogue.map_or(lanes([matmul.out.width]), region_lanes);
        let source = source.then(files![
            TMA,
            "tiles.cuh",
            "routing.cuh",
            "work.cuh",
            EPILOGUE,
            "mixed_gemm.cu"
        ]);
        let source = self
            .with_matrices(source, matmul, epilogue, tiles, lanes)
            .line(format_args!("#define USES_WGMMA {wgmma}"))
            .int("X_PITCH", matmul.x.pitch)
            .int("TOKENS", tokens)
            .int("STRIPS", tiling.strips())
            .int("SLICES", tiling.slices())
            .int("SPLITS", splits)
            .int("STAGES", stages)
            .int("PIECE", tiling.piece())
            .int("LANES", lanes)
            .int("RUN", run)
            .flag(
                "READS_ONCE",
                tiles.list.map_or(tiles.count == 1, |_| {
                    tokens < self.most_mixed_tokens(weights)
                }),
            );
        let params = MixedGemmParams {
            x: self.address(matmul.x),
            x_map: OptionalMap((wgmma && tiles.list.is_none()).then(|| self.map(matmul.x, tokens))),
            weight: self.addresses.weight_buffers[matmul.weight],
            bias: self.bias(matmul),
            out: self.address(matmul.out),
            tiles: tiles.list.unwrap_or(0),
            count: tiles.count_param(matmul),
            epilogue: self.operands(epilogue),
        };
        let clusters = (tiles.count * matmul.out.width.div_ceil(width))
            .min(self.target.multiprocessors / splits);
        KernelLaunch::new(
            source,
            clusters * splits,
            32 * warps + WARPGROUP_THREADS,
            params,
        )
        .with_cluster(splits)
        .with_shared(tiling.shared_bytes(weights, stages))
    }
}

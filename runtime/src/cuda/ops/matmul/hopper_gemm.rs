//! Our GEMM for Hopper, with TMA, wgmma and any epilogue.

use super::Tiles;
use super::cublas::has_library;
use super::gemv::ATTENTION_BYTES;
use crate::core::Layout;
use crate::cuda::compile::{
    CLUSTERS, HOPPER, KernelLaunch, RING, Source, TENSOR_CORES, TMA, files, params,
};
use crate::cuda::lower::{
    Launch, Lowering, STATIC_SHARED_BYTES, Tactic, Tiling, VECTOR_LANES, WARPGROUP_ROWS,
    WARPGROUP_THREADS,
};
use crate::cuda::ops::region::{EPILOGUE, Operands, region_lanes};
use crate::cuda::sys::{Dimension, LINE, Target, TensorMap};
use crate::graph::Record;
use crate::graph::ops::{Matmul, Region};

/// The weight rows that are shuffled among themselves.
const RUN: usize = 32;
/// The widest tiles for one warpgroup and for two.
const STREAMED_WIDTH: usize = 128;
const WIDEST: usize = 256;
/// A shallower split costs more to add up than it saves.
const LEAST_SPLIT: usize = 1024;
const LEAST_STAGES: usize = 3;
const MOST_STAGES: usize = 16;
/// The share of the SMs' time that whole tiles must fill to match cuBLASLt, which has
/// more shapes of tile.
const LEAST_FILL: f64 = 0.8;
const LEAST_FP8_FILL: f64 = 0.65;

params! {
    struct HopperGemmParams {
        x: TensorMap,
        weight: TensorMap,
        tokens: *const void,
        packed: *const u8,
        x_scales: *const f32,
        bias: *const T,
        out: *mut Out,
        tiles: *const ExpertTile,
        /// Of tiles or, without a list of them, of rows.
        count: i32,
        x_rows: i32,
        epilogue: Operands<Epilogue>,
    }
}

/// Whether `hopper_gemm.cu` can run the matmul, and finish it with the epilogue.
pub(crate) fn suits_tiles(
    record: &Record,
    matmul: &Matmul,
    epilogue: Option<&Region>,
    target: Target,
) -> bool {
    let width = matmul.out.width / matmul.batches;
    let columns = epilogue.map_or(width, Region::width);
    let is_fp8 = |layout| match layout {
        Layout::Packed(packed) => {
            matmul.quantized.is_some()
                && (packed.format.block.is_none() || packed.block_rows.is_multiple_of(RUN))
        }
        Layout::Tiled(_) => false,
    };
    target.has_wgmma_for(record.dtype(matmul.x))
        && record.weight_buffers[matmul.weight]
            .layout()
            .is_none_or(is_fp8)
        && matmul.x.is_aligned()
        && matmul.x.width > 0
        && (matmul.x.width / matmul.batches).is_multiple_of(VECTOR_LANES)
        && columns.is_multiple_of(RUN)
        && width / columns * RUN <= STREAMED_WIDTH
        && epilogue.is_none_or(|region| region_lanes(region) == VECTOR_LANES)
}

impl Lowering<'_> {
    pub(super) fn tiled_or_library(
        &self,
        matmul: &Matmul,
        epilogue: Option<&Region>,
    ) -> Vec<Launch> {
        let tiling = match self.tactic {
            Tactic::Tiled(tiling) => Some(tiling),
            Tactic::Library(_) => None,
            _ => self.usual_tiling(matmul, epilogue),
        };
        match tiling {
            Some(tiling) => {
                let tiles = Tiles::of_rows(matmul, tile_rows(matmul));
                vec![Launch::Kernel(
                    self.on_tiles(matmul, epilogue, tiling, tiles),
                )]
            }
            None => self.by_library(matmul, epilogue),
        }
    }

    /// `None` where cuBLASLt is likely to be quicker.
    pub(super) fn usual_tiling(
        &self,
        matmul: &Matmul,
        epilogue: Option<&Region>,
    ) -> Option<Tiling> {
        let tiling = self.tilings(matmul, epilogue)[0];
        if matmul.x.rows <= WARPGROUP_ROWS || !has_library(self.record, matmul, self.target) {
            return Some(tiling);
        }
        // In a sustained run the library is a little quicker, unless we spare a launch. In FP8 it also leaves
        // SMs idle where only split-K would reach them.
        let spares_launch =
            epilogue.is_some_and(|region| self.record.gelu_of(matmul, region).is_none());
        let (is_worth, least_fill) = match matmul.quantized {
            Some(_) => (spares_launch || tiling.splits > 1, LEAST_FP8_FILL),
            None => (spares_launch, LEAST_FILL),
        };
        let fill = matmul.out.elements() as f64 / self.covered(matmul, tiling) as f64;
        (is_worth && (fill >= least_fill || matmul.x.rows <= 2 * WARPGROUP_ROWS)).then_some(tiling)
    }

    /// The elements that all SMs could give in the time that this takes.
    fn covered(&self, matmul: &Matmul, tiling: Tiling) -> usize {
        let at_once = self.target.multiprocessors / (tiling.multicast * tiling.splits);
        tiling.tiles(matmul).next_multiple_of(at_once)
            * tiling.multicast
            * tile_rows(matmul)
            * tiling.width
    }

    /// Those that are worth timing, the likeliest first.
    pub(super) fn tilings(&self, matmul: &Matmul, epilogue: Option<&Region>) -> Vec<Tiling> {
        let (rows, multiprocessors) = (matmul.x.rows, self.target.multiprocessors);
        let parts = matmul.out.width / epilogue.map_or(matmul.out.width, Region::width);
        let plain = |width| Tiling {
            width,
            splits: 1,
            multicast: 1,
        };
        if rows > WARPGROUP_ROWS {
            let multicast = rows.div_ceil(tile_rows(matmul)).min(2);
            let mut all = vec![
                Tiling {
                    multicast,
                    ..plain(WIDEST)
                },
                plain(WIDEST),
                Tiling {
                    multicast,
                    ..plain(WIDEST / 2)
                },
            ];
            all.dedup();
            // With this much shared memory, clusters of more than two do not reach every SM.
            let split = [WIDEST / 2, WIDEST / 4].map(|width| Tiling {
                splits: 2,
                ..plain(width)
            });
            all.extend(split.into_iter().filter(|it| {
                2 * it.tiles(matmul) <= multiprocessors
                    && it.width >= parts * RUN
                    && depth_of(matmul) >= 2 * LEAST_SPLIT
            }));
            // A block that fetches more for each product is slower.
            all.sort_by_key(|it| {
                self.covered(matmul, *it) * (100 + 3 * WIDEST / it.width + 3 / it.multicast)
            });
            return all;
        }
        let split = |width| {
            let tiles = plain(width).tiles(matmul);
            let fits = |&splits: &usize| {
                // Clusters of four leave a few SMs out.
                let reach = if splits > 2 {
                    multiprocessors * 7 / 8
                } else {
                    multiprocessors
                };
                tiles * splits <= reach && depth_of(matmul) >= splits * LEAST_SPLIT
            };
            Tiling {
                splits: [4, 2].into_iter().find(fits).unwrap_or(1),
                ..plain(width)
            }
        };
        // Narrow tiles reach more SMs, and wide ones fetch less of `x` for each weight.
        let middling = split(STREAMED_WIDTH / 2);
        let wanted = match middling.tiles(matmul) * middling.splits {
            blocks if blocks > multiprocessors && rows > RUN => STREAMED_WIDTH,
            blocks if 2 * blocks <= multiprocessors => RUN,
            _ => middling.width,
        };
        let widths = [RUN, middling.width, STREAMED_WIDTH]
            .into_iter()
            .filter(|&width| width >= parts * RUN);
        let mut all = Vec::from_iter(widths.map(split));
        all.sort_by_key(|it| it.width.abs_diff(wanted));
        all
    }

    /// For experts or heads, whose tiles have at most a warpgroup's rows. `expected` of them have any.
    pub(super) fn gathering_gemm(
        &self,
        matmul: &Matmul,
        epilogue: Option<&Region>,
        tiles: Tiles,
        expected: usize,
    ) -> KernelLaunch {
        let whole = matmul.out.width / matmul.batches;
        let least = whole / epilogue.map_or(whole, Region::width) * RUN;
        // Narrow tiles end more evenly, and wide ones fetch less of `x` for each weight.
        let time = |width: &usize| {
            (expected * whole.div_ceil(*width)).div_ceil(self.target.multiprocessors)
                * (width + RUN)
        };
        let width = [STREAMED_WIDTH, least.max(STREAMED_WIDTH / 2)]
            .into_iter()
            .min_by_key(time)
            .unwrap_or(least);
        self.on_tiles(
            matmul,
            epilogue,
            Tiling {
                width,
                splits: 1,
                multicast: 1,
            },
            tiles,
        )
    }

    fn on_tiles(
        &self,
        matmul: &Matmul,
        epilogue: Option<&Region>,
        tiling: Tiling,
        tiles: Tiles,
    ) -> KernelLaunch {
        let Tiling {
            width,
            splits,
            multicast,
        } = tiling;
        let (rows, dtype) = (tiles.rows, self.record.dtype(matmul.x));
        let (gathers, whole) = (
            tiles.list.is_some() || matmul.batches > 1,
            matmul.out.width / matmul.batches,
        );
        let warpgroups = rows.div_ceil(WARPGROUP_ROWS);
        // Streaming is bound by the bytes in flight, which count for more than letting the next matmul start.
        let (threads, room) = match warpgroups {
            1 => (
                WARPGROUP_THREADS + 32,
                self.target.shared_bytes - ATTENTION_BYTES - 1024,
            ),
            _ => (
                3 * WARPGROUP_THREADS,
                self.target.shared_bytes - STATIC_SHARED_BYTES,
            ),
        };
        // A warpgroup reads 64 rows, even where `x` has fewer.
        let rows = rows.max(WARPGROUP_ROWS.saturating_sub(width));
        let strip_bytes = (rows + width) * LINE * dtype.size();
        // Memory is quicker where each row is read several lines at a time.
        let depth_lines = depth_of(matmul).div_ceil(splits * LINE);
        let suits = |&lines: &usize| {
            warpgroups == 1 && room >= LEAST_STAGES * lines * strip_bytes && lines <= depth_lines
        };
        let lines = [4, 2].into_iter().find(suits).unwrap_or(1);
        let (items, cluster) = (
            tiles.count.div_ceil(multicast) * whole.div_ceil(width),
            multicast * splits,
        );
        let at_once = self.target.multiprocessors / cluster;
        let steps = items.div_ceil(at_once) * depth_lines.div_ceil(lines);
        let stages = (room / (lines * strip_bytes))
            .min(MOST_STAGES)
            .min(steps.max(LEAST_STAGES));

        // FP8 needs registers for a term beside the sums.
        let instruction_width = matmul.quantized.map_or(width, |_| width.min(WIDEST / 2));
        let files = files![
            TENSOR_CORES,
            HOPPER,
            CLUSTERS,
            RING,
            TMA,
            EPILOGUE,
            "weights.cuh",
            "routing.cuh",
            "work.cuh",
            "hopper_gemm.cu"
        ];
        let source = self
            .with_tiles(
                Source::new("hopper_gemm", files),
                matmul,
                epilogue,
                tiles,
                VECTOR_LANES,
            )
            .int("INSTRUCTION_WIDTH", instruction_width)
            .int("DEPTH", depth_of(matmul))
            .int(
                "X_PITCH",
                matmul
                    .quantized
                    .map_or(matmul.x.pitch, |_| depth_of(matmul)),
            )
            .int("WARPGROUPS", warpgroups)
            .int("TILE_ROWS", rows)
            .int("TILE_WIDTH", width)
            .int("STAGES", stages)
            .int("LINES", lines)
            .flag("READS_ONCE", gathers || matmul.x.rows <= rows)
            .int("MULTICAST", multicast)
            .int("SPLITS", splits);
        let source = match matmul.quantized {
            Some(_) => source.fp8_wgmma(instruction_width),
            None => source.wgmma(dtype, width),
        };
        let (mut x, mut x_scales) = (self.map(matmul.x, rows), 0);
        if let Some(quantized) = matmul.quantized {
            let at = self.packed_rows(quantized);
            (x.address, x.width, x.dimensions[0].stride) =
                (at.values, depth_of(matmul), depth_of(matmul));
            x_scales = quantized
                .packed
                .format
                .block
                .map_or(at.row_scales, |_| at.block_scales);
        }
        let parts = whole / epilogue.map_or(whole, Region::width);
        let params = HopperGemmParams {
            tokens: x.address,
            x,
            x_scales,
            packed: self.addresses.weight_buffers[matmul.weight],
            weight: self.shuffled_weights(matmul, (!gathers).then(|| width / parts.max(multicast))),
            bias: self.bias(matmul),
            out: self.address(matmul.out),
            tiles: tiles.list.unwrap_or(0),
            count: tiles.count_param(matmul),
            x_rows: matmul.x.rows as i32,
            epilogue: self.operands(epilogue),
        };
        KernelLaunch::new(source, cluster * items.min(at_once), threads, params)
            .with_cluster(cluster)
            .with_shared(stages * lines * strip_bytes)
    }

    /// Row `8 * lane + 2 * pair + next` of a run arrives as row `8 * pair + 2 * lane + next`.
    /// Without `box_rows`, a box is one run that starts at any line.
    fn shuffled_weights(&self, matmul: &Matmul, box_rows: Option<usize>) -> TensorMap {
        let weights = &self.record.weight_buffers[matmul.weight];
        let pitch = matmul.quantized.map_or(weights.pitch, |_| depth_of(matmul));
        let dimension = |size, rows, in_box| Dimension {
            size,
            stride: rows * pitch,
            in_box,
        };
        TensorMap {
            address: self.addresses.weight_buffers[matmul.weight],
            width: depth_of(matmul),
            dimensions: vec![
                dimension(2, 1, 2),
                dimension(4, 8, 4),
                dimension(4, 2, 4),
                match box_rows {
                    Some(rows) => dimension(matmul.out.width / RUN, RUN, rows / RUN),
                    None => Dimension {
                        size: weights.bytes().div_ceil(2 * LINE),
                        stride: LINE,
                        in_box: 1,
                    },
                },
            ],
        }
    }
}

/// In pairs of bytes, which is how TMA sees both 16-bit types and FP8.
fn depth_of(matmul: &Matmul) -> usize {
    matmul
        .quantized
        .map_or(matmul.x.width / matmul.batches, |rows| {
            rows.packed.width / 2
        })
}

fn tile_rows(matmul: &Matmul) -> usize {
    matmul
        .x
        .rows
        .next_power_of_two()
        .clamp(8, 2 * WARPGROUP_ROWS)
}

impl Tiling {
    /// Of a cluster each.
    fn tiles(self, matmul: &Matmul) -> usize {
        matmul.x.rows.div_ceil(self.multicast * tile_rows(matmul))
            * matmul.out.width.div_ceil(self.width)
    }
}

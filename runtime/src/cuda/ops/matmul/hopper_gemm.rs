//! Our GEMM for Hopper, with TMA, wgmma and any epilogue.

use super::gemv::ATTENTION_BYTES;
use crate::core::{Element, Packed};
use crate::cuda::compile::{
    CLUSTERS, HOPPER, KernelLaunch, Source, TENSOR_CORES, TMA, files, params,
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
const MOST_SPLITS: usize = 4;
/// A shallower split costs more to add up than it saves.
const LEAST_SPLIT: usize = 1024;
const MOST_STAGES: usize = 16;
/// The share of the SMs' time that whole tiles must fill to match cuBLASLt, which has
/// more shapes of tile.
const LEAST_FILL: f64 = 0.8;

params! {
    struct HopperGemmParams {
        x: TensorMap,
        weight: TensorMap,
        packed: *const u8,
        x_scales: *const f32,
        bias: *const T,
        out: *mut Out,
        rows: i32,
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
    let columns = epilogue.map_or(matmul.out.width, Region::width);
    let is_fp8 = |packed: Packed| {
        let has_whole_runs = packed.format.block.is_none() || packed.block_rows.is_multiple_of(RUN);
        packed.format.element == Element::E4M3 && matmul.quantized.is_some() && has_whole_runs
    };
    target.has_wgmma_for(record.dtype(matmul.x))
        && record.weight_buffers[matmul.weight]
            .packed()
            .is_none_or(is_fp8)
        && matmul.batches == 1
        && matmul.x.is_aligned()
        && matmul.x.width > 0
        && columns.is_multiple_of(RUN)
        && matmul.out.width / columns * RUN <= STREAMED_WIDTH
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
            Some(tiling) => vec![Launch::Kernel(self.on_tiles(matmul, epilogue, tiling))],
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
        if matmul.x.rows <= WARPGROUP_ROWS {
            return Some(tiling);
        }
        if matmul.quantized.is_some() && crate::cuda::lower::knob("FP8_LIB", 0) == 1 {
            return None;
        }
        let at_once = self.target.multiprocessors / tiling.multicast;
        let area = tiling.multicast * tile_rows(matmul) * tiling.width;
        let run = tiling.tiles(matmul).next_multiple_of(at_once) * area;
        // In a sustained run the library is a little quicker, unless we spare a launch.
        epilogue.filter(|region| self.record.gelu_of(matmul, region).is_none())?;
        (matmul.out.elements() as f64 >= LEAST_FILL * run as f64).then_some(tiling)
    }

    /// Those that are worth timing, the likeliest first.
    pub(super) fn tilings(&self, matmul: &Matmul, epilogue: Option<&Region>) -> Vec<Tiling> {
        self.tilings_in(matmul, epilogue, false)
    }
    fn tilings_in(
        &self,
        matmul: &Matmul,
        epilogue: Option<&Region>,
        is_inner: bool,
    ) -> Vec<Tiling> {
        let (rows, multiprocessors) = (matmul.x.rows, self.target.multiprocessors);
        let plain = |width| Tiling {
            width,
            splits: 1,
            multicast: 1,
        };
        if crate::cuda::lower::knob("ALL", 0) == 1 && !is_inner {
            let parts = matmul.out.width / epilogue.map_or(matmul.out.width, Region::width);
            let mut all = self.tilings_in(matmul, epilogue, true)[..1].to_vec();
            for width in if rows > 64 {
                [64, 128, 256]
            } else {
                [32, 64, 128]
            } {
                for (splits, multicast) in [(1, 1), (2, 1), (4, 1), (8, 1), (1, 2)] {
                    let it = Tiling {
                        width,
                        splits,
                        multicast,
                    };
                    let blocks = it.tiles(matmul) * splits * multicast;
                    if width >= parts * RUN
                        && (splits == 1 || blocks <= 132)
                        && blocks >= 48
                        && blocks <= 2000
                        && (multicast == 1 || rows > 128)
                        && !all.contains(&it)
                    {
                        all.push(it);
                    }
                }
            }
            return all;
        }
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
            return all;
        }
        // Narrow tiles reach every SM. One that is narrower than `x` is tall would spend more on
        // fetching that than on its weights.
        let parts = matmul.out.width / epilogue.map_or(matmul.out.width, Region::width);
        let wanted = matmul
            .out
            .width
            .div_ceil(multiprocessors)
            .max(rows)
            .max(parts * RUN);
        let width = wanted.next_power_of_two().min(STREAMED_WIDTH);
        let split = |width| {
            let most =
                (multiprocessors / plain(width).tiles(matmul)).min(depth_of(matmul) / LEAST_SPLIT);
            Tiling {
                splits: 1 << most.clamp(1, MOST_SPLITS).ilog2(),
                ..plain(width)
            }
        };
        let other = if width < STREAMED_WIDTH {
            2 * width
        } else {
            width / 2
        };
        let other = (other >= parts * RUN).then(|| split(other));
        [split(width)].into_iter().chain(other).collect()
    }

    fn on_tiles(&self, matmul: &Matmul, epilogue: Option<&Region>, tiling: Tiling) -> KernelLaunch {
        let Tiling {
            width,
            splits,
            multicast,
        } = tiling;
        let (rows, dtype) = (tile_rows(matmul), self.record.dtype(matmul.x));
        let warpgroups = rows.div_ceil(WARPGROUP_ROWS);
        // Beside one that streams, the next matmul and attention can already start.
        let (threads, room) = match warpgroups {
            1 => (
                WARPGROUP_THREADS + 32,
                (self.target.shared_bytes - ATTENTION_BYTES) / 2 - 1024,
            ),
            _ => (
                3 * WARPGROUP_THREADS,
                self.target.shared_bytes - STATIC_SHARED_BYTES,
            ),
        };
        // A warpgroup reads 64 rows, even where `x` has fewer.
        let rows = rows.max(WARPGROUP_ROWS.saturating_sub(width));
        let strip_bytes = (rows + width) * LINE * dtype.size();
        // Memory is quicker where each row is read two lines at a time.
        let lines = if warpgroups == 1 && room >= 3 * 2 * strip_bytes {
            2
        } else {
            1
        };
        let stages = (room / (lines * strip_bytes)).min(MOST_STAGES);

        // FP8 needs registers for a term beside the sums.
        let instruction_width = matmul.quantized.map_or(width, |_| width.min(WIDEST / 2));
        let files = files![
            TENSOR_CORES,
            HOPPER,
            CLUSTERS,
            TMA,
            EPILOGUE,
            "weights.cuh",
            "hopper_gemm.cu"
        ];
        let source = self
            .with_epilogue(
                Source::new("hopper_gemm", files),
                matmul,
                epilogue,
                VECTOR_LANES,
            )
            .int("INSTRUCTION_WIDTH", instruction_width)
            .int("DEPTH", depth_of(matmul))
            .flag("HAS_BIAS", matmul.bias.is_some())
            .int("WARPGROUPS", warpgroups)
            .int("TILE_ROWS", rows)
            .int("TILE_WIDTH", width)
            .int("STAGES", stages)
            .int("LINES", lines)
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
        let cluster = multicast * splits;
        let blocks = cluster
            * tiling
                .tiles(matmul)
                .min(self.target.multiprocessors / cluster);
        let parts = matmul.out.width / epilogue.map_or(matmul.out.width, Region::width);
        let params = HopperGemmParams {
            x,
            x_scales,
            packed: self.addresses.weight_buffers[matmul.weight],
            weight: self.shuffled_weights(matmul, width / parts.max(multicast)),
            bias: self.bias(matmul),
            out: self.address(matmul.out),
            rows: matmul.x.rows as i32,
            epilogue: self.operands(epilogue),
        };
        KernelLaunch::new(source, blocks, threads, params)
            .with_cluster(cluster)
            .with_shared(stages * lines * strip_bytes)
    }

    /// Row `8 * lane + 2 * pair + next` of a run arrives as row `8 * pair + 2 * lane + next`.
    fn shuffled_weights(&self, matmul: &Matmul, box_rows: usize) -> TensorMap {
        let pitch = matmul
            .quantized
            .map_or(self.record.weight_buffers[matmul.weight].pitch, |_| {
                depth_of(matmul)
            });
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
                dimension(matmul.out.width / RUN, RUN, box_rows / RUN),
            ],
        }
    }
}

/// In pairs of bytes, which is how TMA sees both 16-bit types and FP8.
fn depth_of(matmul: &Matmul) -> usize {
    matmul
        .quantized
        .map_or(matmul.x.width, |rows| rows.packed.row_bytes() / 2)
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

//! Grouped GEMV and GEMM: a tile of rows meets one of many matrices, or a packed one.

use super::Tiles;
use crate::cuda::compile::{HOPPER, KernelLaunch, Source, TENSOR_CORES, files, params};
use crate::cuda::lower::{Lowering, STATIC_SHARED_BYTES, THREADS, Tactic, VECTOR_LANES, lanes};
use crate::cuda::ops::quantize::PackedRows;
use crate::cuda::ops::region::{EPILOGUE, Operands, region_lanes};
use crate::graph::ops::{Matmul, Region, Routing};

/// The slots in a tile of `grouped_gemv.cu`, which reads an expert's weights again for each, and in one
/// of `grouped_gemm.cu`.
pub(crate) const FEW_ROWS: usize = Routing::LEAST_TILE;
pub(crate) const MANY_ROWS: usize = 128;
/// The weight rows that a block of `grouped_gemv.cu` takes.
const WEIGHT_ROWS: usize = 16;
pub(super) const LINE_BYTES: usize = 128;
/// Of `grouped_gemm.cu`, where the default is 4.
const FEWER_STAGES: Tactic = Tactic::Stages(3);
const MOST_STAGES: usize = 4;

params! {
    struct GroupedGemvParams {
        x: *const T,
        weight: *const u8,
        bias: *const T,
        out: *mut Out,
        tiles: *const ExpertTile,
        /// Of tiles or, without a list of them, of rows.
        count: i32,
        epilogue: Operands<Epilogue>,
    }
}

params! {
    struct GroupedGemmParams {
        x: PackedRows,
        weight: *const u8,
        bias: *const T,
        out: *mut Out,
        tiles: *const ExpertTile,
        /// Of tiles or, without a list of them, of rows.
        count: i32,
        epilogue: Operands<Epilogue>,
    }
}

/// Whether a batched matmul is quicker on our kernel than on cuBLASLt, and can run there.
pub(crate) fn has_few_rows(Matmul { x, batches, .. }: &Matmul) -> bool {
    x.rows <= 4 * FEW_ROWS && x.is_aligned() && (x.width / batches).is_multiple_of(VECTOR_LANES)
}

impl Lowering<'_> {
    /// Without experts, the tiles follow from the number of rows.
    pub(super) fn unrouted(&self, matmul: &Matmul, epilogue: Option<&Region>) -> KernelLaunch {
        let rows = match self.tactic {
            Tactic::Tiles(rows) => rows,
            _ if has_few_rows(matmul) && matmul.quantized.is_none() => FEW_ROWS,
            _ => MANY_ROWS,
        };
        match Tiles::of_rows(matmul, rows) {
            tiles if rows == FEW_ROWS => self.grouped_gemv(matmul, epilogue, tiles),
            tiles => self.grouped_gemm(matmul, epilogue, tiles),
        }
    }

    pub(super) fn grouped_gemv(
        &self,
        matmul: &Matmul,
        epilogue: Option<&Region>,
        tiles: Tiles,
    ) -> KernelLaunch {
        let files = files![
            TENSOR_CORES,
            "weights.cuh",
            "routing.cuh",
            EPILOGUE,
            "grouped_gemv.cu"
        ];
        let source = self
            .with_matrices(
                Source::new("grouped_gemv", files),
                matmul,
                epilogue,
                tiles,
                1,
            )
            .int("X_PITCH", matmul.x.pitch);
        let weight_buffer = &self.record.weight_buffers[matmul.weight];
        let bytes = weight_buffer
            .packed()
            .map_or(weight_buffer.pitch * weight_buffer.dtype.size(), |packed| {
                packed.width
            });
        // A warp takes at least two cache lines of each row.
        let threads = (32 * bytes.div_ceil(2 * LINE_BYTES)).min(THREADS);
        let blocks = tiles.count * (matmul.out.width / matmul.batches).div_ceil(WEIGHT_ROWS);
        let params = GroupedGemvParams {
            x: self.address(matmul.x),
            weight: self.addresses.weight_buffers[matmul.weight],
            bias: self.bias(matmul),
            out: self.address(matmul.out),
            tiles: tiles.list.unwrap_or(0),
            count: tiles.count_param(matmul),
            epilogue: self.operands(epilogue),
        };
        KernelLaunch::new(source, blocks, threads, params)
    }

    pub(super) fn grouped_gemm(
        &self,
        matmul: &Matmul,
        epilogue: Option<&Region>,
        tiles: Tiles,
    ) -> KernelLaunch {
        let (dtype, quantized) = (
            self.record.dtype(matmul.x),
            matmul.quantized.map(|quantized| quantized.packed),
        );
        let wgmma = self.target.has_wgmma_for(dtype);
        let has_fp8 = quantized.is_some();
        // The width of a tile, and the bytes that a stage has for each row.
        let (width, row_bytes, stage): (usize, usize, &[_]) = match (wgmma, has_fp8) {
            (true, true) => (
                128,
                LINE_BYTES + size_of::<f32>(),
                files![HOPPER, "fp8_stage.cuh"],
            ),
            (true, false) => (256, LINE_BYTES, files![HOPPER, "hopper_stage.cuh"]),
            (false, _) => (128, LINE_BYTES, files!["stage.cuh"]),
        };
        let source = Source::new("grouped_gemm", files![TENSOR_CORES, "weights.cuh"])
            .then(stage)
            .then(files![
                "loader.cuh",
                "routing.cuh",
                EPILOGUE,
                "grouped_gemm.cu"
            ]);
        let source = match (wgmma, has_fp8) {
            (true, true) => source.fp8_wgmma(width),
            (true, false) => source.wgmma(dtype, width),
            (false, _) => source,
        };
        let (source, shared_bytes) = self.with_stages(source, width, row_bytes);
        let lanes = epilogue.map_or(lanes([matmul.out.width]), region_lanes);
        let source = self
            .with_matrices(source, matmul, epilogue, tiles, lanes)
            .declare::<PackedRows>()
            .flag("X_IS_QUANTIZED", quantized.is_some())
            .int(
                "X_ROW_BYTES",
                quantized.map_or(matmul.x.pitch * dtype.size(), |packed| packed.width),
            )
            .int("LANES", lanes);
        let blocks = tiles.count * matmul.out.width.div_ceil(width);
        let plain = PackedRows {
            values: self.address(matmul.x),
            ..PackedRows::default()
        };
        let params = GroupedGemmParams {
            x: matmul
                .quantized
                .map_or(plain, |rows| self.packed_rows(rows)),
            weight: self.addresses.weight_buffers[matmul.weight],
            bias: self.bias(matmul),
            out: self.address(matmul.out),
            tiles: tiles.list.unwrap_or(0),
            count: tiles.count_param(matmul),
            epilogue: self.operands(epilogue),
        };
        KernelLaunch::new(source, blocks, THREADS, params).with_shared(shared_bytes)
    }

    /// The sizes of `grouped_gemm.cu`'s tile, and the shared memory that it takes.
    pub(super) fn with_stages(
        &self,
        source: Source,
        width: usize,
        row_bytes: usize,
    ) -> (Source, usize) {
        let stage_bytes = (MANY_ROWS + width) * row_bytes;
        let most = match self.tactic {
            Tactic::Stages(stages) => stages,
            _ => MOST_STAGES,
        };
        let stages = ((self.target.shared_bytes - STATIC_SHARED_BYTES) / stage_bytes).min(most);
        let sums_bytes = MANY_ROWS * (width + 8) * size_of::<f32>();
        let source = source
            .int("TILE_ROWS", MANY_ROWS)
            .int("TILE_WIDTH", width)
            .int("STAGES", stages);
        (source, sums_bytes.max(stages * stage_bytes))
    }

    pub fn other_tiles(&self, matmul: &Matmul, is_few: bool, may_change: bool) -> Vec<Tactic> {
        let is_quantized = matmul.quantized.is_some();
        let rows = if is_few { MANY_ROWS } else { FEW_ROWS };
        let tiles = (may_change && !is_quantized).then_some(Tactic::Tiles(rows));
        let stages = ((is_quantized || !is_few) && self.target.sm == 90).then_some(FEWER_STAGES);
        tiles.into_iter().chain(stages).collect()
    }
}

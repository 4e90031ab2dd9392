//! What every matmul kernel is told of its weights, its epilogue and its tiles of rows.

use crate::core::Layout;
use crate::cuda::compile::Source;
use crate::cuda::lower::Lowering;
use crate::cuda::ops::region::InputFrom;
use crate::cuda::sys::Address;
use crate::graph::ops::{Matmul, Region};

#[derive(Clone, Copy)]
pub(super) struct Tiles {
    /// The most that one has.
    pub rows: usize,
    pub count: usize,
    /// What dispatch has written, if there are experts.
    pub list: Option<Address>,
    /// Whether they can be read before the earlier kernels have ended.
    pub are_ready: bool,
}

impl Tiles {
    /// Without experts.
    pub fn of_rows(matmul: &Matmul, rows: usize) -> Self {
        Self {
            rows,
            count: matmul.batches * matmul.x.rows.div_ceil(rows),
            list: None,
            are_ready: true,
        }
    }

    pub fn count_param(self, matmul: &Matmul) -> i32 {
        self.list.map_or(matmul.x.rows, |_| self.count) as i32
    }
}

impl Lowering<'_> {
    pub(super) fn matmul_shape(&self, matmul: &Matmul) -> String {
        let mut shape = format!("{} to {}", self.sized(matmul.x), matmul.out.width);
        let out = self.record.dtype(matmul.out);
        let quantized = self.record.weight_buffers[matmul.weight]
            .quantized
            .filter(|it| it.layout.is_some());
        let traits = [
            (out != self.record.dtype(matmul.x)).then(|| format!("{out} result")),
            (matmul.batches > 1).then(|| format!("{} batches", matmul.batches)),
            quantized.map(|it| format!("{} weights", it.scheme.format)),
            matmul.quantized.map(|_| "quantised input".into()),
            matmul.bias.map(|_| "bias".into()),
        ];
        shape.extend(traits.into_iter().flatten().map(|it| format!(", {it}")));
        shape
    }

    pub(super) fn bias(&self, matmul: &Matmul) -> Address {
        matmul
            .bias
            .map_or(0, |bias| self.addresses.weight_buffers[bias])
    }

    /// The constants of `epilogue.cuh`, and of `weights.cuh` or `tiles.cuh`.
    pub(super) fn with_epilogue(
        &self,
        source: Source,
        matmul: &Matmul,
        epilogue: Option<&Region>,
        lanes: usize,
    ) -> Source {
        let width = matmul.out.width / matmul.batches;
        let columns = epilogue.map_or(width, Region::width);
        let weights = &self.record.weight_buffers[matmul.weight];
        let (layout, row_bytes) = (weights.layout(), weights.pitch * weights.dtype.size());
        let source = match (weights.tiled(), weights.packed()) {
            (Some(tiled), _) => source
                .format(Some(tiled.format))
                .flag("HAS_ZERO_POINTS", tiled.format.has_zero_points)
                .int("BLOCK_COLUMNS", tiled.block_columns)
                .int("TILE_BYTES", tiled.tile_bytes()),
            (None, packed) => source
                .format(packed.map(|packed| packed.format))
                .int("ROW_BYTES", packed.map_or(row_bytes, |packed| packed.width))
                .long(
                    "BLOCK_SCALES_AT",
                    packed.map_or(0, |packed| packed.block_scales_at()),
                )
                .int("BLOCK_ROWS", packed.map_or(1, |packed| packed.block_rows))
                .int(
                    "SCALE_PITCH",
                    packed.map_or(0, |packed| packed.scale_pitch()),
                ),
        };
        let source = source
            .long(
                "MATRIX_BYTES",
                layout.map_or(width * row_bytes, Layout::bytes),
            )
            .long("ROW_SCALES_AT", layout.map_or(0, Layout::row_scales_at))
            .flag("HAS_BIAS", matmul.bias.is_some())
            .dtype("T", self.record.dtype(matmul.x))
            .dtype("Out", self.record.dtype(matmul.out))
            .int("COLUMNS", columns)
            .int("PARTS", width / columns);
        self.with_region(
            source,
            "Epilogue",
            epilogue,
            lanes,
            InputFrom::Matmul(matmul.out.buffer),
        )
    }

    /// Those, and the constants of `work.cuh`.
    pub(super) fn with_tiles(
        &self,
        source: Source,
        matmul: &Matmul,
        epilogue: Option<&Region>,
        tiles: Tiles,
        lanes: usize,
    ) -> Source {
        self.with_epilogue(source, matmul, epilogue, lanes)
            .int("SLOTS_PER_ROW", matmul.out.rows / matmul.x.rows)
            .int("BATCHES", tiles.list.map_or(matmul.batches, |_| 0))
            .flag("TILES_ARE_READY", tiles.are_ready)
    }

    /// Those, and the depth in elements.
    pub(super) fn with_matrices(
        &self,
        source: Source,
        matmul: &Matmul,
        epilogue: Option<&Region>,
        tiles: Tiles,
        lanes: usize,
    ) -> Source {
        self.with_tiles(source, matmul, epilogue, tiles, lanes)
            .int("DEPTH", self.record.weight_buffers[matmul.weight].pitch)
    }
}

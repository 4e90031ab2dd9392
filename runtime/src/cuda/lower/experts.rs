//! Routing, and products with one of many matrices or with a packed one.

use super::launch::KernelLaunch;
use super::product::{Staging, StreamedPicks};
use super::region::region_lanes;
use super::source::{Source, files};
use super::tactics::Tactic;
use super::target::Target;
use super::{Lowering, STATIC_SHARED_BYTES, THREADS, VECTOR_LANES, lanes};
use crate::core::{Format, Packed};
use crate::graph::ops::{ExpertProduct, Op, Product, Region, Routing};
use crate::graph::{Matrix, Record};

/// The slots in a tile of `few_rows.cu`, which reads an expert's weights again for each, and in one
/// of `grouped.cu`.
pub(crate) const FEW_ROWS: usize = Routing::LEAST_TILE;
pub(crate) const MANY_ROWS: usize = 128;
/// The weight rows that a block of `few_rows.cu` takes.
const WEIGHT_ROWS: usize = 16;
const LINE_BYTES: usize = 128;
/// The size of an `ExpertTile`.
const TILE_BYTES: usize = 16;
const MOST_STAGES: usize = 4;
/// Each of these reads its expert's weights for itself, and gets a share of the multiprocessors.
const MOST_STREAMED_SLOTS: usize = 16;

/// Whether a batched product is quicker on our kernel than on cuBLASLt, and can run there.
pub(crate) fn has_few_rows(Product { x, batches, .. }: &Product) -> bool {
    x.rows <= 4 * FEW_ROWS && x.is_aligned() && (x.width / batches).is_multiple_of(VECTOR_LANES)
}

/// Whether the slots are so few that each is a product of one token on the streaming kernel.
pub(crate) fn streams_picks(
    record: &Record,
    ExpertProduct { product, routing }: &ExpertProduct,
    target: Target,
) -> bool {
    let rarely_meet = routing.weights.rows == 1 || 4 * routing.slots() <= routing.experts;
    rarely_meet
        && routing.slots() <= MOST_STREAMED_SLOTS.min(target.multiprocessors)
        && Staging::of(&of_one_slot(product), &record.slabs[product.weight], target).is_some()
}

fn of_one_slot(product: &Product) -> Product {
    let [x, out] = [product.x, product.out].map(|rows| Matrix { rows: 1, ..rows });
    Product { x, out, ..*product }
}

impl Lowering<'_> {
    /// The rows in a tile.
    fn tile_rows(&self, are_few: bool) -> usize {
        match self.tactic {
            Tactic::Tiles(rows) => rows,
            _ if are_few => FEW_ROWS,
            _ => MANY_ROWS,
        }
    }

    /// The slots in a tile, and the most tiles that there can be.
    fn tiles(&self, routing: Routing) -> (usize, usize) {
        let rows = self.tile_rows(!routing.is_crowded());
        // No token picks an expert twice.
        let most_slots = routing.slots().min(routing.weights.rows * routing.held);
        (rows, most_slots.min(routing.held + most_slots / rows))
    }

    fn streams(&self, product: &ExpertProduct) -> bool {
        !matches!(self.tactic, Tactic::Tiles(_)) && streams_picks(self.record, product, self.target)
    }

    pub(super) fn dispatch(&self, gates: Matrix, routing: Routing) -> KernelLaunch {
        let (tile_rows, most_tiles) = self.tiles(routing);
        let needs_tiles =
            self.record.ops.iter().any(
                |op| matches!(op, Op::Experts(it) if it.routing == routing && !self.streams(it)),
            );
        let threads = if gates.rows <= THREADS / 32 {
            THREADS
        } else {
            1024
        };
        let source = Source::new("dispatch", files!["routing.cuh", "dispatch.cu"])
            .dtype("T", self.record.dtype(gates))
            .int("GATE_PITCH", gates.pitch)
            .int("EXPERTS", routing.experts)
            .int("PICKS", routing.weights.width)
            .int("FIRST_HELD", routing.first)
            .int("HELD", routing.held)
            .int("TILE_ROWS", tile_rows)
            .flag("NEEDS_TILES", needs_tiles);
        let arguments = [
            self.address(gates),
            self.step(self.shape.layout().live),
            self.shape.bucket.tokens as u64,
            gates.rows as u64,
            self.address(routing.weights),
            self.address(routing.order),
            most_tiles as u64,
            self.addresses.counters,
        ];
        KernelLaunch::new(
            source,
            gates.rows.div_ceil(threads / 32),
            threads,
            &arguments,
        )
    }

    /// Without experts, the tiles follow from the number of rows.
    pub(super) fn unrouted(&self, product: &Product, epilogue: Option<&Region>) -> KernelLaunch {
        let rows = product.x.rows;
        let mut launch = match self.tile_rows(has_few_rows(product) && product.coded.is_none()) {
            FEW_ROWS => self.few_rows(
                product,
                epilogue,
                product.batches * rows.div_ceil(FEW_ROWS),
                true,
            ),
            _ => self.grouped(product, epilogue, rows.div_ceil(MANY_ROWS)),
        };
        launch.source = launch.source.int("BATCHES", product.batches);
        launch
            .arguments
            .extend(self.arguments(product, [0, rows as u64], epilogue));
        launch
    }

    pub(super) fn experts(
        &self,
        routed @ ExpertProduct { product, routing }: &ExpertProduct,
        epilogue: Option<&Region>,
        follows_experts: bool,
    ) -> KernelLaunch {
        let (tile_rows, count) = self.tiles(*routing);
        if self.streams(routed) {
            let slots = routing.slots();
            let skipped = count * TILE_BYTES + slots * size_of::<u32>();
            let picks = StreamedPicks {
                address: self.address(routing.order) + skipped as u64,
                slots,
                slots_per_row: slots / product.x.rows,
                are_ready: follows_experts,
            };
            return self.stream(None, &of_one_slot(product), epilogue, Some(picks));
        }
        let mut launch = match tile_rows {
            FEW_ROWS if product.coded.is_none() => {
                self.few_rows(product, epilogue, count, follows_experts)
            }
            _ => self.grouped(product, epilogue, count),
        };
        launch.source = launch.source.int("BATCHES", 0);
        launch.arguments.extend(self.arguments(
            product,
            [self.address(routing.order), count as u64],
            epilogue,
        ));
        launch
    }

    fn few_rows(
        &self,
        product: &Product,
        epilogue: Option<&Region>,
        tiles: usize,
        tiles_are_ready: bool,
    ) -> KernelLaunch {
        let files = files![
            "tensor_cores.cuh",
            "weights.cuh",
            "routing.cuh",
            "epilogue.cuh",
            "few_rows.cu"
        ];
        let source = self
            .with_matrices(Source::new("few_rows", files), product, epilogue, 1)
            .int("X_PITCH", product.x.pitch)
            .flag("TILES_ARE_READY", tiles_are_ready);
        let slab = &self.record.slabs[product.weight];
        let bytes = slab
            .packed()
            .map_or(slab.pitch * slab.dtype.size(), Packed::row_bytes);
        // A warp takes at least two cache lines of each row.
        let threads = (32 * bytes.div_ceil(2 * LINE_BYTES)).min(THREADS);
        let blocks = tiles * (product.out.width / product.batches).div_ceil(WEIGHT_ROWS);
        KernelLaunch::new(source, blocks, threads, &[self.address(product.x)])
    }

    fn grouped(&self, product: &Product, epilogue: Option<&Region>, tiles: usize) -> KernelLaunch {
        let (dtype, coded) = (
            self.record.dtype(product.x),
            product.coded.map(|coded| coded.packed),
        );
        let wgmma = self.target.has_wgmma_for(dtype);
        let has_fp8 = coded.is_some_and(|packed| packed.format != Format::Nvfp4);
        // The width of a tile, and the bytes that a stage has for each row.
        let (width, row_bytes, stage): (usize, usize, &[_]) = match (wgmma, has_fp8) {
            (true, true) => (
                128,
                LINE_BYTES + size_of::<f32>(),
                files!["hopper.cuh", "fp8_stage.cuh"],
            ),
            (true, false) => (256, LINE_BYTES, files!["hopper.cuh", "hopper_stage.cuh"]),
            (false, _) => (128, LINE_BYTES, files!["stage.cuh"]),
        };
        let source = Source::new("grouped", files!["tensor_cores.cuh", "weights.cuh"])
            .then(stage)
            .then(files![
                "loader.cuh",
                "routing.cuh",
                "epilogue.cuh",
                "grouped.cu"
            ]);
        let source = if wgmma && !has_fp8 {
            source.wgmma(dtype, width)
        } else {
            source
        };
        let stage_bytes = (MANY_ROWS + width) * row_bytes;
        let most = match self.tactic {
            Tactic::Stages(stages) => stages,
            _ => MOST_STAGES,
        };
        let stages = ((self.target.shared_bytes - STATIC_SHARED_BYTES) / stage_bytes).min(most);
        let sums_bytes = MANY_ROWS * (width + 8) * size_of::<f32>();
        let lanes = epilogue.map_or(lanes([product.out.width]), region_lanes);
        let source = self
            .with_matrices(source, product, epilogue, lanes)
            .flag("X_IS_CODED", coded.is_some())
            .int(
                "X_ROW_BYTES",
                coded.map_or(product.x.pitch * dtype.size(), Packed::row_bytes),
            )
            .int(
                "X_SCALE_PITCH",
                coded
                    .filter(|packed| !packed.by_block)
                    .map_or(size_of::<f32>(), Packed::scale_pitch),
            )
            .int("TILE_ROWS", MANY_ROWS)
            .int("TILE_WIDTH", width)
            .int("STAGES", stages)
            .int("LANES", lanes);
        let blocks = tiles * product.out.width.div_ceil(width);
        let x = product
            .coded
            .map_or([self.address(product.x), 0, 0, 0], |coded| {
                self.coded(coded)
            });
        let mut launch = KernelLaunch::new(source, blocks, THREADS, &[]);
        launch.arguments.push(x.to_vec());
        launch.with_shared(sums_bytes.max(stages * stage_bytes))
    }

    fn with_matrices(
        &self,
        source: Source,
        product: &Product,
        epilogue: Option<&Region>,
        lanes: usize,
    ) -> Source {
        self.with_epilogue(source, product, epilogue, lanes)
            .int("DEPTH", self.record.slabs[product.weight].pitch)
            .int("SLOTS_PER_ROW", product.out.rows / product.x.rows)
    }

    /// Those after `x`.
    fn arguments(
        &self,
        product: &Product,
        tiles: [u64; 2],
        epilogue: Option<&Region>,
    ) -> Vec<Vec<u64>> {
        let matrices = [
            self.addresses.slabs[product.weight],
            product.bias.map_or(0, |bias| self.addresses.slabs[bias]),
            self.address(product.out),
        ];
        let words = matrices.into_iter().chain(tiles).map(|word| vec![word]);
        words.chain([self.operands(epilogue)]).collect()
    }
}

//! Products of a batch or a prompt on Hopper's copy engine, with their epilogues.

use std::fmt;

use super::launch::{KernelLaunch, Launch};
use super::product::ATTENTION_BYTES;
use super::region::region_lanes;
use super::source::{Source, files};
use super::tactics::Tactic;
use super::target::Target;
use super::{Lowering, STATIC_SHARED_BYTES, TEAM_THREADS, VECTOR_LANES};
use crate::cuda::tensor_map::{Dimension, LINE, TensorMap};
use crate::graph::Record;
use crate::graph::ops::{Product, Region};

/// The rows of `x` that a team multiplies. Up to this many, the time goes into reading the weights.
pub(crate) const TEAM_ROWS: usize = 64;
/// The weight rows that are shuffled among themselves.
const RUN: usize = 32;
/// The widest tiles for one team and for two.
const STREAMED_WIDTH: usize = 128;
const WIDEST: usize = 256;
const MOST_SPLITS: usize = 4;
/// A shallower split costs more to add up than it saves.
const LEAST_SPLIT: usize = 1024;
const MOST_STAGES: usize = 16;
/// The share of the multiprocessors' time that whole tiles must fill to match cuBLASLt, which has
/// more shapes of tile.
const LEAST_FILL: f64 = 0.8;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Tiling {
    /// In weight rows.
    width: usize,
    /// Blocks that divide the depth of a tile.
    splits: usize,
    /// Blocks that fetch the same weights together.
    sharers: usize,
}

/// Whether `tiled.cu` can run the product, and finish it with the epilogue.
pub(crate) fn suits_tiles(
    record: &Record,
    product: &Product,
    epilogue: Option<&Region>,
    target: Target,
) -> bool {
    let columns = epilogue.map_or(product.out.width, Region::width);
    target.has_wgmma_for(record.dtype(product.x))
        && record.slabs[product.weight].packed().is_none()
        && product.batches == 1
        && product.x.is_aligned()
        && product.x.width > 0
        && columns.is_multiple_of(RUN)
        && product.out.width / columns * RUN <= STREAMED_WIDTH
        && epilogue.is_none_or(|region| region_lanes(region) == VECTOR_LANES)
}

impl Lowering<'_> {
    pub(super) fn tiled_or_library(
        &self,
        product: &Product,
        epilogue: Option<&Region>,
    ) -> Vec<Launch> {
        let tiling = match self.tactic {
            Tactic::Tiled(tiling) => Some(tiling),
            Tactic::Library(_) => None,
            _ => self.usual_tiling(product, epilogue),
        };
        match tiling {
            Some(tiling) => vec![Launch::Kernel(self.on_tiles(product, epilogue, tiling))],
            None => self.by_library(product, epilogue),
        }
    }

    /// `None` where cuBLASLt is likely to be quicker.
    pub(super) fn usual_tiling(
        &self,
        product: &Product,
        epilogue: Option<&Region>,
    ) -> Option<Tiling> {
        let tiling = self.tilings(product, epilogue)[0];
        if product.x.rows <= TEAM_ROWS {
            return Some(tiling);
        }
        let at_once = self.target.multiprocessors / tiling.sharers;
        let area = tiling.sharers * tile_rows(product) * tiling.width;
        let run = tiling.tiles(product).next_multiple_of(at_once) * area;
        // In a sustained run the library is a little quicker, unless we spare a launch.
        epilogue.filter(|region| self.record.gelu_of(product, region).is_none())?;
        (product.out.elements() as f64 >= LEAST_FILL * run as f64).then_some(tiling)
    }

    /// Those that are worth timing, the likeliest first.
    pub(super) fn tilings(&self, product: &Product, epilogue: Option<&Region>) -> Vec<Tiling> {
        let (rows, multiprocessors) = (product.x.rows, self.target.multiprocessors);
        let plain = |width| Tiling {
            width,
            splits: 1,
            sharers: 1,
        };
        if rows > TEAM_ROWS {
            let sharers = rows.div_ceil(tile_rows(product)).min(2);
            let mut all = vec![
                Tiling {
                    sharers,
                    ..plain(WIDEST)
                },
                plain(WIDEST),
                Tiling {
                    sharers,
                    ..plain(WIDEST / 2)
                },
            ];
            all.dedup();
            return all;
        }
        // Narrow tiles reach every multiprocessor. One that is narrower than `x` is tall would spend more on
        // fetching that than on its weights.
        let parts = product.out.width / epilogue.map_or(product.out.width, Region::width);
        let wanted = product
            .out
            .width
            .div_ceil(multiprocessors)
            .max(rows)
            .max(parts * RUN);
        let width = wanted.next_power_of_two().min(STREAMED_WIDTH);
        let split = |width| {
            let most =
                (multiprocessors / plain(width).tiles(product)).min(product.x.width / LEAST_SPLIT);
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

    fn on_tiles(
        &self,
        product: &Product,
        epilogue: Option<&Region>,
        tiling: Tiling,
    ) -> KernelLaunch {
        let Tiling {
            width,
            splits,
            sharers,
        } = tiling;
        let (rows, dtype) = (tile_rows(product), self.record.dtype(product.x));
        let teams = rows.div_ceil(TEAM_ROWS);
        // Beside one that streams, the next product and attention can already start.
        let (threads, room) = match teams {
            1 => (
                TEAM_THREADS + 32,
                (self.target.shared_bytes - ATTENTION_BYTES) / 2 - 1024,
            ),
            _ => (
                3 * TEAM_THREADS,
                self.target.shared_bytes - STATIC_SHARED_BYTES,
            ),
        };
        // A team reads 64 rows, even where `x` has fewer.
        let rows = rows.max(TEAM_ROWS.saturating_sub(width));
        let strip_bytes = (rows + width) * LINE * dtype.size();
        // Memory is quicker where each row is read two lines at a time.
        let lines = if teams == 1 && room >= 3 * 2 * strip_bytes {
            2
        } else {
            1
        };
        let stages = (room / (lines * strip_bytes)).min(MOST_STAGES);

        let files = files![
            "tensor_cores.cuh",
            "hopper.cuh",
            "cluster.cuh",
            "copy_engine.cuh",
            "epilogue.cuh",
            "tiled.cu"
        ];
        let source = self
            .with_epilogue(Source::new("tiled", files), product, epilogue, VECTOR_LANES)
            .wgmma(dtype, width)
            .int("DEPTH", product.x.width)
            .flag("HAS_BIAS", product.bias.is_some())
            .int("TEAMS", teams)
            .int("TILE_ROWS", rows)
            .int("TILE_WIDTH", width)
            .int("STAGES", stages)
            .int("LINES", lines)
            .int("SHARERS", sharers)
            .int("SPLITS", splits);
        let cluster = sharers * splits;
        let blocks = cluster
            * tiling
                .tiles(product)
                .min(self.target.multiprocessors / cluster);
        let bias = product.bias.map_or(0, |bias| self.addresses.slabs[bias]);
        let arguments = [bias, self.address(product.out), product.x.rows as u64];
        let mut launch = KernelLaunch::new(source, blocks, threads, &arguments);
        launch.arguments.push(self.operands(epilogue));
        let parts = product.out.width / epilogue.map_or(product.out.width, Region::width);
        KernelLaunch {
            maps: vec![
                self.map(product.x, rows),
                self.shuffled_weights(product, width / parts.max(sharers)),
            ],
            cluster,
            ..launch.with_shared(stages * lines * strip_bytes)
        }
    }

    /// Row `8 * lane + 2 * pair + next` of a run arrives as row `8 * pair + 2 * lane + next`.
    fn shuffled_weights(&self, product: &Product, box_rows: usize) -> TensorMap {
        let pitch = self.record.slabs[product.weight].pitch;
        let dimension = |size, rows, in_box| Dimension {
            size,
            stride: rows * pitch,
            in_box,
        };
        TensorMap {
            address: self.addresses.slabs[product.weight],
            width: product.x.width,
            dimensions: vec![
                dimension(2, 1, 2),
                dimension(4, 8, 4),
                dimension(4, 2, 4),
                dimension(product.out.width / RUN, RUN, box_rows / RUN),
            ],
        }
    }
}

fn tile_rows(product: &Product) -> usize {
    product.x.rows.next_power_of_two().clamp(8, 2 * TEAM_ROWS)
}

impl Tiling {
    /// Of a cluster each.
    fn tiles(self, product: &Product) -> usize {
        product.x.rows.div_ceil(self.sharers * tile_rows(product))
            * product.out.width.div_ceil(self.width)
    }
}

impl fmt::Display for Tiling {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "tiles {} wide", self.width)?;
        match (self.splits, self.sharers) {
            (1, 1) => Ok(()),
            (1, sharers) => write!(f, ", shared by {sharers}"),
            (splits, _) => write!(f, ", split {splits} ways"),
        }
    }
}

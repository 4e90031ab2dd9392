//! Products: our weight-streaming kernel for few tokens, cuBLASLt for the rest.

use std::ops::RangeInclusive;

use super::launch::{KernelLaunch, Launch};
use super::region::{Feed, region_lanes};
use super::source::{Source, files};
use super::tactics::Tactic;
use super::target::Target;
use super::{Lowering, STATIC_SHARED_BYTES, THREADS, lanes};
use crate::core::{Format, Packed};
use crate::cuda::blas::{Gemm, Rows, Scales};
use crate::cuda::driver::Address;
use crate::cuda::placement::feed;
use crate::graph::ops::{Product, Region};
use crate::graph::{Matrix, Slab};

/// The width of a tensor-core fragment.
pub(crate) const MOST_TOKENS: usize = 8;
const TILE_ROWS: usize = 16;
const LINE_BYTES: usize = 128;
const CHUNK_BYTES: usize = 16;
const WARPS: usize = THREADS / 32;
/// Copies in flight for each warp. Fewer leave memory idle, and more gain nothing.
const STAGES: RangeInclusive<usize> = 3..=6;
const PACKED_STAGES: RangeInclusive<usize> = 3..=4;
/// A product with a prologue waits longer than its ring takes to fill, so it fetches more into L2.
/// A small one would only hold up the kernels that it waits for.
const STEPS_IN_L2: usize = 3;
const LARGE_BYTES: usize = 20 << 20;
/// The shared memory that attention needs beside two products.
pub(crate) const ATTENTION_BYTES: usize = 19 << 10;

/// The list from which the streaming kernel reads each slot's expert.
#[derive(Clone, Copy)]
pub(crate) struct StreamedPicks {
    pub address: Address,
    pub slots: usize,
    pub slots_per_row: usize,
    /// Whether it was written before the launch ahead of this one started the next.
    pub are_ready: bool,
}

/// How the streaming kernel divides its shared memory.
#[derive(Clone, Copy)]
pub(crate) struct Staging {
    stages: usize,
    /// The tiles whose sums it keeps.
    round_tiles: usize,
}

impl Staging {
    /// `None` if the streaming kernel is not the one to use.
    ///
    /// It is quickest with two products on each multiprocessor: one that works, and the next, whose
    /// first copies keep memory busy whenever the earlier one waits.
    pub fn of(product: &Product, slab: &Slab, target: Target) -> Option<Self> {
        let x = product.x;
        if x.rows > MOST_TOKENS || product.coded.is_some() {
            return None;
        }
        // A thread finishes one element of a round.
        let rounds = 2..=THREADS / TILE_ROWS / x.rows.max(1);
        let depths = slab.packed().map_or(STAGES, |_| PACKED_STAGES);
        let choices = depths.rev().flat_map(|stages| {
            (rounds.clone().rev()).map(move |round_tiles| Self {
                stages,
                round_tiles,
            })
        });
        let largest = |room| choices.clone().find(|choice| choice.bytes(x, slab) <= room);
        largest((target.shared_bytes - ATTENTION_BYTES) / 2)
            .or_else(|| largest(target.shared_bytes - STATIC_SHARED_BYTES))
    }

    pub(super) fn fewer_stages(self) -> Option<usize> {
        Some(self.stages - 1).filter(|stages| STAGES.contains(stages))
    }

    fn bytes(self, x: Matrix, slab: &Slab) -> usize {
        let has_block_scales = slab.packed().is_some_and(|packed| packed.scale_pitch() > 0);
        let row = LINE_BYTES + if has_block_scales { CHUNK_BYTES } else { 0 };
        let sums = self.round_tiles * WARPS * TILE_ROWS * size_of::<f32>();
        self.stages * WARPS * TILE_ROWS * row + x.rows * (staged_pitch(x, slab) + sums)
    }
}

/// Whether cuBLASLt can multiply by packed weights.
pub(crate) fn suits_scaled_gemm(product: &Product, weights: Packed, target: Target) -> bool {
    let block = weights.format.block();
    let has_its_scales = match weights.format {
        Format::Fp8 => true,
        Format::Fp8Blocks => weights.block_rows == block && weights.width.is_multiple_of(block),
        Format::Nvfp4 => false,
    };
    let is_aligned = weights.rows.is_multiple_of(16) && product.x.rows.is_multiple_of(4);
    target.has_scaled_gemm && product.coded.is_some() && has_its_scales && is_aligned
}

/// Bytes from one token to the next in shared memory: whole steps, and a gap against bank conflicts.
fn staged_pitch(x: Matrix, slab: &Slab) -> usize {
    let (expansion, gap) = match slab.packed() {
        Some(packed) => (
            packed.format.codes_per_byte() * slab.dtype.size(),
            CHUNK_BYTES,
        ),
        None => (1, LINE_BYTES / 2),
    };
    (x.width * slab.dtype.size()).next_multiple_of(WARPS * LINE_BYTES * expansion) + gap
}

impl Lowering<'_> {
    pub(super) fn stream(
        &self,
        prologue: Option<&Region>,
        product: &Product,
        epilogue: Option<&Region>,
        picks: Option<StreamedPicks>,
    ) -> KernelLaunch {
        let Gemm {
            x,
            weight,
            bias,
            out,
            ..
        } = self.gemm(product);
        let slab = &self.record.slabs[product.weight];
        let mut staging = Staging::of(product, slab, self.target).expect("placement has checked");
        if let Tactic::Stages(stages) = self.tactic {
            staging.stages = stages;
        }
        // Even a block with no columns keeps its place, or the next product's would land unevenly.
        let blocks = self.target.multiprocessors;
        let source = Source::new(
            "product",
            files![
                "tensor_cores.cuh",
                "weights.cuh",
                "routing.cuh",
                "epilogue.cuh",
                "product.cu"
            ],
        );
        let looks_ahead = prologue.is_some() && slab.bytes() >= LARGE_BYTES;
        let source = self
            .with_epilogue(source, product, epilogue, 1)
            .int("STEPS_IN_L2", if looks_ahead { STEPS_IN_L2 } else { 0 })
            .int("STAGES", staging.stages)
            .int("ROUND_TILES", staging.round_tiles)
            .int("TOKENS", x.rows)
            .int("DEPTH", x.width)
            .int("X_PITCH", x.pitch)
            .int("X_LANES", lanes([product.x.offset, x.width, x.pitch]))
            .int(
                "STAGED_PITCH",
                staged_pitch(product.x, slab) / x.dtype.size(),
            )
            .int("BLOCKS", blocks)
            .int("SLOTS", picks.map_or(0, |picks| picks.slots))
            .int(
                "SLOTS_PER_ROW",
                picks.map_or(1, |picks| picks.slots_per_row),
            )
            .flag(
                "PICKS_ARE_READY",
                picks.is_some_and(|picks| picks.are_ready),
            )
            .int(
                "FEED",
                prologue
                    .and_then(|region| feed(region, product.x))
                    .unwrap_or(0),
            )
            .line(self.describe_any(
                "Prologue",
                prologue,
                prologue.map_or(1, region_lanes),
                Feed::Memory,
            ));
        let arguments = [
            x.address,
            weight.address,
            bias.unwrap_or(0),
            out.address,
            picks.map_or(0, |picks| picks.address),
        ];
        let mut launch = KernelLaunch::new(source, blocks, THREADS, &arguments);
        launch
            .arguments
            .extend([prologue, epilogue].map(|region| self.operands(region)));
        let mut launch = launch.with_shared(staging.bytes(product.x, slab));
        // With room for three, some multiprocessors would get two blocks of one product.
        launch.shared_bytes = launch.shared_bytes.max(self.target.shared_bytes / 3 + 1024);
        launch
    }

    /// The constants of `weights.cuh` and `epilogue.cuh`.
    pub(super) fn with_epilogue(
        &self,
        source: Source,
        product: &Product,
        epilogue: Option<&Region>,
        lanes: usize,
    ) -> Source {
        let width = product.out.width / product.batches;
        let columns = epilogue.map_or(width, Region::width);
        let slab = &self.record.slabs[product.weight];
        let (packed, row_bytes) = (slab.packed(), slab.pitch * slab.dtype.size());
        source
            .format(packed.map(|packed| packed.format))
            .int("ROW_BYTES", packed.map_or(row_bytes, Packed::row_bytes))
            .long(
                "MATRIX_BYTES",
                packed.map_or(width * row_bytes, Packed::bytes),
            )
            .long("BLOCK_SCALES_AT", packed.map_or(0, Packed::block_scales_at))
            .long("ROW_SCALES_AT", packed.map_or(0, Packed::row_scales_at))
            .int("BLOCK_ROWS", packed.map_or(1, |packed| packed.block_rows))
            .int("SCALE_PITCH", packed.map_or(0, Packed::scale_pitch))
            .dtype("T", self.record.dtype(product.x))
            .dtype("Out", self.record.dtype(product.out))
            .int("COLUMNS", columns)
            .int("PARTS", width / columns)
            .line(self.describe_any(
                "Epilogue",
                epilogue,
                lanes,
                Feed::Product(product.out.buffer),
            ))
    }

    pub(super) fn by_library(&self, product: &Product, epilogue: Option<&Region>) -> Vec<Launch> {
        if let Some(out) = epilogue.and_then(|region| self.record.gelu_of(product, region)) {
            let gemm = self.gemm(&Product { out, ..*product });
            return vec![Launch::Gemm(Gemm { gelu: true, ..gemm })];
        }
        let then = epilogue.map(|region| Launch::Kernel(self.region(region)));
        [Launch::Gemm(self.gemm(product))]
            .into_iter()
            .chain(then)
            .collect()
    }

    pub(super) fn gemm(&self, product: &Product) -> Gemm {
        let rows = |matrix: Matrix| {
            let Matrix {
                rows, width, pitch, ..
            } = matrix;
            Rows {
                address: self.address(matrix),
                dtype: self.record.dtype(matrix),
                rows,
                width: width / product.batches,
                pitch,
                batch_stride: width / product.batches,
            }
        };
        let slab = &self.record.slabs[product.weight];
        let (mut x, mut scales) = (rows(product.x), None);
        if let Some((coded, weights)) = product.coded.zip(slab.packed()) {
            let [codes, block_scales, row_scales, _] = self.coded(coded);
            let at = |offset: usize| self.addresses.slabs[product.weight] + offset as u64;
            (x.address, x.pitch) = (codes, coded.packed.row_bytes());
            scales = Some(match weights.format {
                Format::Fp8Blocks => Scales {
                    of_blocks: true,
                    weight: at(weights.block_scales_at()),
                    x: block_scales,
                },
                _ => Scales {
                    of_blocks: false,
                    weight: at(weights.row_scales_at()),
                    x: row_scales,
                },
            });
        }
        Gemm {
            x,
            scales,
            weight: Rows {
                address: self.addresses.slabs[product.weight],
                dtype: slab.dtype,
                rows: slab.rows() / product.batches,
                width: slab.width,
                pitch: slab.pitch,
                batch_stride: slab.rows() / product.batches * slab.pitch,
            },
            bias: product.bias.map(|bias| self.addresses.slabs[bias]),
            out: rows(product.out),
            batches: product.batches,
            gelu: false,
            algorithm: match self.tactic {
                Tactic::Library(algorithm) => algorithm,
                _ => 0,
            },
        }
    }
}

//! Our GEMV, which streams the weights for a few tokens.

use std::ops::RangeInclusive;

use super::epilogue_of;
use crate::core::{Layout, Tiled};
use crate::cuda::compile::{KernelLaunch, Source, TENSOR_CORES, files, params};
use crate::cuda::lower::{
    GEMV_TOKENS, Lowering, Matcher, STATIC_SHARED_BYTES, THREADS, Tactic, lanes,
};
use crate::cuda::ops::region::{
    EPILOGUE, InputFrom, Operands, prologue_output, reads_from, region_lanes,
};
use crate::cuda::sys::{Address, Gemm, Target};
use crate::graph::ops::{Matmul, Op, Region};
use crate::graph::{Matrix, WeightBuffer};

const TILE_ROWS: usize = 16;
const LINE_BYTES: usize = 128;
const CHUNK_BYTES: usize = 16;
const WARPS: usize = THREADS / 32;
/// Copies in flight for each warp. Fewer leave memory idle, and more gain nothing.
const STAGES: RangeInclusive<usize> = 3..=6;
const MOST_FP8_STAGES: usize = 4;
/// A matmul with a prologue waits longer than its ring takes to fill, so it fetches more into L2.
/// A small one would only hold up the kernels that it waits for.
const STEPS_IN_L2: usize = 3;
const LARGE_BYTES: usize = 20 << 20;
/// The shared memory that attention needs beside the matmuls.
pub(crate) const ATTENTION_BYTES: usize = 19 << 10;

params! {
    struct GemvParams {
        x: *const T,
        weight: *const u8,
        bias: *const T,
        out: *mut Out,
        picks: *const i32,
        prologue: Operands<Prologue>,
        epilogue: Operands<Epilogue>,
    }
}

/// A matmul of few tokens, with the regions that its kernel runs before and after it.
#[derive(Clone, Copy)]
pub(crate) struct Gemv<'a> {
    pub prologue: Option<&'a Region>,
    pub matmul: &'a Matmul,
    pub epilogue: Option<&'a Region>,
}

impl<'a> Gemv<'a> {
    pub fn at_start_of(cx: &Matcher<'a>, ops: &'a [Op]) -> Option<Self> {
        let (prologue, matmul, next) = match ops {
            [Op::Fused(region), Op::Matmul(matmul), next @ ..] => {
                prologue_output(region, matmul.x)?;
                (Some(region), matmul, next)
            }
            [Op::Matmul(matmul), next @ ..] => (None, matmul, next),
            _ => return None,
        };
        Staging::of(matmul, &cx.record.weight_buffers[matmul.weight], cx.target)?;
        let epilogue = epilogue_of(cx, matmul, next)
            .filter(|region| !prologue.is_some_and(|first| reads_from(region, first)));
        (matmul.batches == 1).then_some(Self {
            prologue,
            matmul,
            epilogue,
        })
    }

    pub fn ops(self) -> usize {
        1 + self.prologue.iter().chain(&self.epilogue).count()
    }
}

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
pub(super) struct Staging {
    stages: usize,
    /// The tiles whose sums it keeps.
    round_tiles: usize,
}

impl Staging {
    /// `None` if the streaming kernel is not the one to use.
    ///
    /// It is quickest with two matmuls on each SM: one that works, and the next, whose
    /// first copies keep memory busy whenever the earlier one waits.
    pub fn of(matmul: &Matmul, weight_buffer: &WeightBuffer, target: Target) -> Option<Self> {
        let x = matmul.x;
        if x.rows > GEMV_TOKENS || matmul.quantized.is_some() {
            return None;
        }
        // A thread finishes one element of a round.
        let rounds = 2..=THREADS / TILE_ROWS / x.rows.max(1);
        let depths = weight_buffer
            .packed()
            .map_or(STAGES, |_| *STAGES.start()..=MOST_FP8_STAGES);
        let choices = depths.rev().flat_map(|stages| {
            (rounds.clone().rev()).map(move |round_tiles| Self {
                stages,
                round_tiles,
            })
        });
        let largest = |room| {
            choices
                .clone()
                .find(|choice| choice.bytes(x, weight_buffer) <= room)
        };
        largest((target.shared_bytes - ATTENTION_BYTES) / 2)
            .or_else(|| largest(target.shared_bytes - STATIC_SHARED_BYTES))
    }

    pub(super) fn fewer_stages(self) -> Option<usize> {
        Some(self.stages - 1).filter(|stages| STAGES.contains(stages))
    }

    fn bytes(self, x: Matrix, weight_buffer: &WeightBuffer) -> usize {
        let (warp_bytes, rows) = match weight_buffer.layout() {
            Some(Layout::Tiled(tiled)) => (2 * tiled.tile_bytes(), 2 * Tiled::ROWS),
            Some(Layout::Packed(packed)) if packed.scale_pitch() > 0 => {
                (TILE_ROWS * (LINE_BYTES + CHUNK_BYTES), TILE_ROWS)
            }
            _ => (TILE_ROWS * LINE_BYTES, TILE_ROWS),
        };
        let sums = self.round_tiles * WARPS * rows * size_of::<f32>();
        self.stages * WARPS * warp_bytes + x.rows * (staged_pitch(x, weight_buffer) + sums)
    }
}

/// Bytes from one token to the next in shared memory: whole steps, and a gap against bank conflicts.
fn staged_pitch(x: Matrix, weight_buffer: &WeightBuffer) -> usize {
    let size = weight_buffer.dtype.size();
    let (step, gap) = match weight_buffer.layout() {
        Some(Layout::Tiled(_)) => (Tiled::COLUMNS, CHUNK_BYTES),
        Some(Layout::Packed(_)) => (WARPS * LINE_BYTES, CHUNK_BYTES),
        None => (WARPS * LINE_BYTES / size, LINE_BYTES / 2),
    };
    x.width.next_multiple_of(step) * size + gap
}

impl Lowering<'_> {
    /// It `is_independent` if no kernel that may still run uses its buffers, other than to read its inputs.
    pub(crate) fn gemv(
        &self,
        Gemv {
            prologue,
            matmul,
            epilogue,
        }: Gemv,
        picks: Option<StreamedPicks>,
        is_independent: bool,
    ) -> KernelLaunch {
        let Gemm {
            x,
            weight,
            bias,
            out,
            ..
        } = self.gemm(matmul);
        let weight_buffer = &self.record.weight_buffers[matmul.weight];
        let mut staging = Staging::of(matmul, weight_buffer, self.target)
            .expect("it is chosen only where it fits");
        if let Tactic::Stages(stages) = self.tactic {
            staging.stages = stages;
        }
        // Even a block with no columns keeps its place, or the next matmul's would land unevenly.
        let blocks = self.target.multiprocessors;
        let stream: &[_] = match weight_buffer.tiled() {
            Some(_) => files!["tiles.cuh", "gemv_tiles.cuh"],
            None => files!["weights.cuh", "gemv_rows.cuh"],
        };
        let source = Source::new("gemv", files![TENSOR_CORES])
            .then(stream)
            .then(files!["routing.cuh", EPILOGUE, "gemv.cu"]);
        let looks_ahead = prologue.is_some() && weight_buffer.bytes() >= LARGE_BYTES;
        let source = self
            .with_epilogue(source, matmul, epilogue, 1)
            .int("STEPS_IN_L2", if looks_ahead { STEPS_IN_L2 } else { 0 })
            .int("STAGES", staging.stages)
            .int("ROUND_TILES", staging.round_tiles)
            .int("TOKENS", x.rows)
            .int("DEPTH", x.width)
            .int("X_PITCH", x.pitch)
            .int("X_LANES", lanes([matmul.x.offset, x.width, x.pitch]))
            .int(
                "STAGED_PITCH",
                staged_pitch(matmul.x, weight_buffer) / x.dtype.size(),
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
            .flag("IS_INDEPENDENT", is_independent)
            .int(
                "FEED",
                prologue
                    .and_then(|region| prologue_output(region, matmul.x))
                    .unwrap_or(0),
            );
        let source = self.with_region(
            source,
            "Prologue",
            prologue,
            prologue.map_or(1, region_lanes),
            InputFrom::Memory,
        );
        let params = GemvParams {
            x: x.address,
            weight: weight.address,
            bias: bias.unwrap_or(0),
            out: out.address,
            picks: picks.map_or(0, |picks| picks.address),
            prologue: self.operands(prologue),
            epilogue: self.operands(epilogue),
        };
        let mut launch = KernelLaunch::new(source, blocks, THREADS, params)
            .with_shared(staging.bytes(matmul.x, weight_buffer));
        // With room for three, some SMs would get two blocks of one matmul.
        launch.grid.shared_bytes = launch
            .grid
            .shared_bytes
            .max(self.target.shared_bytes / 3 + 1024);
        launch
    }
}

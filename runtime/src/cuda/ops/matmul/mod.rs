//! Chooses the kernel for a matmul, and the regions that are fused into it.

mod convolution;
mod cublas;
mod experts;
mod gemv;
mod grouped;
mod hopper_gemm;
mod mixed_gemm;
mod operands;

use self::cublas::has_library;
use self::gemv::Staging;
use self::grouped::{FEW_ROWS, MANY_ROWS, has_few_rows};
use self::hopper_gemm::suits_tiles;
use self::mixed_gemm::suits_strips;
use self::operands::Tiles;
use crate::core::Result;
use crate::cuda::compile::{File, files};
use crate::cuda::lower::{
    Fusion, Launch, Lower, Lowering, Matcher, Resource, Tactic, TuningCandidate, WARPGROUP_ROWS,
    fused,
};
use crate::cuda::ops::quantize::quantizes;
use crate::cuda::ops::region::PROLOGUE_TOKENS;
use crate::cuda::sys::MOST_ALGORITHMS;
use crate::graph::ops::{Matmul, Op, Region};

pub(crate) use self::convolution::fuse as fuse_convolution;
pub(crate) use self::experts::fuse as fuse_experts;
pub(crate) use self::gemv::Gemv;

pub(crate) const ROUTING: File = files!["routing.cuh"][0];
/// Where our own kernel is the default, the likeliest few of the others are enough to challenge it.
const CHALLENGERS: usize = 3;

struct FusedMatmul<'a> {
    matmul: &'a Matmul,
    kernel: Choice<'a>,
    epilogue: Option<&'a Region>,
}

#[derive(Clone, Copy)]
enum Choice<'a> {
    /// For few tokens.
    Gemv(Gemv<'a>),
    /// For few tokens and a matrix for each head.
    BatchedGemv,
    /// For a batch and a matrix for each head, on Hopper.
    BatchedHopper,
    /// For 4-bit weights.
    Mixed,
    /// For FP8 weights that suit no other kernel.
    Packed,
    /// For a batch or a prompt that `hopper_gemm.cu` can run.
    Hopper,
    /// cuBLASLt, with GELU as its epilogue.
    Gelu,
}

/// What it leaves runs on cuBLASLt.
pub(super) fn fuse<'a>(cx: &Matcher<'a>) -> Fusion<'a> {
    if let Some(gemv) = Gemv::at_start_of(cx, cx.ops) {
        let kernels = FusedMatmul {
            matmul: gemv.matmul,
            kernel: Choice::Gemv(gemv),
            epilogue: gemv.epilogue,
        };
        return fused(kernels, gemv.ops());
    }
    let [Op::Matmul(matmul), next @ ..] = cx.ops else {
        return None;
    };
    let choose = |kernel, epilogue: Option<&'a Region>| {
        fused(
            FusedMatmul {
                matmul,
                kernel,
                epilogue,
            },
            1 + epilogue.iter().len(),
        )
    };
    let (weights, epilogue) = (
        &cx.record.weight_buffers[matmul.weight],
        epilogue_of(cx, matmul, next),
    );
    if weights.tiled().is_some() {
        return choose(Choice::Mixed, epilogue);
    }
    let suits = |epilogue| suits_tiles(cx.record, matmul, epilogue, cx.target);
    if matmul.batches > 1 {
        return match matmul.x.rows {
            rows if rows > FEW_ROWS && rows <= WARPGROUP_ROWS && suits(None) => {
                choose(Choice::BatchedHopper, None)
            }
            _ => choose(Choice::BatchedGemv, None).filter(|_| has_few_rows(matmul)),
        };
    }
    let tiled_epilogue = epilogue
        .filter(|&region| suits(Some(region)) && !is_free_later(cx, matmul, region, &next[1..]));
    if suits(tiled_epilogue) {
        return choose(Choice::Hopper, tiled_epilogue);
    }
    if weights.packed().is_some() {
        return choose(Choice::Packed, epilogue)
            .filter(|_| !has_library(cx.record, matmul, cx.target));
    }
    let [Op::Fused(region), ..] = next else {
        return None;
    };
    cx.record.gelu_of(matmul, region)?;
    choose(Choice::Gelu, Some(region)).filter(|_| cx.has_one_reader(matmul.out))
}

fn epilogue_of<'a>(cx: &Matcher<'a>, matmul: &Matmul, next: &'a [Op]) -> Option<&'a Region> {
    let is_tiled = cx.record.weight_buffers[matmul.weight].tiled().is_some();
    cx.epilogue(matmul.out, next)
        .filter(|region| !is_tiled || suits_strips(matmul, region))
}

/// Whether the launch that quantises the region's result could run it with no more bytes to move. In an
/// epilogue it would hold up the tensor cores.
fn is_free_later(cx: &Matcher, matmul: &Matmul, region: &Region, later: &[Op]) -> bool {
    matmul.x.rows > WARPGROUP_ROWS
        && (region.width(), region.outputs.len()) == (matmul.out.width, 1)
        && quantizes(region, later).is_some_and(|op| cx.has_one_reader(op.x))
}

impl Lower for Matmul {
    fn lower(&self, cx: &Lowering) -> Result<Vec<Launch>> {
        Ok(match cx.tactic {
            Tactic::Tiles(_) => vec![Launch::Kernel(cx.unrouted(self, None))],
            _ => cx.by_library(self, None),
        })
    }

    fn candidate(&self, cx: &Lowering) -> Option<TuningCandidate> {
        let is_few = has_few_rows(self) && self.quantized.is_none();
        let others = other_algorithms().chain(is_few.then_some(Tactic::Tiles(FEW_ROWS)));
        Some(TuningCandidate::new(
            "matmul",
            cx.matmul_shape(self),
            others,
        ))
    }

    fn resource(&self) -> Resource {
        Resource::None
    }
}

impl Lower for FusedMatmul<'_> {
    fn lower(&self, cx: &Lowering) -> Result<Vec<Launch>> {
        let Self {
            matmul,
            kernel,
            epilogue,
        } = *self;
        Ok(match (kernel, cx.tactic) {
            (Choice::Gelu, _) | (_, Tactic::Library(_)) => cx.by_library(matmul, epilogue),
            (Choice::Gemv(gemv), _) => vec![Launch::Kernel(cx.gemv(gemv, None, false))],
            (Choice::BatchedGemv | Choice::Packed, _) => {
                vec![Launch::Kernel(cx.unrouted(matmul, epilogue))]
            }
            (Choice::BatchedHopper, _) => {
                let tiles = Tiles::of_rows(matmul, matmul.x.rows.next_power_of_two());
                vec![Launch::Kernel(cx.gathering_gemm(
                    matmul,
                    None,
                    tiles,
                    tiles.count,
                ))]
            }
            (Choice::Mixed, _) => vec![Launch::Kernel(cx.unrouted_mixed_gemm(matmul, epilogue))],
            (Choice::Hopper, _) => cx.tiled_or_library(matmul, epilogue),
        })
    }

    fn candidate(&self, cx: &Lowering) -> Option<TuningCandidate> {
        let Self {
            matmul,
            kernel,
            epilogue,
        } = *self;
        let has_library = has_library(cx.record, matmul, cx.target);
        let challengers = (0..CHALLENGERS)
            .map(Tactic::Library)
            .filter(|_| has_library);
        let others: Vec<Tactic> = match kernel {
            Choice::Gemv(_) => {
                let weights = &cx.record.weight_buffers[matmul.weight];
                let fewer = Staging::of(matmul, weights, cx.target)?.fewer_stages();
                let is_open = matmul.x.rows > PROLOGUE_TOKENS;
                fewer
                    .map(Tactic::Stages)
                    .into_iter()
                    .chain(challengers.filter(|_| is_open))
                    .collect()
            }
            Choice::BatchedGemv | Choice::BatchedHopper => challengers.collect(),
            Choice::Mixed => {
                let tilings = cx.mixed_tilings(matmul, None).into_iter();
                tilings
                    .skip(1)
                    .take(CHALLENGERS)
                    .map(Tactic::Mixed)
                    .collect()
            }
            Choice::Packed => {
                let may_be_few = matmul.x.rows <= MANY_ROWS && matmul.x.is_aligned();
                cx.other_tiles(matmul, has_few_rows(matmul), may_be_few)
            }
            Choice::Hopper => {
                let usual = cx.usual_tiling(matmul, epilogue);
                let tilings = cx.tilings(matmul, epilogue).into_iter();
                let own = tilings.filter(|&it| Some(it) != usual).map(Tactic::Tiled);
                match usual {
                    Some(_) => own.chain(challengers).collect(),
                    None => own.chain(other_algorithms()).collect(),
                }
            }
            Choice::Gelu => other_algorithms().collect(),
        };
        let mut shape = cx.matmul_shape(matmul);
        shape.extend(
            matches!(kernel, Choice::Gemv(it) if it.prologue.is_some()).then_some(", prologue"),
        );
        shape.extend(epilogue.map(|_| match kernel {
            Choice::Gelu => ", gelu",
            _ => ", epilogue",
        }));
        Some(TuningCandidate::new("matmul", shape, others))
    }

    fn resource(&self) -> Resource {
        Resource::None
    }
}

/// Where cuBLASLt's first is the default.
fn other_algorithms() -> impl Iterator<Item = Tactic> {
    (1..MOST_ALGORITHMS).map(Tactic::Library)
}

//! Chooses the kernel for a matmul, and the regions that are fused into it.

mod cublas;
mod gemv;
mod grouped;
mod hopper_gemm;

use self::cublas::suits_scaled_gemm;
use self::grouped::has_few_rows;
use self::hopper_gemm::suits_tiles;
use crate::core::{Packed, Result};
use crate::cuda::compile::{File, Source, files};
use crate::cuda::lower::{
    Fusion, Launch, Lower, Lowering, Matcher, Resource, Tactic, TuningCandidate, fused,
};
use crate::cuda::ops::region::{InputFrom, PROLOGUE_TOKENS, prologue_output, reads_from};
use crate::cuda::sys::{Address, MOST_ALGORITHMS};
use crate::graph::ops::{Matmul, Op, Region};

pub(crate) use self::gemv::{Staging, StreamedPicks};
pub(crate) use self::grouped::{FEW_ROWS, MANY_ROWS, Tiles};

pub(crate) const ROUTING: File = files!["routing.cuh"][0];
/// Where our own kernel is the default, the library's first suggestions are enough to challenge it.
const CHALLENGERS: usize = 3;

struct FusedMatmul<'a> {
    matmul: &'a Matmul,
    kernel: Choice<'a>,
    epilogue: Option<&'a Region>,
}

#[derive(Clone, Copy)]
enum Choice<'a> {
    /// For few tokens, with any prologue.
    Gemv(Option<&'a Region>),
    /// For few tokens and a matrix for each head.
    BatchedGemv,
    /// For packed weights that suit neither the GEMV nor cuBLASLt.
    Packed,
    /// For a batch or a prompt that `hopper_gemm.cu` can run.
    Hopper,
    /// cuBLASLt, with GELU as its epilogue.
    Gelu,
}

/// What it leaves runs on cuBLASLt.
pub(super) fn fuse<'a>(cx: &Matcher<'a>) -> Fusion<'a> {
    let (prologue, matmul, next) = match cx.ops {
        [Op::Fused(region), Op::Matmul(matmul), next @ ..] => {
            prologue_output(region, matmul.x)?;
            (Some(region), matmul, next)
        }
        [Op::Matmul(matmul), next @ ..] => (None, matmul, next),
        _ => return None,
    };
    let choose = |kernel, epilogue: Option<&'a Region>| {
        fused(
            FusedMatmul {
                matmul,
                kernel,
                epilogue,
            },
            1 + prologue.iter().chain(&epilogue).count(),
        )
    };
    let (weights, epilogue) = (
        &cx.record.weight_buffers[matmul.weight],
        cx.epilogue(matmul.out, next),
    );
    if matmul.batches == 1 && Staging::of(matmul, weights, cx.target).is_some() {
        let epilogue =
            epilogue.filter(|region| !prologue.is_some_and(|first| reads_from(region, first)));
        return choose(Choice::Gemv(prologue), epilogue);
    }
    if prologue.is_some() {
        return None;
    }
    if matmul.batches > 1 && has_few_rows(matmul) {
        return choose(Choice::BatchedGemv, None);
    }
    let has_library = weights
        .packed()
        .is_none_or(|packed| suits_scaled_gemm(matmul, packed, cx.target));
    let suits = |epilogue| has_library && suits_tiles(cx.record, matmul, epilogue, cx.target);
    let tiled_epilogue = epilogue.filter(|&region| suits(Some(region)));
    if suits(tiled_epilogue) {
        return choose(Choice::Hopper, tiled_epilogue);
    }
    if weights.packed().is_some() {
        return choose(Choice::Packed, epilogue).filter(|_| !has_library);
    }
    let [Op::Fused(region), ..] = next else {
        return None;
    };
    cx.record.gelu_of(matmul, region)?;
    choose(Choice::Gelu, Some(region)).filter(|_| cx.has_one_reader(matmul.out))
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
            (Choice::Gemv(prologue), _) => {
                vec![Launch::Kernel(cx.gemv(prologue, matmul, epilogue, None))]
            }
            (Choice::BatchedGemv | Choice::Packed, _) => {
                vec![Launch::Kernel(cx.unrouted(matmul, epilogue))]
            }
            (Choice::Hopper, _) => cx.tiled_or_library(matmul, epilogue),
        })
    }

    fn candidate(&self, cx: &Lowering) -> Option<TuningCandidate> {
        let Self {
            matmul,
            kernel,
            epilogue,
        } = *self;
        let challengers = (0..CHALLENGERS).map(Tactic::Library);
        let others: Vec<Tactic> = match kernel {
            Choice::Gemv(_) => {
                let weights = &cx.record.weight_buffers[matmul.weight];
                let fewer = Staging::of(matmul, weights, cx.target)?.fewer_stages();
                let is_open = matmul.x.rows > PROLOGUE_TOKENS && weights.packed().is_none();
                fewer
                    .map(Tactic::Stages)
                    .into_iter()
                    .chain(challengers.filter(|_| is_open))
                    .collect()
            }
            Choice::BatchedGemv => challengers.collect(),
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
        shape.extend(matches!(kernel, Choice::Gemv(Some(_))).then_some(", prologue"));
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

impl Lowering<'_> {
    pub fn matmul_shape(&self, matmul: &Matmul) -> String {
        let mut shape = format!("{} to {}", self.sized(matmul.x), matmul.out.width);
        let out = self.record.dtype(matmul.out);
        let packed = self.record.weight_buffers[matmul.weight].packed();
        let traits = [
            (out != self.record.dtype(matmul.x)).then(|| format!("{out} result")),
            (matmul.batches > 1).then(|| format!("{} batches", matmul.batches)),
            packed.map(|packed| format!("{} weights", packed.format)),
            matmul.quantized.map(|_| "quantised input".into()),
            matmul.bias.map(|_| "bias".into()),
        ];
        shape.extend(traits.into_iter().flatten().map(|it| format!(", {it}")));
        shape
    }

    fn bias(&self, matmul: &Matmul) -> Address {
        matmul
            .bias
            .map_or(0, |bias| self.addresses.weight_buffers[bias])
    }

    /// The constants of `weights.cuh` and `epilogue.cuh`.
    fn with_epilogue(
        &self,
        source: Source,
        matmul: &Matmul,
        epilogue: Option<&Region>,
        lanes: usize,
    ) -> Source {
        let width = matmul.out.width / matmul.batches;
        let columns = epilogue.map_or(width, Region::width);
        let weight_buffer = &self.record.weight_buffers[matmul.weight];
        let (packed, row_bytes) = (
            weight_buffer.packed(),
            weight_buffer.pitch * weight_buffer.dtype.size(),
        );
        let source = source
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
}

//! 2-D convolution as an implicit GEMM, with the upsampling before it and the region after it.

use super::Tiles;
use super::grouped::{LINE_BYTES, MANY_ROWS};
use crate::core::Result;
use crate::cuda::compile::{
    HOPPER, KernelLaunch, Source, TENSOR_CORES, cuda_struct, files, params,
};
use crate::cuda::lower::{
    Fusion, Launch, Lower, Lowering, Matcher, Resource, THREADS, TuningCandidate, fused, lanes,
};
use crate::cuda::ops::region::{EPILOGUE, Operands, region_lanes};
use crate::graph::BufferId;
use crate::graph::ops::{Convolution, Op, Region, Upsample};

/// The weight rows that a block's threads copy at once.
const LEAST_WIDTH: usize = THREADS / 8;

cuda_struct! {
    /// Its sizes are those after any upsampling.
    struct Pixels {
        values: *const T,
        rows: i32,
        columns: i32,
    }
}

params! {
    struct ConvolutionParams {
        x: Pixels,
        weight: *const u8,
        bias: *const T,
        out: *mut Out,
        tiles: *const ExpertTile,
        count: i32,
        epilogue: Operands<Epilogue>,
    }
}

struct FusedConvolution<'a> {
    upsample: Option<&'a Upsample>,
    op: &'a Convolution,
    epilogue: Option<&'a Region>,
}

pub(crate) fn fuse<'a>(cx: &Matcher<'a>) -> Fusion<'a> {
    let (upsample, op, next) = match cx.ops {
        [Op::Upsample(up), Op::Convolution(op), next @ ..]
            if up.out == op.matmul.x && cx.has_one_reader(up.out) =>
        {
            (Some(up), op, next)
        }
        [Op::Convolution(op), next @ ..] => (None, op, next),
        _ => return None,
    };
    let epilogue = cx
        .epilogue(op.matmul.out, next)
        .filter(|region| region.width() == op.matmul.out.width);
    fused(
        FusedConvolution {
            upsample,
            op,
            epilogue,
        },
        1 + upsample.iter().len() + epilogue.iter().len(),
    )
}

impl Lower for Convolution {
    fn lower(&self, cx: &Lowering) -> Result<Vec<Launch>> {
        FusedConvolution {
            upsample: None,
            op: self,
            epilogue: None,
        }
        .lower(cx)
    }

    fn candidate(&self, _: &Lowering) -> Option<TuningCandidate> {
        None
    }

    fn resource(&self) -> Resource {
        Resource::None
    }
}

impl Lower for FusedConvolution<'_> {
    fn lower(&self, cx: &Lowering) -> Result<Vec<Launch>> {
        let (matmul, columns, epilogue) = (&self.op.matmul, self.op.columns, self.epilogue);
        let (x, [height_factor, width_factor]) = self
            .upsample
            .map_or((matmul.x, [1; 2]), |it| (it.x, it.factors));
        let (dtype, out) = (cx.record.dtype(x), matmul.out);
        let wgmma = cx.target.has_wgmma_for(dtype);
        let width = out
            .width
            .next_power_of_two()
            .clamp(LEAST_WIDTH, if wgmma { 256 } else { 128 });
        let source = Source::new("grouped_gemm", files![TENSOR_CORES, "weights.cuh"]);
        let source = match wgmma {
            true => source
                .then(files![HOPPER, "hopper_stage.cuh"])
                .wgmma(dtype, width),
            false => source.then(files!["stage.cuh"]),
        };
        let source = source.then(files![
            "window_loader.cuh",
            "routing.cuh",
            EPILOGUE,
            "grouped_gemm.cu"
        ]);
        let (tiles, lanes) = (
            Tiles::of_rows(matmul, MANY_ROWS),
            epilogue.map_or(lanes([out.width]), region_lanes),
        );
        let source = cx
            .with_tiles(source, matmul, epilogue, tiles, lanes)
            .declare::<Pixels>()
            .int("SIZE", self.op.size)
            .int("CHANNELS", x.width)
            .int("X_PITCH", x.pitch)
            .flag("IS_ALIGNED", x.is_aligned())
            .int("HEIGHT_FACTOR", height_factor)
            .int("WIDTH_FACTOR", width_factor)
            .int("LANES", lanes);
        let (source, shared_bytes) = cx.with_stages(source, width, LINE_BYTES);
        let params = ConvolutionParams {
            x: Pixels {
                values: cx.address(x),
                rows: (out.rows / columns) as i32,
                columns: columns as i32,
            },
            weight: cx.addresses.weight_buffers[matmul.weight],
            bias: cx.bias(matmul),
            out: cx.address(out),
            tiles: 0,
            count: out.rows as i32,
            epilogue: cx.operands(epilogue),
        };
        let launch = KernelLaunch::new(
            source,
            tiles.count * out.width.div_ceil(width),
            THREADS,
            params,
        );
        Ok(vec![Launch::Kernel(launch.with_shared(shared_bytes))])
    }

    fn candidate(&self, _: &Lowering) -> Option<TuningCandidate> {
        None
    }

    fn resource(&self) -> Resource {
        Resource::None
    }

    fn unstored(&self) -> Vec<BufferId> {
        let (upsampled, sums) = (
            self.upsample.map(|it| it.out),
            self.epilogue.map(|_| self.op.matmul.out),
        );
        upsampled
            .into_iter()
            .chain(sums)
            .map(|rows| rows.buffer)
            .collect()
    }
}

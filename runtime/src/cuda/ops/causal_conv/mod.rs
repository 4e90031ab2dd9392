//! Causal convolutions over any number of tokens, each with the maths that follows it.

use crate::core::Result;
use crate::cuda::compile::{File, KernelLaunch, Source, files, params};
use crate::cuda::lower::{
    Fusion, Launch, Lower, Lowering, Matcher, Resource, SequenceRows, TILE_ROWS, Tile,
    TuningCandidate, fused, lanes,
};
use crate::cuda::ops::region::{EPILOGUE, InputFrom, Operands, finishes, region_lanes};
use crate::graph::ops::{CausalConv1d, Op, Region};

pub(crate) const HISTORY: File = files!["history.cuh"][0];
/// The tokens that a thread of `causal_conv.cu` takes. No convolution has more taps.
const SEGMENT_ROWS: usize = 16;

/// With fewer channels, threads that each took a vector of them would leave the GPU nearly empty.
const LEAST_VECTOR_CHANNELS: usize = 1024;

const CONVOLVE_THREADS: usize = 128;

params! {
    struct ConvParams {
        x: *const T,
        weight: *const f32,
        bias: *const f32,
        history: *mut f32,
        out: *mut Out,
        tiles: *const Tile,
        sequences: *const SequenceRows,
        token_sequences: *const i32,
        epilogue: Operands<Epilogue>,
    }
}

#[derive(Clone, Copy)]
struct Convolution<'a> {
    op: &'a CausalConv1d,
    epilogue: Option<&'a Region>,
}

/// The parts of a joined convolution.
struct Convolutions<'a>(Vec<Convolution<'a>>);

/// A run of convolutions, and the regions right after it that each finish one of them.
pub(super) fn fuse<'a>(cx: &Matcher<'a>) -> Fusion<'a> {
    let mut parts: Vec<Convolution> = Vec::new();
    for op in cx.ops {
        match op {
            Op::CausalConv1d(op) => parts.push(Convolution { op, epilogue: None }),
            Op::Fused(region) => {
                let mut open = parts.iter_mut().filter(|part| part.epilogue.is_none());
                match open.find(|part| finishes_convolution(region, part.op, &cx.readers)) {
                    Some(part) => part.epilogue = Some(region),
                    None => break,
                }
            }
            _ => break,
        }
    }
    let len = parts
        .iter()
        .map(|part| 1 + part.epilogue.iter().len())
        .sum();
    fused(Convolutions(parts), len).filter(|_| len > 0)
}

/// Whether the region alone reads the convolution, element by element, and reads no other activation.
pub(super) fn finishes_convolution(
    region: &Region,
    convolution: &CausalConv1d,
    readers: &[usize],
) -> bool {
    let out = convolution.out;
    let mut buffers = region.inputs.iter().filter_map(|input| input.buffer());
    readers[out.buffer] == 1
        && region.width() == out.width
        && finishes(region, out)
        && buffers.all(|buffer| buffer == out.buffer)
}

impl Lower for CausalConv1d {
    fn lower(&self, cx: &Lowering) -> Result<Vec<Launch>> {
        Ok(vec![Launch::Kernel(cx.convolve(Convolution {
            op: self,
            epilogue: None,
        }))])
    }

    fn candidate(&self, _: &Lowering) -> Option<TuningCandidate> {
        None
    }

    fn resource(&self) -> Resource {
        Resource::None
    }
}

impl Lower for Convolutions<'_> {
    fn lower(&self, cx: &Lowering) -> Result<Vec<Launch>> {
        Ok(self
            .0
            .iter()
            .map(|&part| Launch::Kernel(cx.convolve(part)))
            .collect())
    }

    fn candidate(&self, _: &Lowering) -> Option<TuningCandidate> {
        None
    }

    fn resource(&self) -> Resource {
        Resource::None
    }
}

impl Lowering<'_> {
    fn convolve(&self, Convolution { op, epilogue }: Convolution) -> KernelLaunch {
        let CausalConv1d { x, out, taps, .. } = *op;
        let (tiles, at) = (self.shape.tiles(), self.shape.layout());
        let segments = if self.shape.decodes {
            1
        } else {
            TILE_ROWS / SEGMENT_ROWS
        };
        // A thread has a weight and an input for each tap of each lane.
        let lanes = match taps {
            ..=4 if x.width >= LEAST_VECTOR_CHANNELS => {
                lanes([x.offset, x.pitch, epilogue.map_or(x.width, region_lanes)])
            }
            _ => 1,
        };
        let feed = InputFrom::Matmul(out.buffer);
        let source = Source::new(
            "causal_conv",
            files!["history.cuh", EPILOGUE, "causal_conv.cu"],
        )
        .dtype("T", self.record.dtype(x))
        .dtype("Out", self.record.dtype(out))
        .int("COLUMNS", x.width)
        .int("PARTS", 1)
        .declare::<Tile>()
        .declare::<SequenceRows>()
        .int("LANES", lanes)
        .int("X_PITCH", x.pitch)
        .int("TAPS", taps)
        .int("SEGMENTS", segments)
        .int("SEGMENT_ROWS", SEGMENT_ROWS);
        let source = self.with_region(source, "Epilogue", epilogue, lanes, feed);
        let params = ConvParams {
            x: self.address(x),
            weight: self.addresses.weight_buffers[op.weight],
            bias: op
                .bias
                .map_or(0, |bias| self.addresses.weight_buffers[bias]),
            history: self.addresses.states[op.state],
            out: self.address(out),
            tiles: self.step(self.pages_of(None).tiles),
            sequences: self.step(at.chunks),
            token_sequences: self.step(at.token_chunks),
            epilogue: self.operands(epilogue),
        };
        KernelLaunch::new(source, tiles * segments, CONVOLVE_THREADS, params)
            .with_height((x.width / lanes).div_ceil(CONVOLVE_THREADS))
    }
}

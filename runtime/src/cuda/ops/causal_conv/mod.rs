//! Causal convolutions over any number of tokens, each with the maths that follows it.

use crate::core::Result;
use crate::cuda::compile::{File, KernelLaunch, Source, files, params};
use crate::cuda::lower::{
    Fusion, Launch, Lower, Lowering, Matcher, Resource, SequenceRows, TILE_ROWS, Tile,
    TuningCandidate, fused, lanes,
};
use crate::cuda::ops::region::{InputFrom, Operands, finishes, region_lanes};
use crate::cuda::sys::{Address, Argument};
use crate::graph::ops::{CausalConv1d, Op, Region};

pub(crate) const HISTORY: File = files!["history.cuh"][0];
/// The tokens that a thread of `causal_conv.cu` takes. No convolution has more taps.
const SEGMENT_ROWS: usize = 16;

/// With fewer channels, threads that each took a vector of them would leave the GPU nearly empty.
const LEAST_VECTOR_CHANNELS: usize = 1024;

const CONVOLVE_THREADS: usize = 128;
const MOST_PARTS: usize = 3;

params! {
    struct ConvParams {
        first: ConvolutionOf<Part0>,
        second: ConvolutionOf<Part1>,
        third: ConvolutionOf<Part2>,
        tiles: *const Tile,
        sequences: *const SequenceRows,
        token_sequences: *const i32,
    }
}

/// As in `causal_conv.cu`.
struct ConvolutionOf([Address; 5], Operands);

impl From<ConvolutionOf> for Argument {
    fn from(ConvolutionOf(addresses, epilogue): ConvolutionOf) -> Self {
        Self::Struct([&addresses[..], &epilogue.words()].concat())
    }
}

#[derive(Clone, Copy)]
struct Convolution<'a> {
    op: &'a CausalConv1d,
    epilogue: Option<&'a Region>,
}

/// The parts of a joined convolution.
struct Convolutions<'a>(Vec<Convolution<'a>>);

/// A run of independent convolutions, and the regions right after it that each finish one of them.
pub(super) fn fuse<'a>(cx: &Matcher<'a>) -> Fusion<'a> {
    let mut parts: Vec<Convolution> = Vec::new();
    for (at, op) in cx.ops.iter().enumerate() {
        let is_written = |buffer| cx.ops[..at].iter().any(|it| it.writes().contains(&buffer));
        match op {
            Op::CausalConv1d(op) if !is_written(op.x.buffer) => {
                parts.push(Convolution { op, epilogue: None })
            }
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
        Ok(vec![Launch::Kernel(cx.convolve(&[Convolution {
            op: self,
            epilogue: None,
        }]))])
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
            .chunks(MOST_PARTS)
            .map(|parts| Launch::Kernel(cx.convolve(parts)))
            .collect())
    }

    fn candidate(&self, _: &Lowering) -> Option<TuningCandidate> {
        None
    }

    fn resource(&self) -> Resource {
        Resource::None
    }
}

impl Convolution<'_> {
    /// A thread has a weight and an input for each tap of each lane.
    fn lanes(self) -> usize {
        let CausalConv1d { x, taps, .. } = *self.op;
        match taps {
            ..=4 if x.width >= LEAST_VECTOR_CHANNELS => lanes([
                x.offset,
                x.pitch,
                self.epilogue.map_or(x.width, region_lanes),
            ]),
            _ => 1,
        }
    }

    fn blocks(self) -> usize {
        (self.op.x.width / self.lanes()).div_ceil(CONVOLVE_THREADS)
    }
}

impl Lowering<'_> {
    fn convolve(&self, parts: &[Convolution]) -> KernelLaunch {
        let (tiles, at) = (self.shape.tiles(), self.shape.layout());
        let segments = if self.shape.decodes {
            1
        } else {
            TILE_ROWS / SEGMENT_ROWS
        };
        let mut source = Source::new("causal_conv", files!["history.cuh", "causal_conv.cu"])
            .declare::<Tile>()
            .declare::<SequenceRows>()
            .int("SEGMENTS", segments)
            .int("SEGMENT_ROWS", SEGMENT_ROWS);
        // A missing part is the first again, with no blocks.
        let all: [_; MOST_PARTS] =
            std::array::from_fn(|index| *parts.get(index).unwrap_or(&parts[0]));
        for (index, part) in all.into_iter().enumerate() {
            let (&CausalConv1d { x, out, taps, .. }, lanes) = (part.op, part.lanes());
            let feed = InputFrom::Matmul(out.buffer);
            source = self
                .with_region(source, &format!("Epilogue{index}"), part.epilogue, lanes, feed)
                .line(format_args!(
                    "struct Part{index} {{ using Input = {}; using Out = {}; using Epilogue = Epilogue{index}; \
                     static constexpr int COLUMNS = {}, X_PITCH = {}, TAPS = {taps}, LANES = {lanes}, BLOCKS = {}; }};",
                    self.record.dtype(x),
                    self.record.dtype(out),
                    x.width,
                    x.pitch,
                    parts.get(index).map_or(0, |part| part.blocks()),
                ));
        }
        let [first, second, third] = all.map(|Convolution { op, epilogue }| {
            let addresses = [
                self.address(op.x),
                self.addresses.weight_buffers[op.weight],
                op.bias
                    .map_or(0, |bias| self.addresses.weight_buffers[bias]),
                self.addresses.states[op.state],
                self.address(op.out),
            ];
            ConvolutionOf(addresses, self.operands(epilogue))
        });
        let params = ConvParams {
            first,
            second,
            third,
            tiles: self.step(self.pages_of(None).tiles),
            sequences: self.step(at.chunks),
            token_sequences: self.step(at.token_chunks),
        };
        KernelLaunch::new(source, tiles * segments, CONVOLVE_THREADS, params)
            .with_height(parts.iter().map(|part| part.blocks()).sum())
    }
}

//! Products: our weight-streaming kernel for few tokens, cuBLASLt for the rest.

use super::region::region_lanes;
use super::source::files;
use super::{KernelLaunch, Lowering, STATIC_SHARED_BYTES, Source, THREADS, Target, lanes};
use crate::Dtype;
use crate::cuda::blas::{Gemm, Rows};
use crate::cuda::knob;
use crate::cuda::placement::feed;
use crate::record::{Matrix, Product, Region};

/// The width of a tensor-core fragment.
const MOST_TOKENS: usize = 8;
const TILE_ROWS: usize = 16;
const LINE_BYTES: usize = 128;
/// Copies in flight for each warp. With this many, the next kernels still fit beside this one.
const STAGES: usize = 4;

fn warps() -> usize {
    knob("THREADS", THREADS) / 32
}

/// How deep the streaming kernel's rings are, if it is the kernel to use.
pub(in crate::cuda) fn stream_stages(x: Matrix, dtype: Dtype, target: Target) -> Option<usize> {
    let deepest = |budget| (knob("LEAST", 3)..=knob("STAGES", 6)).rev().find(|&stages| shared_bytes(x, dtype, stages) <= budget);
    deepest(knob("BUDGET", 104) << 10).or_else(|| deepest(knob("FULL", 1) * (target.shared_bytes - STATIC_SHARED_BYTES))).filter(|_| x.rows <= knob("STREAM", MOST_TOKENS))
}

/// Bytes from one token to the next in shared memory: whole steps, and half a line so that two
/// tokens are read without a bank conflict.
fn staged_pitch(x: Matrix, dtype: Dtype) -> usize {
    (x.width * dtype.size()).next_multiple_of(warps() * LINE_BYTES) + LINE_BYTES / 2
}

fn shared_bytes(x: Matrix, dtype: Dtype, stages: usize) -> usize {
    let sums = 2 * warps() * TILE_ROWS * size_of::<f32>();
    stages * warps() * TILE_ROWS * LINE_BYTES + x.rows * (staged_pitch(x, dtype) + sums)
}

impl Lowering<'_> {
    pub(super) fn stream(
        &self,
        prologue: Option<&Region>,
        product: &Product,
        epilogue: Option<&Region>,
    ) -> KernelLaunch {
        let Gemm {
            x,
            weight,
            bias,
            out,
        } = self.gemm(product);
        let stages = stream_stages(product.x, x.dtype, self.target).expect("placement has checked");
        let columns = epilogue.map_or(out.width, Region::width);
        let describe = |name: &str, region: Option<&Region>, lanes, product| match region {
            Some(region) => self.describe(name, region, lanes, product),
            None => format!("using {name} = NoRegion;"),
        };
        let source = Source::new("product", files!["tensor_cores.cuh", "product.cu"])
            .dtype("T", x.dtype)
            .dtype("Out", out.dtype)
            .int("STAGES", stages)
            .int("PREFETCH_STEPS", knob("PREFETCH", 0))
            .int("EVICT", knob("EVICT", 1))
            .int("TRIGGER", knob("TRIGGER", 0))
            .int("TOKENS", x.rows)
            .int("DEPTH", x.width)
            .int("WEIGHT_PITCH", weight.pitch)
            .int("X_PITCH", x.pitch)
            .int("X_LANES", lanes([product.x.offset, x.width, x.pitch]))
            .int(
                "STAGED_PITCH",
                staged_pitch(product.x, x.dtype) / x.dtype.size(),
            )
            .int("COLUMNS", columns)
            .int("PARTS", out.width / columns)
            .int(
                "FEED",
                prologue
                    .and_then(|region| feed(region, product.x))
                    .unwrap_or(0),
            )
            .line(describe(
                "Prologue",
                prologue,
                prologue.map_or(1, region_lanes),
                None,
            ))
            .line(describe("Epilogue", epilogue, 1, Some(product.out.buffer)));
        let blocks = columns.min(self.target.multiprocessors * knob("GRID", 1));
        let source = source.int("BLOCKS", blocks).int("A", knob("A", 0)).int("B", knob("B", 0));
        let arguments = [x.address, weight.address, bias.unwrap_or(0), out.address];
        let mut launch = KernelLaunch::new(source, blocks, warps() * 32, &arguments);
        launch
            .arguments
            .extend([prologue, epilogue].map(|region| self.operands(region)));
        let mut launch = launch.with_shared(shared_bytes(product.x, x.dtype, stages));
 launch.shared_bytes = launch.shared_bytes.max(knob("PAD", 77) << 10); launch
    }

    pub(super) fn gemm(&self, product: &Product) -> Gemm {
        let rows = |matrix: Matrix| {
            let Matrix {
                rows, width, pitch, ..
            } = matrix;
            Rows {
                address: self.address(matrix),
                dtype: self.dtype(matrix),
                rows,
                width,
                pitch,
            }
        };
        let slab = &self.record.slabs[product.weight];
        Gemm {
            x: rows(product.x),
            weight: Rows {
                address: self.addresses.slabs[product.weight],
                dtype: slab.dtype,
                rows: slab.rows(),
                width: slab.width,
                pitch: slab.pitch,
            },
            bias: product.bias.map(|bias| self.addresses.slabs[bias]),
            out: rows(product.out),
        }
    }
}

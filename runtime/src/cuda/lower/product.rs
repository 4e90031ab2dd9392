//! Products: our weight-streaming kernel for few tokens, cuBLASLt for the rest.

use std::ops::RangeInclusive;

use super::region::{Feed, region_lanes};
use super::source::files;
use super::{KernelLaunch, Lowering, STATIC_SHARED_BYTES, Source, THREADS, Target, lanes};
use crate::Dtype;
use crate::cuda::blas::{Gemm, Rows};
use crate::cuda::placement::feed;
use crate::record::{Matrix, Product, Region};

/// The width of a tensor-core fragment.
const MOST_TOKENS: usize = 8;
const TILE_ROWS: usize = 16;
const LINE_BYTES: usize = 128;
const WARPS: usize = THREADS / 32;
/// Copies in flight for each warp. Fewer leave memory idle, and more gain nothing.
const STAGES: RangeInclusive<usize> = 3..=6;
/// The shared memory that attention needs beside two products.
const ATTENTION_BYTES: usize = 19 << 10;

/// How deep the streaming kernel's rings are, if it is the kernel to use.
///
/// It is quickest with two products on each multiprocessor: one that works, and the next, whose
/// first copies keep memory busy whenever the earlier one waits.
pub(in crate::cuda) fn stream_stages(x: Matrix, dtype: Dtype, target: Target) -> Option<usize> {
    let deepest = |room| {
        STAGES
            .rev()
            .find(|&stages| shared_bytes(x, dtype, stages) <= room)
    };
    let (half, whole) = (
        (target.shared_bytes - ATTENTION_BYTES) / 2,
        target.shared_bytes - STATIC_SHARED_BYTES,
    );
    deepest(half)
        .or_else(|| deepest(whole))
        .filter(|_| x.rows <= MOST_TOKENS)
}

/// Bytes from one token to the next in shared memory: whole steps, and half a line so that two
/// tokens are read without a bank conflict.
fn staged_pitch(x: Matrix, dtype: Dtype) -> usize {
    (x.width * dtype.size()).next_multiple_of(WARPS * LINE_BYTES) + LINE_BYTES / 2
}

fn shared_bytes(x: Matrix, dtype: Dtype, stages: usize) -> usize {
    let sums = 2 * WARPS * TILE_ROWS * size_of::<f32>();
    stages * WARPS * TILE_ROWS * LINE_BYTES + x.rows * (staged_pitch(x, dtype) + sums)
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
            ..
        } = self.gemm(product);
        let stages = stream_stages(product.x, x.dtype, self.target).expect("placement has checked");
        let columns = epilogue.map_or(out.width, Region::width);
        let blocks = columns.min(self.target.multiprocessors);
        let source = Source::new(
            "product",
            files!["tensor_cores.cuh", "epilogue.cuh", "product.cu"],
        );
        let source = self
            .with_epilogue(source, product, epilogue, 1)
            .int("STAGES", stages)
            .int("TOKENS", x.rows)
            .int("DEPTH", x.width)
            .int("WEIGHT_PITCH", weight.pitch)
            .int("X_PITCH", x.pitch)
            .int("X_LANES", lanes([product.x.offset, x.width, x.pitch]))
            .int(
                "STAGED_PITCH",
                staged_pitch(product.x, x.dtype) / x.dtype.size(),
            )
            .int("BLOCKS", blocks)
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
        let arguments = [x.address, weight.address, bias.unwrap_or(0), out.address];
        let mut launch = KernelLaunch::new(source, blocks, THREADS, &arguments);
        launch
            .arguments
            .extend([prologue, epilogue].map(|region| self.operands(region)));
        let mut launch = launch.with_shared(shared_bytes(product.x, x.dtype, stages));
        // With room for three, some multiprocessors would get two blocks of one product.
        launch.shared_bytes = launch.shared_bytes.max(self.target.shared_bytes / 3 + 1024);
        launch
    }

    /// The constants of `epilogue.cuh`, and the type of the factors.
    pub(super) fn with_epilogue(
        &self,
        source: Source,
        product: &Product,
        epilogue: Option<&Region>,
        lanes: usize,
    ) -> Source {
        let width = product.out.width / product.batches;
        let columns = epilogue.map_or(width, Region::width);
        source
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
        Gemm {
            x: rows(product.x),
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
        }
    }
}

//! Reductions along each sample's tokens, with the region that gives their terms, and running sums.

use crate::core::Result;
use crate::cuda::compile::{KernelLaunch, Source, files, params};
use crate::cuda::lower::{
    COUNTERS, Fusion, Launch, Lower, Lowering, Matcher, Resource, THREADS, TuningCandidate, fused,
};
use crate::cuda::ops::attention::partial_results_bytes;
use crate::cuda::ops::region::{InputFrom, Operands, gives_rows, region_lanes};
use crate::cuda::sys::Address;
use crate::graph::BufferId;
use crate::graph::ops::{AlongTokens, Op, ReduceTokens, Region};

/// A warp reads neighbours, and the rest of a block takes other rows.
const MOST_VECTORS: usize = 32;
/// Enough loads under way to keep memory busy.
const BLOCKS_PER_SM: usize = 4;
const LEAST_ROWS_PER_THREAD: usize = 8;

params! {
    struct ReduceParams {
        operands: Operands<Region>,
        starts: *const f32,
        lengths: *const f32,
        rows: i32,
        out: *mut f32,
        partials: *mut f32,
        counters: *mut u32,
    }
}

params! {
    struct RunningSumParams {
        x: *const T,
        starts: *const f32,
        lengths: *const f32,
        samples: i32,
        rows: i32,
        out: *mut f32,
    }
}

struct FusedReduction<'a>(&'a Region, &'a ReduceTokens);

pub(super) fn fuse<'a>(cx: &Matcher<'a>) -> Fusion<'a> {
    let [Op::Fused(region), Op::ReduceTokens(op), ..] = cx.ops else {
        return None;
    };
    gives_rows(region, op.x)?;
    let is_alone = region.outputs.len() == 1 && cx.has_one_reader(op.x);
    fused(FusedReduction(region, op), 2)
        .filter(|_| is_alone && !region.reduces && op.kind != AlongTokens::RunningSum)
}

impl Lower for ReduceTokens {
    fn lower(&self, cx: &Lowering) -> Result<Vec<Launch>> {
        Ok(vec![Launch::Kernel(match self.kind {
            AlongTokens::RunningSum => cx.running_sum(self),
            AlongTokens::Sum | AlongTokens::Max => cx.reduce_tokens(&Region::copy_of(self.x), self),
        })])
    }

    fn candidate(&self, _: &Lowering) -> Option<TuningCandidate> {
        None
    }

    fn resource(&self) -> Resource {
        Resource::Workspace
    }
}

impl Lower for FusedReduction<'_> {
    fn lower(&self, cx: &Lowering) -> Result<Vec<Launch>> {
        Ok(vec![Launch::Kernel(cx.reduce_tokens(self.0, self.1))])
    }

    fn candidate(&self, _: &Lowering) -> Option<TuningCandidate> {
        None
    }

    fn resource(&self) -> Resource {
        self.1.resource()
    }

    fn unstored(&self) -> Vec<BufferId> {
        vec![self.1.x.buffer]
    }
}

impl Lowering<'_> {
    fn starts_and_lengths(&self, op: &ReduceTokens) -> [Address; 2] {
        op.sequences
            .map_or([0; 2], |both| both.map(|rows| self.address(rows)))
    }

    fn reduce_tokens(&self, region: &Region, op: &ReduceTokens) -> KernelLaunch {
        let (x, lanes) = (op.x, region_lanes(region));
        let vectors = (x.width / lanes).next_power_of_two().min(MOST_VECTORS);
        let column_blocks = (x.width / lanes).div_ceil(vectors);
        let splits = (BLOCKS_PER_SM * self.target.multiprocessors / column_blocks)
            .min(x.rows * vectors / (THREADS * LEAST_ROWS_PER_THREAD))
            .min(partial_results_bytes(self.target) / (x.width * size_of::<f32>()))
            .min(COUNTERS / column_blocks);
        let source = Source::new("reduce_tokens", files!["reduce_tokens.cu"])
            .int("VECTORS", vectors)
            .flag("IS_SUM", op.kind == AlongTokens::Sum)
            .flag("HAS_SEQUENCES", op.sequences.is_some());
        let source = self.with_region(source, "Region", Some(region), lanes, InputFrom::Memory);
        let [starts, lengths] = self.starts_and_lengths(op);
        let params = ReduceParams {
            operands: self.operands(Some(region)),
            starts,
            lengths,
            rows: x.rows as i32,
            out: self.address(op.out),
            partials: self.addresses.partials,
            counters: self.addresses.counters,
        };
        let blocks = column_blocks * op.sequences.map_or(splits.max(1), |_| op.out.rows);
        KernelLaunch::new(source, blocks, THREADS, params)
    }

    fn running_sum(&self, op: &ReduceTokens) -> KernelLaunch {
        let source = Source::new("running_sum", files!["running_sum.cu"])
            .dtype("T", self.record.dtype(op.x))
            .int("WIDTH", op.x.width)
            .int("X_PITCH", op.x.pitch)
            .flag("HAS_SEQUENCES", op.sequences.is_some());
        let ([starts, lengths], samples) = (
            self.starts_and_lengths(op),
            op.sequences.map_or(1, |[it, _]| it.rows),
        );
        let params = RunningSumParams {
            x: self.address(op.x),
            starts,
            lengths,
            samples: samples as i32,
            rows: op.x.rows as i32,
            out: self.address(op.out),
        };
        KernelLaunch::new(
            source,
            (samples * op.x.width).div_ceil(THREADS),
            THREADS,
            params,
        )
    }
}

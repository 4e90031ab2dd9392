//! A selective scan, and what shares its launch while decoding.

mod lower;

use std::ptr;

use crate::core::Result;
use crate::cuda::lower::{
    COUNTERS, Fusion, GEMV_TOKENS, Launch, Lower, Lowering, Matcher, Resource, TuningCandidate,
    fused,
};
use crate::cuda::ops::causal_conv::finishes_convolution;
use crate::cuda::ops::region::{finishes, prologue_output};
use crate::graph::Matrix;
use crate::graph::ops::{CausalConv1d, Matmul, Op, Region, SelectiveScan};

/// Every block pays for a tail with a fence. Beyond this many tokens, a kernel of its own is quicker.
const TAIL_TOKENS: usize = 8;
/// A convolution and a region for each of a scan's four inputs.
const MOST_FEEDERS: usize = 8;
/// What a lane has registers for, of each channel's weights.
const PROJECTION_BYTES: usize = 32;

/// How a step gets one input of its scan: from memory, then through any convolution and region.
#[derive(Clone, Copy)]
pub(crate) struct ScanInput<'a> {
    pub rows: Matrix,
    pub convolution: Option<&'a CausalConv1d>,
    pub region: Option<&'a Region>,
}

/// A scan of one token of each sequence, with what feeds it and what it feeds.
pub(crate) struct ScanUpdate<'a> {
    pub scan: &'a SelectiveScan,
    /// Of `x`, `dt`, `b` and `c`.
    pub feeds: [ScanInput<'a>; 4],
    /// A matmul of low rank that gives `dt`, as in Mamba-1.
    pub projection: Option<&'a Matmul>,
    /// A reduction over each group's results, such as a gated norm, unless the next matmul takes it.
    pub tail: Option<&'a Region>,
}

/// A scan, if everything before it does nothing but feed it.
pub(super) fn fuse<'a>(cx: &Matcher<'a>) -> Fusion<'a> {
    let (projection, ops) = match cx.ops {
        [Op::Matmul(matmul), next @ ..] => (Some(matmul), next),
        ops => (None, ops),
    };
    let readers = &cx.readers;
    let is_feeder = |op: &&Op| matches!(op, Op::CausalConv1d(_) | Op::Fused(_));
    let before = ops.iter().take(MOST_FEEDERS).take_while(is_feeder).count();
    let (feeders, [Op::SelectiveScan(scan), after @ ..]) = ops.split_at(before) else {
        return None;
    };
    let feeds = [scan.x, scan.dt, scan.b, scan.c].map(|rows| feed(rows, feeders, readers));
    // What is computed in the launch is never stored, so each feeder must be in exactly one feed.
    let is_fed_once = |op: &Op| {
        let has_it = |feed: &&ScanInput| match op {
            Op::CausalConv1d(op) => feed.convolution.is_some_and(|own| ptr::eq(own, op)),
            Op::Fused(op) => feed.region.is_some_and(|own| ptr::eq(own, op)),
            _ => false,
        };
        feeds.iter().filter(has_it).count() == 1
    };
    let tail = match after {
        [Op::Fused(region), Op::Matmul(next), ..] if prologue_output(region, next.x).is_some() => {
            None
        }
        [Op::Fused(region), ..] if reduces_groups(region, scan) => Some(region),
        _ => None,
    };
    fused(
        ScanUpdate {
            scan,
            feeds,
            projection,
            tail,
        },
        projection.iter().len() + before + 1 + tail.iter().len(),
    )
    .filter(|_| projection.is_none_or(|matmul| projects(cx, matmul, scan, feeds[1])))
    .filter(|_| cx.decodes && feeders.iter().all(is_fed_once))
}

impl Lower for SelectiveScan {
    fn lower(&self, cx: &Lowering) -> Result<Vec<Launch>> {
        Ok(vec![Launch::Kernel(cx.scan(self))])
    }

    fn candidate(&self, _: &Lowering) -> Option<TuningCandidate> {
        None
    }

    fn resource(&self) -> Resource {
        Resource::None
    }
}

impl Lower for ScanUpdate<'_> {
    fn lower(&self, cx: &Lowering) -> Result<Vec<Launch>> {
        Ok(vec![Launch::Kernel(cx.scan_update(self))])
    }

    fn candidate(&self, _: &Lowering) -> Option<TuningCandidate> {
        None
    }

    fn resource(&self) -> Resource {
        Resource::Workspace
    }
}

fn feed<'a>(rows: Matrix, feeders: &'a [Op], readers: &[usize]) -> ScanInput<'a> {
    let region = feeders.iter().find_map(|op| match op {
        Op::Fused(region) if readers[rows.buffer] == 1 && gives(region, rows) => Some(region),
        _ => None,
    });
    let convolution = feeders.iter().find_map(|op| match (op, region) {
        (Op::CausalConv1d(op), Some(region)) if finishes_convolution(region, op, readers) => {
            Some(op)
        }
        (Op::CausalConv1d(op), None) if op.out == rows && readers[rows.buffer] == 1 => Some(op),
        _ => None,
    });
    ScanInput {
        rows: convolution.map_or(rows, |op| op.x),
        convolution,
        region,
    }
}

/// Whether the matmul gives only this input, and the lanes of a channel can keep its row of weights.
fn projects(cx: &Matcher, matmul: &Matmul, scan: &SelectiveScan, dt: ScanInput) -> bool {
    let (&Matmul { x, out, .. }, weights) = (matmul, &cx.record.weight_buffers[matmul.weight]);
    let is_read = dt.region.map_or(dt.rows == out, |region| {
        region.width() == out.width && finishes(region, out)
    });
    let row_bytes = x.width * weights.dtype.size();
    is_read
        && cx.has_one_reader(out)
        && [scan.x, scan.b, scan.c]
            .iter()
            .all(|other| other.buffer != out.buffer)
        && dt.convolution.is_none()
        && matmul.batches == 1
        && weights.layout().is_none()
        && x.rows <= GEMV_TOKENS
        && x.is_aligned()
        && weights.pitch == x.width
        && (1..=PROJECTION_BYTES * channel_lanes(scan)).contains(&row_bytes)
}

/// The lanes of `scan_update.cu` that share a channel.
fn channel_lanes(scan: &SelectiveScan) -> usize {
    scan.state_width().next_power_of_two().clamp(8, 32)
}

/// Whether the region is pointwise, and these rows are all that it writes.
fn gives(region: &Region, rows: Matrix) -> bool {
    matches!(&region.outputs[..], [out] if out.buffer() == Some(rows.buffer) && region.lies_in_rows(out, rows))
        && region.width() == rows.width
        && !region.reduces
        && region.combine.is_none()
}

/// Whether each of the region's rows is the result of one group for one token.
fn reduces_groups(region: &Region, SelectiveScan { out, groups, .. }: &SelectiveScan) -> bool {
    let mut results = region
        .inputs
        .iter()
        .filter(|input| input.buffer() == Some(out.buffer))
        .peekable();
    region.reduces
        && region.combine.is_none()
        && (region.rows(), region.width()) == (out.rows * groups, out.width / groups)
        && out.rows <= TAIL_TOKENS
        && region.rows() <= COUNTERS
        && results.peek().is_some()
        && results.all(|result| region.is_contiguous(result))
}

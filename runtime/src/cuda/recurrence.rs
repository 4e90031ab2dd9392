//! Which operations share a launch with a convolution or a scan.

use std::ptr;

use super::placement::{self, Form, Placed, finishes};
use crate::graph::Matrix;
use crate::graph::ops::{Convolve, Op, Region, Scan};

/// Every block pays for a tail with a fence. Beyond this many tokens, a kernel of its own is quicker.
const TAIL_TOKENS: usize = 8;
/// Each row of a tail takes a counter.
pub(crate) const MOST_TAILS: usize = 4096;
/// A convolution and a region for each of a scan's four inputs.
const MOST_FEEDERS: usize = 8;

#[derive(Clone, Copy)]
pub(crate) struct Convolution<'a> {
    pub op: &'a Convolve,
    pub epilogue: Option<&'a Region>,
}

/// How a step gets one input of its scan: from memory, then through any convolution and region.
#[derive(Clone, Copy)]
pub(crate) struct Feed<'a> {
    pub rows: Matrix,
    pub convolution: Option<&'a Convolve>,
    pub region: Option<&'a Region>,
}

pub(crate) struct Recurrence<'a> {
    pub scan: &'a Scan,
    /// Of `x`, `dt`, `b` and `c`.
    pub feeds: [Feed<'a>; 4],
    /// A reduction over each group's results, such as a gated norm, unless the next product takes it.
    pub tail: Option<&'a Region>,
}

/// A run of convolutions, and the regions right after it that each finish one of them.
pub(crate) fn convolutions<'a>(ops: &'a [Op], readers: &[usize]) -> Placed<'a> {
    let mut parts: Vec<Convolution> = Vec::new();
    for op in ops {
        match op {
            Op::Convolve(op) => parts.push(Convolution { op, epilogue: None }),
            Op::Fused(region) => {
                let mut open = parts.iter_mut().filter(|part| part.epilogue.is_none());
                match open.find(|part| follows(region, part.op, readers)) {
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
    (len > 0).then_some((Form::Convolutions(parts), len))
}

/// A scan, if everything before it does nothing but feed it.
pub(crate) fn step<'a>(ops: &'a [Op], readers: &[usize]) -> Placed<'a> {
    let is_feeder = |op: &&Op| matches!(op, Op::Convolve(_) | Op::Fused(_));
    let before = ops.iter().take(MOST_FEEDERS).take_while(is_feeder).count();
    let (feeders, [Op::Scan(scan), after @ ..]) = ops.split_at(before) else {
        return None;
    };
    let feeds = [scan.x, scan.dt, scan.b, scan.c].map(|rows| feed(rows, feeders, readers));
    // What is computed in the launch is never stored, so each feeder must be in exactly one feed.
    let is_fed_once = |op: &Op| {
        let has_it = |feed: &&Feed| match op {
            Op::Convolve(op) => feed.convolution.is_some_and(|own| ptr::eq(own, op)),
            Op::Fused(op) => feed.region.is_some_and(|own| ptr::eq(own, op)),
            _ => false,
        };
        feeds.iter().filter(has_it).count() == 1
    };
    let tail = match after {
        [Op::Fused(region), Op::Product(next), ..] if placement::feed(region, next.x).is_some() => {
            None
        }
        [Op::Fused(region), ..] if reduces_groups(region, scan) => Some(region),
        _ => None,
    };
    let form = Form::Recurrence(Box::new(Recurrence { scan, feeds, tail }));
    (feeders.iter().all(is_fed_once)).then_some((form, before + 1 + tail.iter().len()))
}

fn feed<'a>(rows: Matrix, feeders: &'a [Op], readers: &[usize]) -> Feed<'a> {
    let region = feeders.iter().find_map(|op| match op {
        Op::Fused(region) if readers[rows.buffer] == 1 && gives(region, rows) => Some(region),
        _ => None,
    });
    let convolution = feeders.iter().find_map(|op| match (op, region) {
        (Op::Convolve(op), Some(region)) if follows(region, op, readers) => Some(op),
        (Op::Convolve(op), None) if op.out == rows && readers[rows.buffer] == 1 => Some(op),
        _ => None,
    });
    Feed {
        rows: convolution.map_or(rows, |op| op.x),
        convolution,
        region,
    }
}

/// Whether the region is pointwise, and these rows are all that it writes.
fn gives(region: &Region, rows: Matrix) -> bool {
    matches!(&region.outputs[..], [out] if out.buffer() == Some(rows.buffer) && region.lies_in_rows(out, rows))
        && region.width() == rows.width
        && !region.reduces
        && region.mix.is_none()
}

/// Whether the region alone reads the convolution, element by element, and reads no other activation.
fn follows(region: &Region, convolution: &Convolve, readers: &[usize]) -> bool {
    let out = convolution.out;
    let mut buffers = region.inputs.iter().filter_map(|input| input.buffer());
    readers[out.buffer] == 1
        && region.width() == out.width
        && finishes(region, out)
        && buffers.all(|buffer| buffer == out.buffer)
}

/// Whether each of the region's rows is the result of one group for one token.
fn reduces_groups(region: &Region, Scan { out, groups, .. }: &Scan) -> bool {
    let mut results = region
        .inputs
        .iter()
        .filter(|input| input.buffer() == Some(out.buffer))
        .peekable();
    region.reduces
        && region.mix.is_none()
        && (region.rows(), region.width()) == (out.rows * groups, out.width / groups)
        && out.rows <= TAIL_TOKENS
        && region.rows() <= MOST_TAILS
        && results.peek().is_some()
        && results.all(|result| region.is_contiguous(result))
}

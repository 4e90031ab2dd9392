//! Every operation on the GPU. A folder has its fusions, its launches, its tactics and its kernels.

pub(crate) mod attention;
pub(crate) mod causal_conv;
pub(crate) mod concat;
pub(crate) mod custom;
mod delta_scan;
mod draft;
pub(crate) mod exchange;
pub(crate) mod gather;
mod input;
pub(crate) mod kv_cache;
mod lookup;
pub(crate) mod matmul;
mod permute;
mod pooling;
mod positions;
pub(crate) mod quantize;
pub(crate) mod region;
pub(crate) mod rotary;
pub(crate) mod routing;
pub(crate) mod selective_scan;
mod top_keys;
mod upsample;
pub(crate) mod utility;

use crate::cuda::lower::{Fusion, Group, Matcher, Schedule};
use crate::cuda::sys::Target;
use crate::graph::Record;
use crate::graph::ops::{Op, with_op};

/// Where several fusions would match, the first is taken.
const FUSIONS: [for<'a> fn(&Matcher<'a>) -> Fusion<'a>; 13] = [
    exchange::fuse,
    selective_scan::fuse,
    matmul::fuse,
    matmul::fuse_experts,
    matmul::fuse_convolution,
    pooling::fuse,
    quantize::fuse,
    rotary::fuse,
    routing::fuse,
    attention::fuse,
    attention::fuse_last_wave,
    causal_conv::fuse,
    region::fuse,
];

/// Groups a record's operations into launches, and orders those.
pub(crate) fn schedule_record(record: &Record, decodes: bool, target: Target) -> Schedule<'_> {
    let mut matcher = Matcher {
        record,
        ops: &record.ops,
        groups: Vec::new(),
        readers: record.readers(),
        decodes,
        target,
    };
    while let [first, ..] = matcher.ops {
        let fusion = FUSIONS.iter().find_map(|fuse| fuse(&matcher));
        let (kernels, len) = fusion.unwrap_or_else(|| (with_op!(first, |op| Box::new(op)), 1));
        let ops;
        (ops, matcher.ops) = matcher.ops.split_at(len);
        matcher.groups.push(Group { ops, kernels });
    }
    Schedule::new(record, matcher.groups, matcher.readers, target)
}

//! Rewrites of a record that need a rank's sizes or unrolled layers, which the compiler does not have.

mod fuse_combine;
mod fuse_regions;
mod hoist_gemvs;
mod hoist_inputs;
mod logit_rows;
mod quantize_inputs;
mod scatter_boundary;
mod single_rank;

use crate::core::Dtype;
use crate::core::mapping::Rank;
use crate::graph::quantization::Quantization;
use crate::graph::{Bucket, Record};

/// What the record was made for.
pub(crate) struct Context<'a> {
    pub rank: &'a Rank,
    pub bucket: Bucket,
    pub dtype: Dtype,
    pub quantization: &'a Quantization,
    /// Which operations send or receive a value that crosses in pieces.
    pub scattered: &'a [usize],
}

type Pass = fn(&mut Record, &Context);

/// In the order in which they run. The first stands for the record as the model wrote it.
pub(crate) const PASSES: [(&str, Pass); 8] = [
    ("record", |_, _| {}),
    ("scatter-boundary", scatter_boundary::run),
    ("fuse-combine", fuse_combine::run),
    ("logit-rows", logit_rows::run),
    ("hoist-inputs", hoist_inputs::run),
    ("fuse-regions", fuse_regions::run),
    ("hoist-gemvs", hoist_gemvs::run),
    ("quantize-inputs", quantize_inputs::run),
];

/// Runs every pass, or those up to the one called `last`.
pub(crate) fn run_passes(record: &mut Record, context: &Context, last: Option<&str>) {
    for (name, pass) in PASSES {
        pass(record, context);
        if last == Some(name) {
            break;
        }
    }
}

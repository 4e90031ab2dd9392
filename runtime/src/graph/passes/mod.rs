//! x

pub(crate) mod fuse_combine;
pub(crate) mod fuse_regions;
pub(crate) mod logit_rows;
pub(crate) mod quantize_inputs;
pub(crate) mod scatter_boundary;
mod single_rank;

pub(crate) use self::fuse_combine::Mix;
pub(crate) use self::fuse_regions::Link;
pub(crate) use self::quantize_inputs::{Coded, Quantize};
pub(crate) use self::scatter_boundary::Crossing;
pub use self::scatter_boundary::Stage;

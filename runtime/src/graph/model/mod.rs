//! What a generated model is made of. Loading one reads no tensor: it only names them.

mod axis;
mod dimension;
mod experts;
mod layers;
mod listing;
mod loader;
mod tokens;
mod weight;

use std::ops::Range;

use crate::core::{Error, Result};

pub use self::axis::Axis;
pub use self::dimension::Dimension;
pub use self::experts::Experts;
pub(crate) use self::experts::PlaceInStack;
pub use self::layers::{CausalConv, Conv2d, Embedding, Joined, Linear};
pub use self::listing::Layer;
pub(crate) use self::loader::Granularity;
pub use self::loader::{LayerPath, Loader};
pub use self::tokens::TokenAxis;
pub(crate) use self::tokens::{Lengths, Tokens};
pub use self::weight::Weight;

const MAX_LAYERS: i64 = 4096;

/// The result of config arithmetic, which must not panic whatever the config says.
pub fn checked(value: Option<i64>, expression: &str) -> Result<i64> {
    value.ok_or_else(|| Error::Model(format!("`{expression}` overflows or divides by zero")))
}

/// The indices of a list of layers.
pub fn indices(start: i64, end: i64) -> Result<Range<i64>> {
    match end.checked_sub(start) {
        Some(0..=MAX_LAYERS) => Ok(start..end),
        _ => Err(Error::Model(format!(
            "{start}..{end} is not a list of 0 to {MAX_LAYERS} layers"
        ))),
    }
}

/// The error for using something that this config leaves out.
pub fn missing(what: &str) -> Error {
    Error::Model(format!(
        "the model uses `{what}`, which this config leaves out"
    ))
}

/// The error for recording an entry that the model does not have.
pub fn no_entry(entry: &str) -> Error {
    Error::Model(format!("the model has no `entry {entry}`"))
}

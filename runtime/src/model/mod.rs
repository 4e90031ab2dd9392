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

pub use axis::Axis;
pub use dimension::Dimension;
pub use experts::Experts;
pub(crate) use experts::PlaceInStack;
pub use layers::{CausalConv, Embedding, Joined, Linear};
pub use listing::Layer;
pub(crate) use loader::Grains;
pub use loader::{LayerPath, Loader};
pub use tokens::TokenAxis;
pub(crate) use tokens::{Lengths, Tokens};
pub use weight::Weight;

use crate::checkpoint::ConfigFile;
use crate::record::Recorder;
use crate::{Error, Result};

const MAX_LAYERS: i64 = 4096;

/// A compiled `.model` file.
pub struct Architecture {
    /// The name after `model`.
    pub name: &'static str,
    /// The `model_type` in the `config.json` of its checkpoints, or diffusers' `_class_name`.
    pub model_type: &'static str,
    /// Those after the first, where the `model` line names several.
    #[doc(hidden)]
    pub other_types: &'static [&'static str],
    /// Only a diffusion model has the list.
    #[doc(hidden)]
    pub token_axes: Option<&'static [TokenAxis]>,
    #[doc(hidden)]
    pub load: fn(&ConfigFile, &Loader) -> Result<Box<dyn Model>>,
}

/// One rank's model, at one config's sizes.
pub trait Model: Send + Sync {
    fn record(&self, entry: &str, cx: &Recorder) -> Result<()>;

    fn schedule(&self, _: Arguments) -> Result<Schedule> {
        Ok(Schedule::default())
    }
}

/// Those of the sampling loop.
#[derive(Clone, Copy)]
pub struct Arguments {
    pub steps: i64,
    pub height: i64,
    pub width: i64,
    pub frames: i64,
}

/// What they mean for a diffusion model.
#[derive(Default, PartialEq)]
pub struct Schedule {
    /// Of token axes.
    pub lengths: Vec<(&'static str, i64)>,
    /// Where Euler's evenly spaced sigmas end, if not at the scheduler's least.
    pub last_sigma: Option<f64>,
    /// What dynamic shifting shifts by, if not by the scheduler's line through the token counts.
    pub mu: Option<f64>,
}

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

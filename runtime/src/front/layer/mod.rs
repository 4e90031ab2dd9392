//! What a layer written in Rust is made of. `docs/rust.md` is the guide.
//!
//! A layer is a struct with `#[derive(Layer)]`. Its `load` only names weights, and its `forward`
//! only lists operations on a [`Recorder`]; a back end then reads the one and replays the other.

mod block;

pub use self::block::{Block, Call};
pub use crate::checkpoint::ConfigFile;
pub use crate::graph::model::{Axis, Embedding, Layer, Linear, Loader, Weight};
pub use crate::graph::ops::{
    Attention, Cache, CustomCall, CustomKernel, CustomOperands, CustomTactic, Mask, Sequence,
    Softmax,
};
pub use crate::graph::{Recorder, Rope, Tensor};

pub use shardwright_macros::{Config, Layer};

//! What a layer written in Rust is made of. `docs/rust.md` is the guide.
//!
//! A layer is a struct with `#[derive(Layer)]`. Its `load` only names weights, and its `forward`
//! only lists operations on a [`Recorder`]; a back end then reads the one and replays the other.

mod block;

pub use block::{Block, Call};
pub use shardwright_macros::{Config, Layer};

pub use crate::checkpoint::ConfigFile;
pub use crate::model::{Axis, Embedding, Layer, Linear, Loader, Weight};
pub use crate::record::{
    Attention, Cache, CustomCall, CustomKernel, CustomOperands, CustomTactic, Recorder, Tensor,
};
pub use crate::rope::Rope;

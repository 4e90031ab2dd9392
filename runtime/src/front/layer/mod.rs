//! What a layer written in Rust is made of. `docs/rust.md` is the guide.
//!
//! A layer is a struct with `#[derive(Layer)]`. Its `load` only names weights, and its `forward`
//! only lists operations on a [`Recorder`]; a back end then reads the one and replays the other.

mod block;

pub use self::block::{Block, Call};
pub use shardwright_macros::{Config, Layer};

pub use crate::checkpoint::ConfigFile;
pub use crate::graph::Rope;
pub use crate::graph::model::Axis;
pub use crate::graph::model::Layer;
pub use crate::graph::model::Loader;
pub use crate::graph::model::Weight;
pub use crate::graph::model::{Embedding, Linear};
pub use crate::graph::ops::{Attention, Cache};
pub use crate::graph::ops::{CustomCall, CustomKernel, CustomOperands, CustomTactic};
pub use crate::graph::{Recorder, Tensor};

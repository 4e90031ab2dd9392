//! What shardwright's generated code runs on: checkpoints, back ends and the engine.

mod error;

pub use error::{Error, Result};

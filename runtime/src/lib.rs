//! What shardwright's generated code runs on: checkpoints, back ends and the engine.

mod checkpoint;
mod error;
mod rope;

pub use checkpoint::{Checkpoint, ConfigFile, ConfigValue};
pub use error::{Error, Result};
pub use rope::Rope;

//! What callers use: the engine, the runner for dense batches, diffusion, `plan`, and starting ranks.

pub(crate) mod dense;
pub(crate) mod diffusion;
pub(crate) mod embedder;
pub(crate) mod engine;
pub mod layer;
pub(crate) mod layer_outputs;
mod load;
mod open;
pub mod plan;
pub(crate) mod ranks;
pub(crate) mod summary;
pub mod testing;

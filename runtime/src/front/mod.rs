//! What callers use: the engine, the runner for dense batches, diffusion, `plan`, and starting ranks.

pub(crate) mod diffusion;
pub(crate) mod engine;
pub mod layer;
mod load;
mod open;
pub mod plan;
pub(crate) mod ranks;
mod summary;
pub mod testing;

pub use self::summary::Summary;

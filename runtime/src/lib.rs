//! What shardwright's generated code runs on: checkpoints, back ends and the engine.

mod atomic;
mod backend;
mod cache;
mod checkpoint;
mod collectives;
mod cpu;
mod cuda;
mod diffusion;
mod dtype;
mod engine;
mod error;
#[doc(hidden)]
pub mod generated;
pub mod layer;
mod mapping;
mod matching;
mod maths;
mod model;
#[doc(hidden)]
pub mod plan;
mod processors;
mod program;
mod progress;
mod quant;
mod ranks;
mod record;
mod reply;
mod rope;
mod sampling;
pub mod testing;
mod text;
mod tune;
mod weights;

#[doc(hidden)]
pub use atomic::Draft;
#[doc(hidden)]
pub use cache::cache_folder;
pub use checkpoint::{Checkpoint, GenerationConfig};
#[doc(hidden)]
pub use checkpoint::{ConfigFile, ConfigValue};
#[doc(hidden)]
pub use cuda::{Finding, compile_kernels, compile_tactics, doctor};
#[doc(hidden)]
pub use diffusion::Trial;
pub use diffusion::{Array, Denoiser, Denoising, Inputs};
pub use dtype::Dtype;
#[doc(hidden)]
pub use engine::LayerOutput;
pub use engine::{
    Acceptance, AllReduce, Device, Engine, Event, Finish, Options, Request, SequenceId, Summary,
};
pub use error::{Error, Result};
pub use mapping::{Boundary, Mapping};
pub use model::Architecture;
pub use processors::LogitsProcessors;
pub use quant::{Quantize, QuantizeActivations};
pub use ranks::serve_if_rank;
#[doc(hidden)]
pub use ranks::{check_launcher, launched_rank, tell_other_ranks, while_busy};
#[doc(hidden)]
pub use rope::Rope;
pub use sampling::Sampling;
pub use text::{Message, TemplateVariables, TextStream, Tokenizer};
#[doc(hidden)]
pub use tune::check_tuning_cache;
pub use tune::{Strategy, Tuned, Tuning};

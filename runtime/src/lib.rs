//! What shardwright's generated code runs on: checkpoints, back ends and the engine.

mod checkpoint;
mod core;
mod cpu;
mod cuda;
mod exec;
mod front;
#[doc(hidden)]
pub mod generated;
mod graph;

pub use crate::checkpoint::Checkpoint;
pub use crate::checkpoint::GenerationConfig;
pub use crate::checkpoint::text::TextStream;
pub use crate::checkpoint::text::Tokenizer;
pub use crate::checkpoint::text::{Message, TemplateVariables};
#[doc(hidden)]
pub use crate::checkpoint::{ConfigFile, ConfigValue};
#[doc(hidden)]
pub use crate::core::Draft;
pub use crate::core::Dtype;
pub use crate::core::LogitsProcessors;
pub use crate::core::Quantize;
pub use crate::core::QuantizeActivations;
pub use crate::core::Sampling;
#[doc(hidden)]
pub use crate::core::cache_folder;
pub use crate::core::mapping::{Boundary, Mapping};
pub use crate::core::{AllReduce, Device, Options};
pub use crate::core::{Error, Result};
pub use crate::core::{Strategy, Tuned, Tuning};
#[doc(hidden)]
pub use crate::cuda::{Finding, doctor};
#[doc(hidden)]
pub use crate::cuda::{compile_kernels, compile_tactics};
#[doc(hidden)]
pub use crate::exec::tune::check_tuning_cache;
pub use crate::front::Summary;
pub use crate::front::diffusion::Denoising;
#[doc(hidden)]
pub use crate::front::diffusion::Trial;
pub use crate::front::diffusion::{Array, Denoiser, Inputs};
pub use crate::front::engine::Engine;
#[doc(hidden)]
pub use crate::front::engine::LayerOutput;
pub use crate::front::engine::{Acceptance, Event, Finish, Request, SequenceId};
#[doc(hidden)]
pub use crate::front::plan;
pub use crate::front::ranks::serve_if_rank;
#[doc(hidden)]
pub use crate::front::ranks::{check_launcher, launched_rank};
#[doc(hidden)]
pub use crate::front::ranks::{tell_other_ranks, while_busy};
pub use crate::front::{layer, testing};
pub use crate::graph::Architecture;
#[doc(hidden)]
pub use crate::graph::Rope;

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

pub use crate::checkpoint::embedding::EmbeddingConfig;
pub use crate::checkpoint::text::{Message, TemplateVariables, TextStream, Tokenizer};
pub use crate::checkpoint::{Checkpoint, GenerationConfig};
#[doc(hidden)]
pub use crate::checkpoint::{ConfigFile, ConfigValue};
pub use crate::core::mapping::{Boundary, Mapping};
pub use crate::core::{
    AllReduce, Device, Dtype, Error, LogitsProcessors, Logprobs, Options, Quantize,
    QuantizeActivations, Result, Sampling, Strategy, TokenMask, Tuned, Tuning,
};
#[doc(hidden)]
pub use crate::core::{AtomicFile, cache_folder};
#[doc(hidden)]
pub use crate::cuda::{
    Ceilings, Finding, compile_every_step, compile_kernels, compile_tactics, doctor,
};
#[doc(hidden)]
pub use crate::exec::tune::check_tuning_cache;
pub use crate::front::dense::{Array, Inputs, Outputs, Runner};
#[doc(hidden)]
pub use crate::front::diffusion::Trial;
pub use crate::front::diffusion::{Denoiser, Denoising, Picture, Pipeline, PipelineConfig};
pub use crate::front::embedder::Embedder;
#[doc(hidden)]
pub use crate::front::embedder::normalize;
pub use crate::front::engine::{Acceptance, Engine, Event, Finish, Request, SequenceId, Stats};
#[doc(hidden)]
pub use crate::front::layer_outputs::LayerOutput;
#[doc(hidden)]
pub use crate::front::plan;
pub use crate::front::ranks::serve_if_rank;
#[doc(hidden)]
pub use crate::front::ranks::{check_launcher, launched_rank, tell_other_ranks, while_busy};
pub use crate::front::summary::Summary;
pub use crate::front::{layer, testing};
pub use crate::graph::Architecture;
#[doc(hidden)]
pub use crate::graph::Rope;

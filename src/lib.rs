#![doc = include_str!("../docs/engine.md")]

// The command is written against the public names, as any other program would be.
extern crate self as shardwright;

#[doc(hidden)]
pub mod command;

pub use shardwright_build as build;
pub use shardwright_macros::{include_model, model};
pub use shardwright_models as models;
#[doc(hidden)]
pub use shardwright_runtime::generated;
pub use shardwright_runtime::{
    Acceptance, AllReduce, Architecture, Array, Boundary, Checkpoint, Denoiser, Denoising, Device,
    Dtype, Embedder, EmbeddingConfig, Engine, Error, Event, Finish, GenerationConfig, Inputs,
    LogitsProcessors, Logprobs, Mapping, Message, Options, Outputs, Picture, Pipeline,
    PipelineConfig, Quantize, QuantizeActivations, Request, Result, Runner, Sampling, SequenceId,
    Stats, Strategy, Summary, TemplateVariables, TextStream, TokenMask, Tokenizer, Tuned, Tuning,
    layer, serve_if_rank, testing,
};
#[cfg(feature = "server")]
pub use shardwright_server as server;

#[cfg(doctest)]
#[doc = include_str!("../docs/rust.md")]
mod rust_guide {}

#[cfg(all(doctest, feature = "server"))]
#[doc = include_str!("../docs/serving.md")]
mod serving_guide {}

#[cfg(doctest)]
#[doc = include_str!("../docs/diffusion.md")]
mod diffusion_guide {}

#[cfg(doctest)]
#[doc = include_str!("../docs/embeddings.md")]
mod embeddings_guide {}

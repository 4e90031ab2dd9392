#![doc = include_str!("../docs/engine.md")]

pub use shardwright_macros::include_model;
pub use shardwright_models as models;
#[doc(hidden)]
pub use shardwright_runtime::generated;
pub use shardwright_runtime::{
    AllReduce, Architecture, Boundary, Checkpoint, Device, Dtype, Engine, Error, Event, Finish,
    Mapping, Message, Options, Request, Result, Sampling, SequenceId, Summary, TextStream,
    Tokenizer, serve_if_rank,
};

//! Everything that generated code names. None of it is a stable interface.

pub use crate::checkpoint::ConfigFile;
pub use crate::core::{Error, Result, Strategy, erf, exp};
pub use crate::graph::model::{
    Axis, CausalConv, Conv2d, Dimension, Embedding, Experts, Joined, Layer, LayerPath, Linear,
    Loader, TokenAxis, Weight, checked, indices, missing, no_entry,
};
pub use crate::graph::ops::{Cache, CustomCall, CustomKernel, CustomOperands, Routed, Stage};
pub use crate::graph::{
    Architecture, Arguments, Kernel, Model, Output, Recorder, Rope, Row, Schedule, Tensor,
};

pub use shardwright_macros::{Config, Layer};

//! Everything that generated code names. None of it is a stable interface.

pub use shardwright_macros::{Config, Layer};

pub use crate::checkpoint::ConfigFile;
pub use crate::error::{Error, Result};
pub use crate::maths::{erf, exp};
pub use crate::model::{
    Architecture, Arguments, Axis, CausalConv, Dimension, Embedding, Experts, Joined, Layer,
    LayerPath, Linear, Loader, Model, Schedule, TokenAxis, Weight, checked, indices, missing,
    no_entry,
};
pub use crate::record::{
    Cache, CustomCall, CustomKernel, CustomOperands, Kernel, Output, Recorder, Routed, Row, Stage,
    Tensor,
};
pub use crate::rope::Rope;
pub use crate::tune::Strategy;

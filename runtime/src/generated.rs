//! Everything that generated code names. None of it is a stable interface.

pub use shardwright_macros::{Config, Layer};

pub use crate::checkpoint::ConfigFile;
pub use crate::core::Strategy;
pub use crate::core::{Error, Result};
pub use crate::core::{erf, exp};
pub use crate::graph::Rope;
pub use crate::graph::model::Axis;
pub use crate::graph::model::Dimension;
pub use crate::graph::model::Experts;
pub use crate::graph::model::Layer;
pub use crate::graph::model::TokenAxis;
pub use crate::graph::model::Weight;
pub use crate::graph::model::{CausalConv, Embedding, Joined, Linear};
pub use crate::graph::model::{LayerPath, Loader};
pub use crate::graph::model::{checked, indices, missing, no_entry};
pub use crate::graph::ops::Cache;
pub use crate::graph::ops::Routed;
pub use crate::graph::ops::{CustomCall, CustomKernel, CustomOperands};
pub use crate::graph::passes::Stage;
pub use crate::graph::{Architecture, Arguments, Model, Schedule};
pub use crate::graph::{Kernel, Output, Row};
pub use crate::graph::{Recorder, Tensor};

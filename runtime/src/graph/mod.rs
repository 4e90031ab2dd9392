//! A model as a list of operations: axes, weights, the recorder and its passes. Nothing here runs.

mod architecture;
mod by_hand;
mod call;
mod constants;
mod cost;
mod hidden_states;
mod kernel;
pub(crate) mod matching;
pub(crate) mod model;
pub(crate) mod ops;
mod partial_sums;
pub(crate) mod passes;
mod print;
mod program;
pub(crate) mod quantization;
mod record;
mod recorder;
mod rope;
mod score;
mod trace;
mod weight_buffer;

pub use self::architecture::{Architecture, Arguments, Model, Schedule};
pub use self::call::{Call, Collective, Packing};
pub(crate) use self::cost::Cost;
pub use self::cost::StepSize;
pub(crate) use self::kernel::{ADD, COMBINE, COPY, MAX, largest};
pub use self::kernel::{Kernel, Output, Row};
pub(crate) use self::program::{Family, Program};
pub(crate) use self::record::{
    Bucket, Buffer, BufferId, CacheId, Entry, Logits, Matrix, Record, StateId, WeightId,
};
pub(crate) use self::recorder::TOKENS;
pub use self::recorder::{Recorder, Tensor};
pub use self::rope::Rope;
pub(crate) use self::rope::context_limit;
pub(crate) use self::score::Score;
pub(crate) use self::trace::{Summands, Tap, TapPlace, is_path_of};
pub(crate) use self::weight_buffer::{Part, ROW_ALIGNMENT, WeightBuffer};

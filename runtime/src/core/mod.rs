//! Plain data that every layer uses: errors, number formats, options, the mapping and sampling.

pub(crate) mod as_bytes;
pub(crate) mod atomic;
mod cache_folder;
mod copy;
mod dtype;
mod error;
mod format;
mod layout;
mod limits;
mod logprobs;
pub(crate) mod mapping;
mod maths;
mod minifloat;
mod options;
mod packed;
mod processors;
pub(crate) mod progress;
mod sampling;
mod strides;
mod tiled;
pub(crate) mod tuning;

pub use self::atomic::AtomicFile;
pub use self::cache_folder::cache_folder;
pub(crate) use self::copy::{COPY_TASK_ELEMENTS, copy_of};
pub use self::dtype::Dtype;
pub use self::error::{Error, Result};
pub(crate) use self::format::{Element, Format, Scale};
pub(crate) use self::layout::Layout;
pub(crate) use self::limits::{
    MAX_LOGIT_ROWS, MAX_STEP_TOKENS, PAGE_TOKENS, StepLimits, padded, step_tokens,
};
pub use self::logprobs::Logprobs;
pub(crate) use self::logprobs::{MAX_TOP_LOGPROBS, ShardLogprobs};
pub use self::maths::{erf, exp};
pub(crate) use self::minifloat::{FP8, round_to_nvfp4};
pub(crate) use self::options::{AdaptedPart, Role};
pub use self::options::{AllReduce, Device, Options, Quantize, QuantizeActivations};
pub(crate) use self::packed::{Packed, encode_fp8, write_f32};
pub use self::processors::LogitsProcessors;
pub use self::processors::TokenMask;
pub(crate) use self::processors::{LogitEdits, ProcessorState};
pub use self::sampling::Sampling;
pub(crate) use self::sampling::{Candidate, mix, uniform};
pub(crate) use self::strides::strided;
pub(crate) use self::tiled::Tiled;
pub use self::tuning::{Strategy, Tuned, Tuning};

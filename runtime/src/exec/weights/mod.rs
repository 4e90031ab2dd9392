//! From a checkpoint's tensors to the memory that a back end multiplies by.

mod adapters;
mod binding;
mod lora;
pub(crate) mod packing;
mod quantized_values;
mod slice;
mod source;
mod values;

pub(crate) use self::binding::bind;
pub(crate) use self::source::WeightSource;

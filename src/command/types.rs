//! The flags that choose the types of weights, activations and the cache.

use clap::Args;
use shardwright::{Dtype, Options, Quantize, QuantizeActivations};

#[derive(Args)]
pub struct TypeFlags {
    /// f32, bf16 or f16 [default: the checkpoint's]
    #[arg(long)]
    dtype: Option<Dtype>,
    /// fp8: convert the layers of an unquantised checkpoint while loading
    #[arg(long, value_name = "FORMAT")]
    quantize: Option<Quantize>,
    /// Quantise the inputs of quantised layers: auto (where it is quicker), always or never
    #[arg(long, value_name = "WHEN", default_value = "auto")]
    quantize_activations: QuantizeActivations,
    /// fp8: keep the cache in 8 bits [default: as --dtype]
    #[arg(long, value_name = "FORMAT")]
    kv_dtype: Option<Quantize>,
}

impl TypeFlags {
    pub fn apply(&self, mut options: Options) -> Options {
        options.dtype = self.dtype.or(options.dtype);
        (options.quantize, options.kv_dtype) = (self.quantize, self.kv_dtype);
        options.quantize_activations = self.quantize_activations;
        options
    }
}

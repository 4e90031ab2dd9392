//! The flags that choose the types of weights, activations and the cache.

use std::str::FromStr;

use clap::Args;
use shardwright::{Dtype, Options, Quantize, QuantizeActivations};

/// `None` for `auto`. Under this name, clap takes it as one value.
type Auto<T> = Option<T>;

fn or_auto<T: FromStr>(text: &str) -> Result<Auto<T>, T::Err> {
    (text != "auto").then(|| text.parse()).transpose()
}

#[derive(Args)]
pub struct TypeFlags {
    /// f32, bf16, f16, or auto for the checkpoint's [default: auto]
    #[arg(long, value_parser = or_auto::<Dtype>)]
    dtype: Option<Auto<Dtype>>,
    /// fp8: convert the layers of an unquantised checkpoint while loading
    #[arg(long, value_name = "FORMAT")]
    quantize: Option<Quantize>,
    /// Quantise the inputs of quantised layers: auto (where it is quicker), always or never
    #[arg(long, value_name = "WHEN", default_value = "auto")]
    quantize_activations: QuantizeActivations,
    /// fp8: keep the cache in 8 bits [default: as --dtype]
    #[arg(long, value_name = "FORMAT", value_parser = or_auto::<Quantize>)]
    kv_dtype: Option<Auto<Quantize>>,
}

impl TypeFlags {
    pub fn apply(&self, mut options: Options) -> Options {
        options.dtype = self.dtype.flatten().or(options.dtype);
        (options.quantize, options.kv_dtype) = (self.quantize, self.kv_dtype.flatten());
        options.quantize_activations = self.quantize_activations;
        options
    }
}

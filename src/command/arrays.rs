//! A dense model's inputs and results, as safetensors files.

use std::path::Path;

use anyhow::{Context, Result, bail};
use half::{bf16, f16};
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use shardwright::{Array, Inputs, Outputs};

use super::output;

pub fn read(path: &Path) -> Result<Inputs> {
    let read = || {
        let file = std::fs::read(path)?;
        let tensors = SafeTensors::deserialize(&file).context("not a safetensors file")?;
        let array = |(name, tensor): (&str, TensorView)| {
            let (shape, values) = (tensor.shape().to_vec(), floats(name, &tensor)?);
            Ok((name.to_owned(), Array { shape, values }))
        };
        tensors.iter().map(array).collect::<Result<_>>()
    };
    read().with_context(|| path.display().to_string())
}

/// Timesteps, ids and masks are often saved as integers.
fn floats(name: &str, tensor: &TensorView) -> Result<Vec<f32>> {
    fn convert<T: bytemuck::Pod>(bytes: &[u8], to_f32: fn(T) -> f32) -> Vec<f32> {
        let elements = bytes.chunks_exact(size_of::<T>());
        elements
            .map(|bytes| to_f32(bytemuck::pod_read_unaligned(bytes)))
            .collect()
    }
    let bytes = tensor.data();
    Ok(match tensor.dtype() {
        Dtype::F32 => convert(bytes, |value: f32| value),
        Dtype::BF16 => convert(bytes, bf16::to_f32),
        Dtype::F16 => convert(bytes, f16::to_f32),
        Dtype::F64 => convert(bytes, |value: f64| value as f32),
        Dtype::I64 => convert(bytes, |value: i64| value as f32),
        Dtype::I32 => convert(bytes, |value: i32| value as f32),
        Dtype::BOOL | Dtype::U8 => convert(bytes, |value: u8| value.into()),
        other => bail!("`{name}` is {other}, not F32, BF16, F16, F64, I64, I32, U8 or BOOL"),
    })
}

pub fn write(path: &Path, arrays: &Outputs) -> Result<()> {
    let tensors = arrays.iter().map(|(name, Array { shape, values })| {
        Ok((
            name.as_str(),
            TensorView::new(Dtype::F32, shape.clone(), bytemuck::cast_slice(values))?,
        ))
    });
    output::write_tensors(path, tensors.collect::<Result<_>>()?)
}

/// Names the file where the fault lies with what was asked.
pub fn blame<T>(path: &Path, outcome: shardwright::Result<T>) -> Result<T> {
    match outcome {
        Err(shardwright::Error::Request(cause)) => bail!("{}: {cause}", path.display()),
        other => Ok(other?),
    }
}

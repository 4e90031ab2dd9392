//! From a sequence's hidden states to its vector, on the host.

use rayon::prelude::*;

use crate::checkpoint::embedding::{EmbeddingConfig, Module, Pooling};
use crate::core::{Error, Result};

/// Rows are pooled as they come, so a long text takes no more memory than a short one.
pub(super) struct Pooler<'a> {
    config: &'a EmbeddingConfig,
    length: usize,
    /// That of the next row.
    pub position: usize,
    /// For each way of pooling.
    pooled: Vec<Vec<f32>>,
}

impl<'a> Pooler<'a> {
    pub fn new(config: &'a EmbeddingConfig, length: usize) -> Self {
        Self {
            config,
            length,
            position: 0,
            pooled: vec![Vec::new(); config.pooling.len()],
        }
    }

    pub fn add(&mut self, rows: &[f32], width: usize) {
        // A text that is all prompt still has a vector.
        let first = self.config.skipped.min(self.length - 1);
        for row in rows.chunks(width) {
            let position = self.position;
            self.position += 1;
            for (mode, pooled) in self
                .config
                .pooling
                .iter()
                .zip(&mut self.pooled)
                .filter(|_| position >= first)
            {
                let weight = if *mode == Pooling::WeightedMean {
                    (position + 1) as f32
                } else {
                    1.0
                };
                let pairs = pooled.iter_mut().zip(row);
                match mode {
                    _ if pairs.len() == 0 => pooled.extend(row.iter().map(|value| weight * value)),
                    Pooling::Cls => {}
                    Pooling::Max => pairs.for_each(|(most, value)| *most = most.max(*value)),
                    Pooling::LastToken => pooled.copy_from_slice(row),
                    _ => pairs.for_each(|(sum, value)| *sum += weight * value),
                }
            }
        }
    }

    pub fn finish(self) -> Result<Vec<f32>> {
        let positions = self.config.skipped.min(self.length - 1)..self.length;
        let mut vector = Vec::new();
        for (mode, pooled) in self.config.pooling.iter().zip(self.pooled) {
            let divisor = match mode {
                Pooling::Mean => positions.len() as f32,
                Pooling::MeanSqrtLen => (positions.len() as f32).sqrt(),
                Pooling::WeightedMean => positions.clone().map(|it| it + 1).sum::<usize>() as f32,
                Pooling::Cls | Pooling::Max | Pooling::LastToken => 1.0,
            };
            vector.extend(pooled.into_iter().map(|value| value / divisor));
        }
        for module in self.config.modules.iter() {
            vector = apply(module, vector)?;
        }
        vector.truncate(self.config.truncate_dim.unwrap_or(usize::MAX));
        Ok(vector)
    }
}

fn apply(module: &Module, mut vector: Vec<f32>) -> Result<Vec<f32>> {
    let Module::Dense {
        weight,
        bias,
        has_tanh,
    } = module
    else {
        normalize(&mut vector);
        return Ok(vector);
    };
    let (inputs, pooled) = (weight.len() / bias.len(), vector.len());
    if inputs != pooled {
        return Err(Error::Model(format!(
            "a Dense module takes {inputs} values, but the pooling gives {pooled}"
        )));
    }
    let output = |(row, bias): (&[f32], &f32)| {
        let sum = bias + row.iter().zip(&vector).map(|(a, b)| a * b).sum::<f32>();
        if *has_tanh { sum.tanh() } else { sum }
    };
    Ok(weight.par_chunks(inputs).zip(bias).map(output).collect())
}

/// To a length of 1.
pub fn normalize(vector: &mut [f32]) {
    let length = vector
        .iter()
        .map(|value| value * value)
        .sum::<f32>()
        .sqrt()
        .max(1e-12);
    vector.iter_mut().for_each(|value| *value /= length);
}

//! Linear layers and batched matmuls.

use super::quantize::QuantizedRows;
use super::region::Storage;
use super::{Effect, Operation};
use crate::core::{Dtype, Result};
use crate::graph::model::{Axis, Linear, Weight};
use crate::graph::quantization::Role;
use crate::graph::recorder::{View, matrix_axes, mismatch};
use crate::graph::{
    BufferId, Call, Cost, Matrix, Packing, Part, Record, Recorder, StepSize, Tensor, WeightBuffer,
    WeightId,
};

/// `out = x * weight^T + bias`. Merged layers lie side by side in `out`, as in the weight buffer's parts.
#[derive(Clone, Debug)]
pub(crate) struct Matmul {
    pub x: Matrix,
    /// If present, what is read in place of `x`.
    pub quantized: Option<QuantizedRows>,
    pub weight: WeightId,
    pub bias: Option<WeightId>,
    /// The columns of `x`, the rows of the weight and the columns of `out` each fall into this many
    /// equal runs, which are multiplied separately.
    pub batches: usize,
    pub out: Matrix,
}

impl Matmul {
    pub fn input(&self) -> BufferId {
        self.quantized
            .map_or(self.x.buffer, |quantized| quantized.buffer)
    }

    /// Of one row of `out`.
    pub(super) fn row_flops(&self, record: &Record) -> f64 {
        2.0 * (record.weight_buffers[self.weight].width * self.out.width) as f64
    }

    pub(super) fn layers(&self, record: &Record) -> Vec<String> {
        let weights = record.weight_buffers[self.weight].weights();
        let mut names = Vec::from_iter(weights.map(|weight| layer_name(&weight.name)));
        names.dedup();
        names
    }
}

impl Operation for Matmul {
    fn reads(&self) -> Vec<BufferId> {
        vec![self.input()]
    }

    fn writes(&self) -> Vec<BufferId> {
        vec![self.out.buffer]
    }

    fn effect(&self) -> Effect {
        Effect::None
    }

    fn cost(&self, record: &Record, _: StepSize) -> Cost {
        Cost {
            weights: vec![(self.weight, 1.0)],
            cache_bytes: 0.0,
            flops: self.out.rows as f64 * self.row_flops(record),
        }
    }

    fn calls(&self, record: &Record) -> Vec<Call> {
        vec![Call::Matmul {
            layers: self.layers(record),
            quantized: Packing::of(&record.weight_buffers[self.weight]),
        }]
    }
}

impl Recorder {
    /// Several layers of one input, as one matmul unless they are quantised differently. Partial sums
    /// where the input is split.
    pub fn linear<const N: usize>(&self, x: Tensor, layers: [&Linear; N]) -> Result<[Tensor; N]> {
        if self
            .quantization
            .can_merge(&layers.map(|layer| &layer.weight))
        {
            return self.multiply(x, 0, layers, Role::Ordinary);
        }
        let mut outputs = [x; N];
        for (output, layer) in outputs.iter_mut().zip(layers) {
            [*output] = self.multiply(x, 0, [layer], Role::Ordinary)?;
        }
        Ok(outputs)
    }

    /// One layer, with a result in f32. Where it can be, that is not rounded on the way.
    #[doc(hidden)]
    pub fn wide_linear(&self, x: Tensor, layer: &Linear) -> Result<Tensor> {
        let [matmul] = self.multiply(x, 0, [layer], Role::Precise)?;
        if self.widen(self.matrix(matmul)?) {
            return Ok(matmul);
        }
        let copy = self.copy(matmul, Dtype::F32)?;
        Ok(self.with_partial(copy, self.view(matmul).partial))
    }

    /// `[tokens, batch.., over..]` times a weight with those axes and more, in any order: a matmul
    /// for each index of the batch axes. A partial sum where `over` is split.
    #[doc(hidden)]
    pub fn matmul(&self, x: Tensor, weight: &Weight, over: &[Axis]) -> Result<Tensor> {
        let axes = self.view(x).axes;
        let (_, columns) = Axis::rows_and_columns(&axes);
        let batch = &columns[..columns.len() - over.len()];
        let layer = Linear {
            weight: weight.as_matrix(batch, over),
            bias: None,
        };
        let [matmul] = self.multiply(x, batch.len(), [&layer], Role::Batched)?;
        Ok(matmul)
    }

    pub(super) fn layer_weights<const N: usize>(
        &self,
        weights: [&Weight; N],
        role: Role,
    ) -> WeightId {
        let mut weight_buffer = WeightBuffer::matrix(weights, self.dtype);
        weight_buffer.quantized = self.quantization.of(&weights, role);
        if let Some(tiled) = weight_buffer.tiled() {
            weight_buffer.pitch = weight_buffer.pitch.max(tiled.width);
        }
        self.weight_buffer(weight_buffer)
    }

    /// The `batch_axes` that follow `tokens` in `x` also start the rows of each weight.
    fn multiply<const N: usize>(
        &self,
        x: Tensor,
        batch_axes: usize,
        layers: [&Linear; N],
        role: Role,
    ) -> Result<[Tensor; N]> {
        let axes = self.view(x).axes;
        let (tokens, rest) = matrix_axes(&axes);
        let (batch, from) = rest.split_at(batch_axes);
        let shapes = layers.map(|layer| layer.weight.rows_and_columns());
        if let Some((_, wanted)) = shapes
            .iter()
            .find(|(_, wanted)| Axis::held(wanted) != Axis::held(from))
        {
            return Err(mismatch("a linear layer", from, wanted));
        }

        self.note_matmul(x);
        let x = self.narrow_matrix(x)?;
        let weight = self.layer_weights(layers.map(|layer| &layer.weight), role);
        // The bias is one more term of the sum, so only one of the ranks that share the sum adds it.
        let adds_bias = self.rank.tp_rank == 0 || !from.iter().any(|axis| axis.divided);
        let bias = (adds_bias && layers.iter().any(|layer| layer.bias.is_some())).then(|| {
            let parts = layers
                .iter()
                .zip(&shapes)
                .map(|(layer, (to, _))| match &layer.bias {
                    Some(bias) => Part::Stored(bias.clone()),
                    None => Part::Zeros(Axis::held(to)),
                });
            self.weight_buffer(WeightBuffer::vector(parts.collect(), self.dtype))
        });
        let merged = Axis::unsplit("merged", shapes.iter().map(|(to, _)| Axis::held(to)).sum());
        let (_, out) = self.allocate(&[tokens, &[merged]].concat(), self.dtype);
        self.push_matmul(Matmul {
            x,
            quantized: None,
            weight,
            bias,
            batches: Axis::held(batch),
            out,
        });

        let mut offset = 0;
        let outputs = shapes.map(|(to, _)| {
            let mut view = View::dense(Storage::Buffer(out.buffer), &[tokens, &to].concat());
            (view.offset, view.strides[tokens.len() - 1]) = (offset, out.pitch);
            view.partial = self.partial_of_sum(from, &[from, &to].concat());
            offset += Axis::held(&to);
            self.tensor(view)
        });
        for (layer, &output) in layers.iter().zip(&outputs) {
            self.tap(&layer.weight, output)?;
        }
        Ok(outputs)
    }
}

/// `up_proj`, of `model.layers.3.mlp.up_proj.weight`. An index is no name, so `to_out.0` is `to_out`.
fn layer_name(weight: &str) -> String {
    let mut names = weight.rsplit('.').skip(1);
    let name = names.find(|name| name.parse::<usize>().is_err());
    name.unwrap_or(weight).to_owned()
}

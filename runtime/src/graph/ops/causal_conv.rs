//! A depthwise causal convolution, which keeps the last inputs of each sequence.

use super::{Effect, Op, Operation};
use crate::core::{Dtype, Result};
use crate::graph::model::{Axis, CausalConv, Weight};
use crate::graph::{
    BufferId, Call, Cost, Matrix, Record, Recorder, StateId, StepSize, Tensor, WeightBuffer,
    WeightId,
};

/// Each column of `out` is the bias plus the last `taps` of `x`, oldest first, times its weights.
/// Weight and bias are in f32.
#[derive(Clone, Debug)]
pub(crate) struct CausalConv1d {
    pub x: Matrix,
    pub weight: WeightId,
    pub bias: Option<WeightId>,
    pub taps: usize,
    pub state: StateId,
    pub out: Matrix,
}

impl Operation for CausalConv1d {
    fn reads(&self) -> Vec<BufferId> {
        vec![self.x.buffer]
    }

    fn writes(&self) -> Vec<BufferId> {
        vec![self.out.buffer]
    }

    fn effect(&self) -> Effect {
        Effect::State
    }

    fn cost(&self, record: &Record, step: StepSize) -> Cost {
        Cost {
            weights: vec![(self.weight, 1.0)],
            ..Cost::of_state(self.state, record, step)
        }
    }

    fn calls(&self, _: &Record) -> Vec<Call> {
        vec![Call::named("convolve")]
    }
}

impl Recorder {
    #[doc(hidden)]
    pub fn causal_conv(&self, x: Tensor, layer: &CausalConv) -> Result<Tensor> {
        let weight_buffer =
            |weight: &Weight| self.weight_buffer(WeightBuffer::dense(weight, Dtype::F32));
        let (result, out) = self.allocate(&self.view(x).axes, self.dtype);
        let taps = Axis::held(&layer.weight.rows_and_columns().1);
        self.push(Op::CausalConv1d(CausalConv1d {
            x: self.narrow_matrix(x)?,
            weight: weight_buffer(&layer.weight),
            bias: layer.bias.as_ref().map(weight_buffer),
            taps,
            state: self.new_state(taps * out.width),
            out,
        }));
        Ok(result)
    }
}

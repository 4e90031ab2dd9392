//! Quantising the input of a matmul. No model asks for it: the pass `quantize_inputs` adds it.

use super::{Effect, Operation};
use crate::core::Packed;
use crate::graph::{BufferId, Call, Cost, Matrix, Record, StepSize, WeightId};

/// Quantised tokens, in a whole buffer of words.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct QuantizedRows {
    pub buffer: BufferId,
    pub packed: Packed,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct QuantizeInput {
    /// It is aligned.
    pub x: Matrix,
    /// The packed weight buffer whose first matrix has the scale, if that is static.
    pub scale: Option<WeightId>,
    pub out: QuantizedRows,
}

impl Operation for QuantizeInput {
    fn reads(&self) -> Vec<BufferId> {
        vec![self.x.buffer]
    }

    fn writes(&self) -> Vec<BufferId> {
        vec![self.out.buffer]
    }

    fn effect(&self) -> Effect {
        Effect::None
    }

    fn cost(&self, _: &Record, _: StepSize) -> Cost {
        Cost::default()
    }

    fn calls(&self, _: &Record) -> Vec<Call> {
        vec![Call::Quantize {
            format: self.out.packed.format.to_string(),
            keeps_input: false,
        }]
    }
}

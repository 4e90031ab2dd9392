//! Quantising the input of a matmul. No model asks for it: the pass `quantize_inputs` adds it.

use super::{Effect, Operation};
use crate::core::{Format, Packed};
use crate::graph::{BufferId, Call, Cost, Matrix, Record, StepSize, WeightId};

/// FP8 tokens, in a whole buffer of words.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct QuantizedRows {
    pub buffer: BufferId,
    pub packed: Packed,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum QuantizedInput {
    Fp8(QuantizedRows),
    /// No kernel here multiplies NVFP4 by NVFP4, so these have its values in the run's type.
    Nvfp4(Matrix),
}

impl QuantizedInput {
    pub fn format(self) -> Format {
        match self {
            Self::Fp8(rows) => rows.packed.format,
            Self::Nvfp4(_) => Format::NVFP4,
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct QuantizeInput {
    /// It is aligned.
    pub x: Matrix,
    /// The packed weight buffer whose first matrix has the scale, if that is static.
    pub scale: Option<WeightId>,
    pub out: QuantizedInput,
}

impl Operation for QuantizeInput {
    fn reads(&self) -> Vec<BufferId> {
        vec![self.x.buffer]
    }

    fn writes(&self) -> Vec<BufferId> {
        vec![match self.out {
            QuantizedInput::Fp8(rows) => rows.buffer,
            QuantizedInput::Nvfp4(rows) => rows.buffer,
        }]
    }

    fn effect(&self) -> Effect {
        Effect::None
    }

    fn cost(&self, _: &Record, _: StepSize) -> Cost {
        Cost::default()
    }

    fn calls(&self, _: &Record) -> Vec<Call> {
        vec![Call::Quantize {
            format: self.out.format().to_string(),
            keeps_input: false,
        }]
    }
}

//! What a step knows of each token, as numbers.

use super::{Effect, Op, Operation};
use crate::core::{Dtype, Result};
use crate::graph::{BufferId, Call, Cost, Matrix, Record, Recorder, StepSize, Tensor};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum TokenFact {
    Position,
    /// 1 if its sequence is longer than [`Record::short_context`], else 0.
    IsLong,
}

/// An f32 for each token.
#[derive(Clone, Debug)]
pub(crate) struct Positions {
    pub fact: TokenFact,
    pub out: Matrix,
}

impl Operation for Positions {
    fn reads(&self) -> Vec<BufferId> {
        Vec::new()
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
        vec![Call::named("positions")]
    }
}

impl Recorder {
    /// `f32[tokens]`, with each token's position in its sequence.
    pub fn token_position(&self) -> Result<Tensor> {
        Ok(self.of_tokens(TokenFact::Position))
    }

    pub(super) fn of_tokens(&self, fact: TokenFact) -> Tensor {
        if let Some(&(_, known)) = self
            .token_facts
            .borrow()
            .iter()
            .find(|known| known.0 == fact)
        {
            return known;
        }
        let (tensor, out) = self.allocate(&[self.tokens()], Dtype::F32);
        self.push(Op::Positions(Positions { fact, out }));
        self.token_facts.borrow_mut().push((fact, tensor));
        tensor
    }
}

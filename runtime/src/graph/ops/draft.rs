//! The hidden state that a step leaves for the MTP draft that follows it.

use super::{Effect, Op, Operation};
use crate::core::Result;
use crate::graph::model::Axis;
use crate::graph::{BufferId, Call, Cost, Matrix, Record, Recorder, StepSize, Tensor};

/// Keeps a row for each token, until the next step.
#[derive(Clone, Debug)]
pub(crate) struct SaveHidden {
    pub x: Matrix,
}

impl Operation for SaveHidden {
    fn reads(&self) -> Vec<BufferId> {
        vec![self.x.buffer]
    }

    fn writes(&self) -> Vec<BufferId> {
        Vec::new()
    }

    fn effect(&self) -> Effect {
        Effect::State
    }

    fn cost(&self, _: &Record, _: StepSize) -> Cost {
        Cost::default()
    }

    fn calls(&self, _: &Record) -> Vec<Call> {
        vec![Call::named("arrange")]
    }
}

/// The saved row that each token goes on from.
#[derive(Clone, Debug)]
pub(crate) struct LoadHidden {
    pub out: Matrix,
}

impl Operation for LoadHidden {
    fn reads(&self) -> Vec<BufferId> {
        Vec::new()
    }

    fn writes(&self) -> Vec<BufferId> {
        vec![self.out.buffer]
    }

    fn effect(&self) -> Effect {
        Effect::State
    }

    fn cost(&self, _: &Record, _: StepSize) -> Cost {
        Cost::default()
    }

    fn calls(&self, _: &Record) -> Vec<Call> {
        vec![Call::named("select")]
    }
}

impl Recorder {
    /// Keeps a row for each token, if a draft can follow.
    #[doc(hidden)]
    pub fn keep_state(&self, state: Tensor) -> Result<()> {
        if self.drafts {
            let rows = self.narrow_matrix(state)?;
            self.record.borrow_mut().kept_width = Some(rows.width);
            self.push(Op::SaveHidden(SaveHidden { x: rows }));
        }
        Ok(())
    }

    /// The row that was kept for the token before each of this step's.
    #[doc(hidden)]
    pub fn resume(&self, axes: &[Axis]) -> Tensor {
        let (state, out) = self.allocate(axes, self.dtype);
        self.push(Op::LoadHidden(LoadHidden { out }));
        state
    }
}

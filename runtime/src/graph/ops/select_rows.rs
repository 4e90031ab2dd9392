//! Keeping only the rows that need logits.

use super::{Effect, Op, Operation};
use crate::core::Result;
use crate::graph::model::Axis;
use crate::graph::recorder::View;
use crate::graph::{BufferId, Call, Cost, Matrix, Record, Recorder, StepSize, TOKENS, Tensor};

/// `out` has the type of `x`.
#[derive(Clone, Debug)]
pub(crate) struct SelectRows {
    pub x: Matrix,
    pub out: Matrix,
}

impl Operation for SelectRows {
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
        vec![Call::named("select")]
    }
}

impl Recorder {
    /// The rows whose logits the engine asked for.
    #[doc(hidden)]
    pub fn logit_rows(&self, tensor: Tensor) -> Result<Tensor> {
        let Some(rows) = self.bucket.logit_rows else {
            return Ok(tensor);
        };
        let x = self.matrix(tensor)?;
        let View {
            mut axes, partial, ..
        } = self.view(tensor);
        axes[0] = Axis::of_rows(TOKENS, rows);
        let (selected, out) = self.allocate(&axes, self.dtype_of(x));
        self.push(Op::SelectRows(SelectRows { x, out }));
        Ok(self.with_partial(selected, partial))
    }
}

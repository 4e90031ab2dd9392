//! Recording the state that one step leaves for the draft that follows it.

use super::Op;
use crate::core::Result;
use crate::graph::model::Axis;
use crate::graph::recorder::{Recorder, Tensor};

impl Recorder {
    /// Keeps a row for each token, if a draft can follow.
    #[doc(hidden)]
    pub fn keep_state(&self, state: Tensor) -> Result<()> {
        if self.drafts {
            let rows = self.narrow_matrix(state)?;
            self.record.borrow_mut().kept_width = Some(rows.width);
            self.push(Op::Keep(rows));
        }
        Ok(())
    }

    /// The row that was kept for the token before each of this step's.
    #[doc(hidden)]
    pub fn resume(&self, axes: &[Axis]) -> Tensor {
        let (state, out) = self.allocate(axes, self.dtype);
        self.push(Op::Resume(out));
        state
    }
}

//! Mamba's selective scan, whose state does not grow with a sequence.

use super::region::Storage;
use super::{Effect, Op, Operation};
use crate::core::{Dtype, Error, Result};
use crate::graph::model::Axis;
use crate::graph::recorder::View;
use crate::graph::{BufferId, Call, Cost, Matrix, Record, Recorder, StateId, StepSize, Tensor};

/// On the GPU, a block has a thread for each element of a channel's state.
const MAX_STATE_WIDTH: usize = 256;

/// Each column of `x` is a channel, with a vector `h` of state. For each token,
/// `h = exp(-exp(a_log) * dt) * h + dt * x * b`, and `out = h . c + d * x`.
///
/// Runs of channels make heads, which share `dt`, `a_log` and `d`. Runs of heads make groups, which
/// share `b` and `c`.
#[derive(Clone, Debug)]
pub(crate) struct SelectiveScan {
    pub x: Matrix,
    /// Of either type.
    pub dt: Matrix,
    pub a_log: Storage,
    pub b: Matrix,
    pub c: Matrix,
    pub d: Storage,
    pub groups: usize,
    /// Whether `a_log` has a value for each element of the state, as in Mamba-1.
    pub decays_apart: bool,
    pub state: StateId,
    pub out: Matrix,
}

impl SelectiveScan {
    pub fn heads(&self) -> usize {
        self.dt.width
    }

    /// The channels in a head.
    pub fn dim(&self) -> usize {
        self.x.width / self.heads()
    }

    pub fn state_width(&self) -> usize {
        self.b.width / self.groups
    }

    /// The elements of `a_log` for each head.
    pub fn rates(&self) -> usize {
        if self.decays_apart {
            self.state_width()
        } else {
            1
        }
    }
}

impl Operation for SelectiveScan {
    fn reads(&self) -> Vec<BufferId> {
        let rows = [self.x, self.dt, self.b, self.c].map(|rows| rows.buffer);
        let computed = [self.a_log, self.d]
            .into_iter()
            .filter_map(|stored| stored.buffer());
        rows.into_iter().chain(computed).collect()
    }

    fn writes(&self) -> Vec<BufferId> {
        vec![self.out.buffer]
    }

    fn effect(&self) -> Effect {
        Effect::State
    }

    fn cost(&self, record: &Record, step: StepSize) -> Cost {
        Cost::of_state(self.state, record, step)
    }

    fn calls(&self, _: &Record) -> Vec<Call> {
        vec![Call::named("scan")]
    }
}

impl Recorder {
    #[doc(hidden)]
    pub fn selective_scan(
        &self,
        x: Tensor,
        dt: Tensor,
        a_log: Tensor,
        b: Tensor,
        c: Tensor,
        d: Tensor,
    ) -> Result<Tensor> {
        let axes = self.view(b).axes;
        let (state, groups) = axes[1..].split_last().expect("`b` has an axis of state");
        if state.len > MAX_STATE_WIDTH {
            return Err(Error::Model(format!(
                "a scan's state has at most {MAX_STATE_WIDTH} elements, but `{}` has {}",
                state.name, state.len
            )));
        }
        let (result, out) = self.allocate(&self.view(x).axes, self.dtype);
        self.push(Op::SelectiveScan(SelectiveScan {
            x: self.narrow_matrix(x)?,
            dt: self.matrix(dt)?,
            a_log: self.stored_densely(a_log)?,
            b: self.narrow_matrix(b)?,
            c: self.narrow_matrix(c)?,
            d: self.stored_densely(d)?,
            groups: Axis::held(groups),
            decays_apart: self.view(a_log).axes.len() > self.view(d).axes.len(),
            state: self.new_state(out.width * state.len),
            out,
        }));
        Ok(result)
    }

    /// A weight buffer or a buffer that starts with the tensor's elements, in order.
    fn stored_densely(&self, tensor: Tensor) -> Result<Storage> {
        let view = self.view(tensor);
        let is_dense =
            view.offset == 0 && view.strides == View::dense(view.storage, &view.axes).strides;
        Ok(match is_dense {
            true => view.storage,
            false => self.view(self.copy(tensor, Dtype::F32)?).storage,
        })
    }
}

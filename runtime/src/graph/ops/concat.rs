//! Tensors that are parts of another, or made of others.

use super::region::Storage;
use super::{Effect, Op, Operation};
use crate::core::{Dtype, Result};
use crate::graph::model::Axis;
use crate::graph::recorder::{View, mismatch};
use crate::graph::{BufferId, Call, Cost, Matrix, Record, Recorder, StepSize, Tensor};

use crate::core::Error;

/// Lays pieces into the columns of `out`, and fills the rest with zeros.
#[derive(Clone, Debug)]
pub(crate) struct Arrange {
    /// Each with its first column, in order and not overlapping. They have the rows and the type
    /// of `out`.
    pub pieces: Vec<(usize, Matrix)>,
    pub out: Matrix,
}

impl Operation for Arrange {
    fn reads(&self) -> Vec<BufferId> {
        self.pieces.iter().map(|(_, piece)| piece.buffer).collect()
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
        vec![Call::named("arrange")]
    }
}

/// Whole buffers, one after the other. A back end may have had them written there.
#[derive(Clone, Debug)]
pub(crate) struct Stack {
    pub parts: Vec<BufferId>,
    pub out: BufferId,
}

impl Operation for Stack {
    fn reads(&self) -> Vec<BufferId> {
        self.parts.clone()
    }

    fn writes(&self) -> Vec<BufferId> {
        vec![self.out]
    }

    fn effect(&self) -> Effect {
        Effect::None
    }

    fn cost(&self, _: &Record, _: StepSize) -> Cost {
        Cost::default()
    }

    fn calls(&self, _: &Record) -> Vec<Call> {
        vec![Call::named("arrange")]
    }
}

impl Recorder {
    /// One index of an axis, or one part of a joined token axis. It takes no launch.
    #[doc(hidden)]
    pub fn pick(&self, tensor: Tensor, axis: Axis, index: i64) -> Result<Tensor> {
        let index = match usize::try_from(index) {
            Ok(index) if axis.numbers_rows || index < axis.whole => index,
            _ => {
                return Err(Error::Model(format!(
                    "the axis `{}` of {} has no index {index}",
                    axis.name, axis.whole
                )));
            }
        };
        let mut view = self.view(tensor);
        let place = view.axes.iter().position(|own| own.name == axis.name);
        let place = place.expect("the compiler has checked the axes");
        if axis.numbers_rows {
            let parts = self.sample.parts(axis.name);
            let skipped: usize = parts[..index].iter().map(|part| self.axis(part).len).sum();
            view.offset += skipped * view.strides[place];
            view.axes[place] = self.axis(parts[index]);
        } else {
            view.axes.remove(place);
            view.offset += index * view.strides.remove(place);
        }
        Ok(self.tensor(view))
    }

    /// The tokens of the parts, one after the other. Where the parts are the same columns of merged
    /// matmuls, it is those matmuls' whole results that are stacked, so that no column is copied.
    #[doc(hidden)]
    pub fn join_tokens(&self, tensors: &[Tensor], joined: Axis) -> Result<Tensor> {
        let mut parts = self.alike(tensors)?;
        parts.retain(|part| part.rows > 0);
        let mut axes = self.view(tensors[0]).axes;
        let tokens = Axis::rows_and_columns(&axes).0.len() - 1;
        axes[tokens] = joined;
        let Some(&first) = parts.first() else {
            return Ok(self.zero_view(&axes));
        };
        let lines_up = |part: &Matrix| {
            let len = self.record.borrow().buffers[part.buffer].len;
            (part.offset, part.pitch) == (first.offset, first.pitch)
                && len == part.rows * part.pitch
        };
        if !parts.iter().all(lines_up) {
            parts = Vec::from_iter(
                parts
                    .iter()
                    .map(|&part| self.arrange(vec![(0, part)], part.width)),
            );
        }
        let Matrix { offset, pitch, .. } = parts[0];
        let mut view = View::dense(Storage::Buffer(self.stack(&parts)), &axes);
        (view.offset, view.strides[tokens]) = (offset, pitch);
        Ok(self.tensor(view))
    }

    /// A buffer that holds those of the parts, which is made only once.
    fn stack(&self, parts: &[Matrix]) -> BufferId {
        let buffers = Vec::from_iter(parts.iter().map(|part| part.buffer));
        let known = self
            .record
            .borrow()
            .ops
            .iter()
            .rev()
            .find_map(|op| match op {
                Op::Stack(Stack { parts, out }) if *parts == buffers => Some(*out),
                _ => None,
            });
        known.unwrap_or_else(|| {
            let rows = parts.iter().map(|part| part.rows).sum();
            let out = self
                .new_matrix(rows, parts[0].pitch, self.dtype_of(parts[0]))
                .buffer;
            self.push(Op::Stack(Stack {
                parts: buffers,
                out,
            }));
            out
        })
    }

    /// Rows with these axes, made of the parts' rows side by side.
    #[doc(hidden)]
    pub fn merge(&self, tensors: &[Tensor], columns: &[Axis]) -> Result<Tensor> {
        let axes = Vec::from_iter(tensors.iter().map(|&part| self.view(part).axes));
        let (rows, _) = Axis::rows_and_columns(&axes[0]);
        let firsts = Vec::from_iter(axes.iter().map(|axes| axes[rows.len()]));
        if firsts.iter().map(|axis| axis.len).sum::<usize>() != columns[0].len {
            return Err(mismatch("joining", &firsts, &columns[..1]));
        }
        let merged = self.side_by_side(&self.alike(tensors)?);
        Ok(self.dense(merged, &[rows, columns].concat()))
    }

    pub(super) fn side_by_side(&self, parts: &[Matrix]) -> Matrix {
        let mut width = 0;
        let pieces = Vec::from_iter(parts.iter().map(|&part| {
            width += part.width;
            (width - part.width, part)
        }));
        self.arrange(pieces, width)
    }

    /// The tensors as rows of one type.
    fn alike(&self, tensors: &[Tensor]) -> Result<Vec<Matrix>> {
        let is_wide = |&tensor: &Tensor| self.dtype_of_tensor(tensor) == Dtype::F32;
        let any_wide = tensors.iter().any(is_wide);
        let rows = |tensor: &Tensor| match any_wide && !is_wide(tensor) {
            true => self.matrix(self.copy(*tensor, Dtype::F32)?),
            false => self.matrix(*tensor),
        };
        tensors.iter().map(rows).collect()
    }
}

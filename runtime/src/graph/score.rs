//! An attention's score function, as an expression that its kernel works out for each query and key.

use super::model::Axis;
use super::ops::{Operand, Storage};
use super::recorder::View;
use super::{Kernel, Recorder, Tensor};
use crate::core::{Error, Result};

/// A value that is used twice counts twice.
const MOST_TERMS: usize = 1024;

/// An operand here has an outer stride for each axis of the query heads.
#[derive(Clone, Debug)]
pub(crate) enum Score {
    /// The score, the query's position or the key's.
    Argument(usize),
    Stored(Operand),
    /// One result of a pointwise kernel.
    Maths {
        kernel: &'static Kernel,
        output: usize,
        inputs: Vec<Score>,
        scalars: Vec<f32>,
    },
    /// The table's one inner stride is that of the `len` entries.
    Lookup {
        table: Operand,
        len: usize,
        index: Box<Score>,
    },
}

impl Score {
    /// Itself, and all that it is made of.
    fn terms(&self) -> Vec<&Self> {
        let inputs = match self {
            Self::Argument(_) | Self::Stored(_) => &[],
            Self::Maths { inputs, .. } => &inputs[..],
            Self::Lookup { index, .. } => std::slice::from_ref(&**index),
        };
        inputs.iter().flat_map(Self::terms).chain([self]).collect()
    }

    pub fn operands(&self) -> impl Iterator<Item = &Operand> {
        self.terms().into_iter().filter_map(|term| match term {
            Self::Stored(operand) | Self::Lookup { table: operand, .. } => Some(operand),
            Self::Argument(_) | Self::Maths { .. } => None,
        })
    }
}

/// Of `[rows.., heads.., last]`.
pub(super) fn head_axes(axes: &[Axis]) -> &[Axis] {
    Axis::rows_and_columns(&axes[..axes.len() - 1]).1
}

impl Recorder {
    #[doc(hidden)]
    pub fn score_argument(&self, q: Tensor, keys: Axis, index: usize) -> Result<Tensor> {
        let mut axes = self.view(q).axes;
        *axes.last_mut().expect("a row has an axis") = keys;
        self.score_tensor(Score::Argument(index), &axes)
    }

    pub(super) fn score_maths<const N: usize>(
        &self,
        kernel: &'static Kernel,
        space: &[Axis],
        inputs: &[View],
        scalars: &[f32],
    ) -> Result<[Tensor; N]> {
        let inputs = Vec::from_iter(inputs.iter().map(|input| self.score_of(input, space)));
        let result = |output| {
            self.score_tensor(
                Score::Maths {
                    kernel,
                    output,
                    inputs: inputs.clone(),
                    scalars: scalars.to_vec(),
                },
                space,
            )
        };
        let results: Vec<_> = (0..N).map(result).collect::<Result<_>>()?;
        Ok(std::array::from_fn(|output| results[output]))
    }

    pub(super) fn score_lookup(&self, table: &View, index: &View, axis: Axis) -> Result<Tensor> {
        let lookup = Score::Lookup {
            table: Operand::new(table, head_axes(&index.axes), &[axis]),
            len: axis.len,
            index: Box::new(self.score_of(index, &index.axes)),
        };
        self.score_tensor(lookup, &index.axes)
    }

    pub(super) fn score_of(&self, view: &View, space: &[Axis]) -> Score {
        match view.storage {
            Storage::Score(id) => self.scores.borrow()[id].clone(),
            _ => Score::Stored(Operand::new(view, head_axes(space), &[])),
        }
    }

    fn score_tensor(&self, score: Score, axes: &[Axis]) -> Result<Tensor> {
        if score.terms().len() > MOST_TERMS {
            return Err(Error::Model(format!(
                "a score function has at most {MOST_TERMS} terms"
            )));
        }
        let scores = &mut *self.scores.borrow_mut();
        scores.push(score);
        Ok(self.tensor(View::dense(Storage::Score(scores.len() - 1), axes)))
    }
}

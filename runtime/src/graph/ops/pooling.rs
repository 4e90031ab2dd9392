//! What goes along each sample's token axis: its length, reductions and running sums.

use serde::{Deserialize, Serialize};

use super::{Effect, Op, Operation, PackingFact};
use crate::core::{Dtype, Error, Result};
use crate::graph::model::Axis;
use crate::graph::{BufferId, Call, Cost, Matrix, Record, Recorder, StepSize, Tensor};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum AlongTokens {
    Sum,
    Max,
    /// It has a row for each token.
    RunningSum,
}

/// What can be left of a sequence's rows before they leave the device.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) enum Pooled {
    First,
    Sum,
}

/// Column by column, in f32.
#[derive(Clone, Debug)]
pub(crate) struct ReduceTokens {
    pub kind: AlongTokens,
    pub x: Matrix,
    /// The start and the length of each sequence. Without them, all rows are one sample's.
    pub sequences: Option<[Matrix; 2]>,
    pub out: Matrix,
}

impl Operation for ReduceTokens {
    fn reads(&self) -> Vec<BufferId> {
        [&self.x]
            .into_iter()
            .chain(self.sequences.iter().flatten())
            .map(|rows| rows.buffer)
            .collect()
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
        vec![Call::named(match self.kind {
            AlongTokens::Sum => "sum of tokens",
            AlongTokens::Max => "max of tokens",
            AlongTokens::RunningSum => "cumsum",
        })]
    }
}

impl Recorder {
    #[doc(hidden)]
    pub fn token_count(&self, axis: Axis) -> Result<Tensor> {
        Ok(match self.sample.ragged() {
            Some(_) => self.packing_fact(PackingFact::Length),
            None => self.constant(vec![self.known_length(axis.name)? as f32], &[self.tokens()]),
        })
    }

    /// Notes the most tokens that a sample may have.
    #[doc(hidden)]
    pub fn limit(&self, x: Tensor, most: i64) -> Result<Tensor> {
        let (most, axis) = (most.max(0) as usize, self.view(x).axes[1].name);
        let length = self.sample.length(axis);
        if self.sample.ragged().is_some() {
            let context = &mut self.record.borrow_mut().context;
            *context = Some(most.min(context.unwrap_or(most)));
        } else if length > most {
            return Err(Error::Request(format!(
                "the axis `{axis}` has length {length}, but the model takes at most {most}"
            )));
        }
        Ok(x)
    }

    #[doc(hidden)]
    pub fn sum_tokens(&self, x: Tensor) -> Result<Tensor> {
        self.along_tokens(x, AlongTokens::Sum)
    }

    #[doc(hidden)]
    pub fn max_tokens(&self, x: Tensor) -> Result<Tensor> {
        self.along_tokens(x, AlongTokens::Max)
    }

    #[doc(hidden)]
    pub fn cumsum(&self, x: Tensor) -> Result<Tensor> {
        self.along_tokens(x, AlongTokens::RunningSum)
    }

    pub(super) fn pool(&self, x: Tensor, pooled: Pooled) -> Result<Tensor> {
        match pooled {
            Pooled::Sum => self.sum_tokens(x),
            Pooled::First => self.gathered(
                x,
                self.packing_fact(PackingFact::Start),
                self.view(x).axes[1],
            ),
        }
    }

    fn along_tokens(&self, x: Tensor, kind: AlongTokens) -> Result<Tensor> {
        let mut axes = self.view(x).axes;
        if kind != AlongTokens::RunningSum {
            axes.splice(..2, [self.tokens()]);
        }
        let (starts, lengths) = (
            self.packing_rows(PackingFact::Start)?,
            self.packing_rows(PackingFact::Length)?,
        );
        let (x, sequences) = (self.matrix(x)?, starts.zip(lengths).map(Into::into));
        let (result, out) = self.allocate(&axes, Dtype::F32);
        self.push(Op::ReduceTokens(ReduceTokens {
            kind,
            x,
            sequences,
            out,
        }));
        Ok(result)
    }
}

//! What the host gives a step, and what a dense model gives back.

use super::{Effect, Op, Operation, PackingFact};
use crate::core::{Dtype, Error, Result};
use crate::graph::model::Axis;
use crate::graph::{BufferId, Call, Cost, Matrix, Record, Recorder, StepSize, Tensor};

/// An input or a result of a dense model's entry.
#[derive(Clone, Debug)]
pub(crate) struct Port {
    pub name: &'static str,
    /// The axes of each dimension, as the caller holds it.
    pub stored: Vec<Vec<Axis>>,
    /// As the model holds it.
    pub axes: Vec<Axis>,
    pub rows: Matrix,
    /// Every element of an input that is left out.
    pub default: Option<f32>,
    /// The rows of the smallest table that an input indexes.
    pub ids_below: Option<usize>,
}

/// Values from the host. These come before all other operations.
#[derive(Clone, Debug)]
pub(crate) struct HostInput {
    pub source: InputSource,
    pub out: Matrix,
}

#[derive(Clone, Debug)]
pub(crate) enum InputSource {
    /// One of the sample's inputs, from this element on.
    Input(&'static str, usize),
    Constant(Vec<f32>),
    Packing(PackingFact),
    /// The position of the first token that only pads a language model's sequence.
    PaddingStart,
}

impl Operation for HostInput {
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
        vec![Call::named("arrange")]
    }
}

impl Recorder {
    /// This rank's run of a token axis.
    #[doc(hidden)]
    pub fn axis(&self, name: &'static str) -> Axis {
        Axis::of_rows(name, self.sample.held(name, self.rank.group))
    }

    #[doc(hidden)]
    pub fn input_tensor(
        &self,
        name: &'static str,
        stored: &[&[Axis]],
        axes: &[Axis],
        wide: bool,
        default: Option<f32>,
    ) -> Tensor {
        let axes = &self.packed(axes);
        let (tensor, out) = self.allocate(axes, if wide { Dtype::F32 } else { self.dtype });
        let (rows, columns) = Axis::rows_and_columns(axes);
        let first = rows.last().map_or(0, |tokens| self.first_token(*tokens));
        let source = InputSource::Input(name, first * Axis::held(columns));
        self.push(Op::HostInput(HostInput { source, out }));
        let port = Port {
            default,
            ..Port::new(name, stored, axes, out)
        };
        self.record.borrow_mut().inputs.push(port);
        tensor
    }

    #[doc(hidden)]
    pub fn output_tensor(
        &self,
        name: &'static str,
        tensor: Tensor,
        stored: &[&[Axis]],
    ) -> Result<()> {
        if self
            .record
            .borrow()
            .outputs
            .iter()
            .any(|it| it.name == name)
        {
            return Err(Error::Model(format!("two results are named `{name}`")));
        }
        let (mut tensor, mut stored) = (tensor, stored.to_vec());
        if let Some(pooled) = self
            .bucket
            .pooled
            .filter(|_| self.is_packed(&self.view(tensor).axes))
        {
            tensor = self.pool(tensor, pooled)?;
            stored.remove(1);
        }
        let rows = self.matrix(self.copy(tensor, Dtype::F32)?)?;
        let port = Port::new(name, &stored, &self.view(tensor).axes, rows);
        self.record.borrow_mut().outputs.push(port);
        Ok(())
    }

    /// For each element of `along`, its index along that axis, or along this `side` of it.
    #[doc(hidden)]
    pub fn position(&self, side: Axis, along: Axis) -> Result<Tensor> {
        if !along.numbers_rows {
            return Ok(self.known(along.run().map(|index| index as f32).collect(), &[along]));
        }
        if self.sample.ragged().is_some() {
            return Ok(self.packing_fact(PackingFact::Position));
        }
        let sides = self.sample.sides(along.name);
        let (period, step) = match sides.iter().position(|&name| name == side.name) {
            Some(n) => {
                let lengths = sides[n + 1..].iter().map(|name| self.known_length(name));
                (
                    self.known_length(side.name)?,
                    lengths.product::<Result<_>>()?,
                )
            }
            None => (usize::MAX, 1),
        };
        let first = self.first_token(along);
        let indices = (first..first + along.len).map(|index| (index / step % period) as f32);
        Ok(self.constant(indices.collect(), &[along]))
    }

    pub(super) fn constant(&self, values: Vec<f32>, axes: &[Axis]) -> Tensor {
        self.given_by_host(InputSource::Constant(values), axes)
    }

    pub(in crate::graph) fn given_by_host(&self, source: InputSource, axes: &[Axis]) -> Tensor {
        let (tensor, out) = self.allocate(axes, Dtype::F32);
        self.push(Op::HostInput(HostInput { source, out }));
        tensor
    }

    pub(super) fn known_length(&self, name: &str) -> Result<usize> {
        match self.sample.length(name) {
            0 => Err(Error::Request(format!(
                "nothing gives the axis `{name}` a length"
            ))),
            length => Ok(length),
        }
    }

    fn first_token(&self, axis: Axis) -> usize {
        match self.sample.is_split(axis.name) {
            true => self.sample.runs(axis.name, self.rank.group)[0].start,
            false => 0,
        }
    }
}

impl Port {
    fn new(name: &'static str, stored: &[&[Axis]], axes: &[Axis], rows: Matrix) -> Self {
        Self {
            name,
            stored: stored.iter().map(|axes| axes.to_vec()).collect(),
            axes: axes.to_vec(),
            rows,
            default: None,
            ids_below: None,
        }
    }
}

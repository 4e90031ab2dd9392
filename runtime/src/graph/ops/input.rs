//! Recording what the host gives a step, and what a diffusion model gives back.

use super::Op;
use crate::core::{Dtype, Error, Result};
use crate::exec::Sample;
use crate::graph::model::Axis;
use crate::graph::record::{Matrix, Record};
use crate::graph::recorder::{Recorder, Tensor};

/// An input or the result of a diffusion model's entry.
#[derive(Clone, Debug)]
pub(crate) struct Port {
    pub name: &'static str,
    /// The axes of each dimension, as the caller holds it.
    pub stored: Vec<Vec<Axis>>,
    /// As the model holds it.
    pub axes: Vec<Axis>,
    pub rows: Matrix,
}

/// Values from the host.
#[derive(Clone, Debug)]
pub(crate) struct Given {
    pub source: Source,
    pub out: Matrix,
}

#[derive(Clone, Debug)]
pub(crate) enum Source {
    /// One of the sample's inputs, from this element on.
    Input(&'static str, usize),
    Constant(Vec<f32>),
}

impl Given {
    /// Empty for an input that is left out, since it only passes through to a later stage.
    pub fn values<'a>(&'a self, sample: Option<&'a Sample>) -> &'a [f32] {
        match self.source {
            Source::Constant(ref values) => values,
            Source::Input(name, first) => match sample.and_then(|it| it.inputs.get(name)) {
                Some(input) => &input.0[first..][..self.out.elements()],
                None => &[],
            },
        }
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
    ) -> Tensor {
        let (tensor, out) = self.allocate(axes, if wide { Dtype::F32 } else { self.dtype });
        let (rows, columns) = Axis::rows_and_columns(axes);
        let first = rows.last().map_or(0, |tokens| self.first_token(*tokens));
        let source = Source::Input(name, first * Axis::held(columns));
        self.push(Op::Given(Given { source, out }));
        let port = Port::new(name, stored, axes, out);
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
        let rows = self.matrix(self.copy(tensor, Dtype::F32)?)?;
        let port = Port::new(name, stored, &self.view(tensor).axes, rows);
        self.record.borrow_mut().result = Some(port);
        Ok(())
    }

    /// For each element of `along`, its index along that axis, or along this `side` of it.
    #[doc(hidden)]
    pub fn position(&self, side: Axis, along: Axis) -> Result<Tensor> {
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
        let (tensor, out) = self.allocate(axes, Dtype::F32);
        let source = Source::Constant(values);
        self.push(Op::Given(Given { source, out }));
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
        match axis.numbers_rows {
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
        }
    }
}

/// Moves what the host gives to the front, and drops any of it that nothing reads.
pub(crate) fn hoist(record: &mut Record) {
    if record.ops.iter().any(|op| matches!(op, Op::Given(_))) {
        let readers = record.readers();
        (record.ops).retain(|op| !matches!(op, Op::Given(given) if readers[given.out.buffer] == 0));
        record.ops.sort_by_key(|op| !matches!(op, Op::Given(_)));
    }
}

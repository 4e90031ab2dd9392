//! Taking the elements of a table that a tensor of indices names.

use super::{Effect, Op, Operand, Operation, Storage};
use crate::core::Result;
use crate::graph::model::Axis;
use crate::graph::{BufferId, Call, Cost, Matrix, Record, Recorder, StepSize, Tensor};

/// An index is rounded down, and one outside the table stands for its nearer end.
#[derive(Clone, Debug)]
pub(crate) struct Lookup {
    /// The result's dimensions, which are the operands' outer ones.
    pub sizes: Vec<usize>,
    /// Its one inner stride is that of the `len` entries.
    pub table: Operand,
    pub len: usize,
    pub index: Operand,
    pub out: Matrix,
}

impl Operation for Lookup {
    fn reads(&self) -> Vec<BufferId> {
        [&self.table, &self.index]
            .into_iter()
            .filter_map(Operand::buffer)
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
        vec![Call::named("lookup")]
    }
}

impl Recorder {
    #[doc(hidden)]
    pub fn lookup(&self, table: Tensor, index: Tensor, axis: Axis) -> Result<Tensor> {
        let alike = self.alike_in_rows(&[table, index])?;
        self.gathered(alike[0], alike[1], axis)
    }

    pub(super) fn gathered(&self, table: Tensor, index: Tensor, axis: Axis) -> Result<Tensor> {
        let dtype = self.dtype_of_tensor(table);
        let (table, index) = (self.view(table), self.view(index));
        if let Storage::Score(_) = index.storage {
            return self.score_lookup(&table, &index, axis);
        }
        let is_new = |own: &&Axis| {
            !index
                .axes
                .iter()
                .chain([&axis])
                .any(|other| other.name == own.name)
        };
        let axes = Vec::from_iter(
            index
                .axes
                .iter()
                .chain(table.axes.iter().filter(is_new))
                .copied(),
        );
        let (result, out) = self.allocate(&axes, dtype);
        let mut entries = Operand::new(&table, &axes, &[axis]);
        // The index may run along the very axis that it chooses from, and packed sequences are a batch of one.
        for (stride, own) in entries.outer_strides.iter_mut().zip(&axes) {
            let is_single = |it: &Axis| it.name == own.name && it.len == 1;
            *stride *= usize::from(own.name != axis.name && !table.axes.iter().any(is_single));
        }
        self.push(Op::Lookup(Lookup {
            sizes: axes.iter().map(|axis| axis.len).collect(),
            table: entries,
            len: axis.len,
            index: Operand::new(&index, &axes, &[]),
            out,
        }));
        Ok(result)
    }
}

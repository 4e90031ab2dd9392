//! Adds the products of LoRA adapters to the elements of a tensor that a rank reads.

use crate::checkpoint::{Checkpoint, Update};
use crate::model::Weight;
use crate::{Error, Result};

/// An adapter's product for one stored matrix, as `left * right`.
pub(crate) struct Change {
    /// `[rows, rank]`, with the scales.
    left: Vec<f32>,
    /// `[rank, columns]`
    right: Vec<f32>,
    rank: usize,
    columns: usize,
}

/// Refuses an adapter whose product has another shape than the weight, which is stored as `name`.
pub(crate) fn check(checkpoint: &Checkpoint, name: &str, weight: &Weight) -> Result<()> {
    for Update { up, down, .. } in checkpoint.updates(name) {
        let found = [up.shape[0], down.shape[1..].iter().product()];
        let cause = match outputs_and_inputs(weight) {
            Some(needed) if needed == found => continue,
            Some(needed) => {
                format!("its product for `{name}` is {found:?}, but the layer is {needed:?}")
            }
            None => format!("`{name}` is not a matrix"),
        };
        return Err(Error::file(up.file, cause));
    }
    Ok(())
}

fn outputs_and_inputs(weight: &Weight) -> Option<[usize; 2]> {
    let [rows, columns] = weight.stored_shape().try_into().ok()?;
    Some(if weight.is_transposed() {
        [columns, rows]
    } else {
        [rows, columns]
    })
}

impl Change {
    /// One for each adapter that has the tensor. [`check`] has passed.
    pub fn all(checkpoint: &Checkpoint, name: &str, weight: &Weight) -> Vec<Self> {
        let change = |Update { up, down, scale }: Update| {
            let (rank, columns) = (down.shape[0], weight.stored_shape()[1]);
            let (mut left, right) = match weight.is_transposed() {
                true => (
                    transposed(&down.values(), rank),
                    transposed(&up.values(), columns),
                ),
                false => (up.values(), down.values()),
            };
            left.iter_mut().for_each(|value| *value *= scale);
            Self {
                left,
                right,
                rank,
                columns,
            }
        };
        checkpoint.updates(name).map(change).collect()
    }

    /// `values` are the stored matrix's elements from `first` on.
    pub fn add_to(&self, mut first: usize, mut values: &mut [f32]) {
        while !values.is_empty() {
            let (row, column) = (first / self.columns, first % self.columns);
            let in_row;
            (in_row, values) = values.split_at_mut(values.len().min(self.columns - column));
            let factors = &self.left[row * self.rank..][..self.rank];
            for (factor, terms) in factors.iter().zip(self.right.chunks(self.columns)) {
                for (value, term) in in_row.iter_mut().zip(&terms[column..]) {
                    *value += factor * term;
                }
            }
            first += in_row.len();
        }
    }
}

fn transposed(values: &[f32], rows: usize) -> Vec<f32> {
    let columns = values.len() / rows;
    let column = |first: usize| values[first..].iter().step_by(columns).copied();
    (0..columns).flat_map(column).collect()
}

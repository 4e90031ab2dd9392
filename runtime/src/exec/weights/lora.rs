//! Adds the products of LoRA adapters to the elements of a tensor that a rank reads.

use crate::checkpoint::adapter::{Factor, Update};
use crate::graph::model::PlaceInStack;

/// An adapter's product for one matrix, as `left * right`.
pub(super) struct Change {
    /// `[rows, rank]`, with the scales.
    left: Vec<f32>,
    /// `[rank, columns]`
    right: Vec<f32>,
    rank: usize,
    columns: usize,
    /// If the matrix is part of a tensor of stacked experts.
    stack: Option<PlaceInStack>,
}

impl Change {
    pub fn new(update: &Update, stack: Option<PlaceInStack>) -> Self {
        let (mut left, [rows, rank]) = (update.left.values(), update.left.shape);
        left.iter_mut().for_each(|value| *value *= update.scale);
        if update.swaps_halves {
            left.rotate_left(rows / 2 * rank);
        }
        let right = update.right.as_ref().map_or(vec![1.0], Factor::values);
        Self {
            columns: right.len() / rank,
            left,
            right,
            rank,
            stack,
        }
    }

    /// `values` are the stored tensor's elements from `first` on.
    pub fn add_to(&self, first: usize, mut values: &mut [f32]) {
        let mut first = self.stack.map_or(first, |stack| stack.own_index(first));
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

//! A rank's slice of one tensor, row by row, with the changes of any adapters.

use std::ops::Range;

use rayon::prelude::*;

use super::lora::Change;
use super::values::Values;
use crate::checkpoint::Checkpoint;
use crate::core::{Dtype, FP8, Result};
use crate::graph::model::Weight;
use crate::graph::{WeightBuffer, matching};

/// What one thread copies at a time.
pub(super) const TASK_BYTES: usize = 1 << 18;

pub(super) struct Slice<'a> {
    pub values: Values<'a>,
    changes: Vec<Change>,
    /// Where each row starts in the tensor, and its runs from there.
    pub rows: Vec<usize>,
    pub columns: Vec<Range<usize>>,
    /// If it is converted to FP8, the runs of all ranks. They give a row the same scale on each.
    whole_columns: Option<Vec<Range<usize>>>,
}

impl<'a> Slice<'a> {
    /// One expert's, of one of the weight buffer's weights.
    pub fn new(
        checkpoint: &'a Checkpoint,
        weight_buffer: &WeightBuffer,
        weight: &Weight,
        expert: usize,
    ) -> Result<Self> {
        let (any_expert, weight) = (weight, matching::for_expert(checkpoint, weight, expert));
        let is_stacked = weight.stored_shape().len() > any_expert.stored_shape().len();
        let change = |update| {
            Change::new(
                update,
                is_stacked.then(|| any_expert.place_in_stack(expert)),
            )
        };
        let changes = checkpoint
            .updates(&weight.name)
            .iter()
            .map(change)
            .collect();
        // Only a bare config has got this far without the tensor.
        let values = Values::stored(checkpoint, &weight)?.unwrap_or_else(|| {
            let quantized = weight_buffer.quantized.filter(|it| !it.is_converted);
            Values::random(&weight, quantized.map(|it| it.scheme))
        });
        let is_converted = weight_buffer.quantized.is_some_and(|it| it.is_converted);
        let (rows, columns) = weight.stored_runs();
        Ok(Self {
            values,
            changes,
            rows,
            columns,
            whole_columns: is_converted.then(|| weight.with_whole_rows().stored_runs().1),
        })
    }

    /// Fills `out` with rows from row `first` on, each followed by zeros.
    pub fn fill(&self, first: usize, dtype: Dtype, row_bytes: usize, out: &mut [u8]) {
        let tasks = out.par_chunks_mut(row_bytes).zip(&self.rows[first..]);
        tasks
            .with_min_len(TASK_BYTES.div_ceil(row_bytes))
            .for_each(|(mut out, &start)| {
                if self.changes.is_empty() && self.whole_columns.is_none() {
                    for run in &self.columns {
                        let filled = out
                            .split_off_mut(..run.len() * dtype.size())
                            .expect("the runs fit in a row");
                        self.values
                            .copy(start + run.start..start + run.end, dtype, filled);
                    }
                    return out.fill(0);
                }
                // This rounds only once, after all the changes.
                let (mut values, scale) = self.row(start);
                if let Some(scale) = scale {
                    values
                        .iter_mut()
                        .for_each(|value| *value = FP8.round(*value, scale));
                }
                out.fill(0);
                dtype.encode_all(&values, out);
            });
    }

    /// The row that starts here, and the scale that it is converted with.
    pub fn row(&self, start: usize) -> (Vec<f32>, Option<f32>) {
        let own = self.read(start, &self.columns);
        let scale = self
            .whole_columns
            .as_ref()
            .map(|whole| match *whole == self.columns {
                true => FP8.scale_for(&own),
                false => FP8.scale_for(&self.read(start, whole)),
            });
        (own, scale)
    }

    fn read(&self, start: usize, runs: &[Range<usize>]) -> Vec<f32> {
        let mut values = vec![0.0; runs.iter().map(Range::len).sum()];
        let mut rest = &mut values[..];
        for run in runs {
            let out = rest
                .split_off_mut(..run.len())
                .expect("there is room for each run");
            self.values.copy(
                start + run.start..start + run.end,
                Dtype::F32,
                bytemuck::cast_slice_mut(out),
            );
            self.changes
                .iter()
                .for_each(|change| change.add_to(start + run.start, out));
        }
        values
    }
}

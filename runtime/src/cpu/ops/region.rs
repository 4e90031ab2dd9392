//! Runs a fused region's Rust twin on each row.

use rayon::prelude::*;

use super::routing::combine;
use super::{Replay, Run};
use crate::core::{Dtype, Result, strided};
use crate::cpu::buffers::Buffers;
use crate::cpu::lanes::round;
use crate::graph::ops::{Operand, Region};
use crate::graph::{Output, Row};

/// About how many elements make one task.
const TASK_ELEMENTS: usize = 1 << 13;

impl Run for Region {
    fn run(&self, cx: &mut Replay, buffers: &Buffers, outputs: &mut [Vec<f32>]) -> Result<()> {
        let zeros = vec![0.0; self.width()];
        let combined = self.combine.map(|it| (it.input, combine(it, buffers)));
        let inputs = self
            .inputs
            .iter()
            .enumerate()
            .map(|(index, input)| match &combined {
                Some((at, combined)) if *at == index => combined,
                _ => cx.values(input.storage, buffers).unwrap_or(&zeros),
            });
        run_region(self, &Vec::from_iter(inputs), cx.dtype, outputs);
        Ok(())
    }
}

/// `inputs` and `outputs` are the whole storage of each operand.
pub(crate) fn run_region(
    region: &Region,
    inputs: &[&[f32]],
    dtype: Dtype,
    outputs: &mut [Vec<f32>],
) {
    let rows_per_task = TASK_ELEMENTS.div_ceil(region.width());
    let inputs = Vec::from_iter(region.inputs.iter().zip(inputs).map(|(operand, values)| {
        Input {
            values,
            row_starts: offsets(operand.offset, &region.outer, &operand.outer_strides),
            scattered: (!region.is_contiguous(operand))
                .then(|| offsets(0, &region.inner, &operand.inner_strides)),
        }
    }));

    let mut tasks: Vec<Vec<&mut [f32]>> = Vec::new();
    tasks.resize_with(region.rows().div_ceil(rows_per_task), Vec::new);
    for output in outputs.iter_mut() {
        let width = output.len() / region.rows();
        for (task, rows) in tasks
            .iter_mut()
            .zip(output.chunks_mut(rows_per_task * width))
        {
            task.push(rows);
        }
    }
    tasks
        .into_par_iter()
        .enumerate()
        .for_each(|(task, outputs)| {
            let first = task * rows_per_task;
            run_rows(
                region,
                &inputs,
                first..region.rows().min(first + rows_per_task),
                dtype,
                outputs,
            );
        });

    for ((output, operand), kind) in outputs
        .iter_mut()
        .zip(&region.outputs)
        .zip(region.output_kinds())
    {
        if kind != Output::PerRow && !region.is_contiguous(operand) {
            move_into_place(region, operand, output);
        }
    }
}

struct Input<'a> {
    values: &'a [f32],
    row_starts: Vec<usize>,
    /// Where a row's elements lie, unless side by side.
    scattered: Option<Vec<usize>>,
}

fn run_rows(
    region: &Region,
    inputs: &[Input],
    rows: std::ops::Range<usize>,
    dtype: Dtype,
    mut outputs: Vec<&mut [f32]>,
) {
    let width = region.width();
    // The rows of inputs that do not lie side by side, or that an earlier stage gives.
    let mut copies = vec![Vec::new(); inputs.len()];
    let mut results = Vec::from_iter(
        region
            .stages
            .iter()
            .map(|stage| vec![vec![0.0; width]; stage.stored.len()]),
    );
    for (index, row) in rows.enumerate() {
        for (input, copy) in inputs.iter().zip(&mut copies) {
            let values = &input.values[input.row_starts[row]..];
            copy.clear();
            copy.extend(
                input
                    .scattered
                    .iter()
                    .flatten()
                    .map(|&offset| values[offset]),
            );
        }
        for (stage, results) in region.stages.iter().zip(&mut results) {
            let read = |&n: &usize| match &copies[n][..] {
                [] => &inputs[n].values[inputs[n].row_starts[row]..][..width],
                copy => copy,
            };
            (stage.kernel.cpu)(&mut Row {
                width,
                inputs: stage.inputs.iter().map(read).collect(),
                scalars: &region.scalars[stage.first_scalar..],
                outputs: results.iter_mut().map(Vec::as_mut_slice).collect(),
            });
            for (n, result) in results.iter().enumerate() {
                let len = if stage.kernel.outputs[n] == Output::PerRow {
                    1
                } else {
                    width
                };
                if let Some(output) = stage.stored[n] {
                    outputs[output][index * len..][..len].copy_from_slice(&result[..len]);
                }
                if let Some(input) = stage.carried[n] {
                    copies[input].clear();
                    copies[input].extend(result[..len].iter().cycle().take(width));
                }
            }
        }
    }
    for (output, kind) in outputs.into_iter().zip(region.output_kinds()) {
        if kind == Output::Element {
            round(output, dtype);
        }
    }
}

/// Rows are computed side by side. Where a reduction is not over the last axes, they lie otherwise.
fn move_into_place(region: &Region, operand: &Operand, output: &mut [f32]) {
    let sizes = [&region.outer[..], &region.inner].concat();
    let strides = [&operand.outer_strides[..], &operand.inner_strides].concat();
    for (offset, value) in offsets(0, &sizes, &strides)
        .into_iter()
        .zip(Vec::from(&*output))
    {
        output[offset] = value;
    }
}

/// The offset of every index of a space, with the last dimension running fastest.
pub(super) fn offsets(start: usize, sizes: &[usize], strides: &[usize]) -> Vec<usize> {
    strided(
        start,
        sizes
            .iter()
            .zip(strides)
            .map(|(&size, &stride)| (0..size, stride)),
    )
}

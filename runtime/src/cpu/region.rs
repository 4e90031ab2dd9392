//! Runs a fused region's Rust twin on each row.

use rayon::prelude::*;

use super::lanes::round;
use crate::Dtype;
use crate::record::{Operand, Output, Region, Row};

/// About how many elements make one task.
const TASK_ELEMENTS: usize = 1 << 13;

/// `inputs` and `outputs` are the whole storage of each operand.
pub(super) fn run(region: &Region, inputs: &[&[f32]], dtype: Dtype, outputs: &mut [Vec<f32>]) {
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
        .zip(region.kernel.outputs)
    {
        if *kind != Output::PerRow && !region.is_contiguous(operand) {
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
    let mut gathered = vec![Vec::new(); inputs.len()];
    for (index, row) in rows.clone().enumerate() {
        let inputs = inputs.iter().zip(&mut gathered).map(|(input, gathered)| {
            let values = &input.values[input.row_starts[row]..];
            let Some(offsets) = &input.scattered else {
                return &values[..width];
            };
            gathered.clear();
            gathered.extend(offsets.iter().map(|&offset| values[offset]));
            gathered
        });
        let outputs = outputs.iter_mut().map(|output| {
            let width = output.len() / rows.len();
            &mut output[index * width..][..width]
        });
        let (inputs, outputs) = (inputs.collect(), outputs.collect());
        (region.kernel.cpu)(&mut Row {
            width,
            inputs,
            scalars: &region.scalars,
            outputs,
        });
    }
    for (output, kind) in outputs.into_iter().zip(region.kernel.outputs) {
        if *kind == Output::Element {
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
fn offsets(start: usize, sizes: &[usize], strides: &[usize]) -> Vec<usize> {
    sizes
        .iter()
        .zip(strides)
        .fold(vec![start], |offsets, (&size, &stride)| {
            let along = |offset| (0..size).map(move |index| offset + index * stride);
            offsets.into_iter().flat_map(along).collect()
        })
}

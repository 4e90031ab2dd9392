//! Lays a rank's slices of quantised tensors out as one packed matrix.

use rayon::prelude::*;

use super::quantized_values::QuantizedValues;
use super::slice::{Slice, TASK_BYTES};
use super::values::Values;
use crate::checkpoint::Checkpoint;
use crate::core::{Layout, Packed, Result, Tiled, encode_fp8, write_f32};
use crate::graph::quantization::columns;
use crate::graph::{WeightBuffer, matching};

pub(super) fn fill(
    checkpoint: &Checkpoint,
    weight_buffer: &WeightBuffer,
    expert: usize,
    layout: Layout,
    out: &mut [u8],
) -> Result<()> {
    let slices = weight_buffer
        .weights()
        .map(|weight| Slice::new(checkpoint, weight_buffer, weight, expert));
    let slices = slices.collect::<Result<Vec<_>>>()?;
    match layout {
        Layout::Packed(packed) => fill_fp8(&slices, packed, out),
        Layout::Tiled(tiled) => fill_tiles(&slices, tiled, out),
    }
    if expert == weight_buffer.experts().start {
        write_f32(
            out,
            layout.input_scale_at(),
            input_scale(checkpoint, weight_buffer, &slices)?,
        );
    }
    Ok(())
}

fn quantized<'s, 'a>(slice: &'s Slice<'a>) -> &'s QuantizedValues<'a> {
    match &slice.values {
        Values::Quantized(quantized) => quantized,
        _ => unreachable!("no conversion has blocks"),
    }
}

fn fill_fp8(slices: &[Slice], packed: Packed, out: &mut [u8]) {
    let rows = Vec::from_iter(
        slices
            .iter()
            .flat_map(|slice| slice.rows.iter().map(move |&start| (slice, start))),
    );
    out[packed.block_scales_at()..].fill(0);
    let tasks = out[..packed.block_scales_at()]
        .par_chunks_mut(packed.width)
        .zip(&rows);
    let row_scales: Vec<f32> = (tasks.with_min_len(TASK_BYTES.div_ceil(packed.width)))
        .map(|(out, &(slice, start))| fill_fp8_row(slice, start, out))
        .collect();
    let Some(block) = packed.format.block else {
        return out[packed.row_scales_at()..packed.input_scale_at()]
            .copy_from_slice(bytemuck::cast_slice(&row_scales));
    };
    let scales =
        out[packed.block_scales_at()..packed.row_scales_at()].chunks_mut(packed.scale_pitch());
    for (scales, &(slice, start)) in scales.zip(rows.iter().step_by(packed.block_rows)) {
        let firsts = slice
            .columns
            .iter()
            .flat_map(|run| run.clone().step_by(block.columns));
        for (first, at) in firsts.zip((0..).step_by(size_of::<f32>())) {
            let values = quantized(slice);
            let (row, column) = values.locate(start + first);
            write_f32(scales, at, values.block_scale(row, values.group(column)));
        }
    }
}

/// Returns the row's scale.
fn fill_fp8_row(slice: &Slice, start: usize, mut out: &mut [u8]) -> f32 {
    let Values::Quantized(quantized) = &slice.values else {
        let (values, scale) = slice.row(start);
        let scale = scale.expect("what is packed is quantised, or is converted");
        encode_fp8(&values, scale, out);
        return scale;
    };
    for run in &slice.columns {
        let filled = out.split_off_mut(..run.len());
        quantized.copy(start + run.start, filled.expect("the runs fit in a row"));
    }
    quantized.row_scale(quantized.locate(start).0)
}

/// Merged layers have the same columns and groups, so those of the first row serve for all.
fn fill_tiles<'s, 'a>(slices: &'s [Slice<'a>], tiled: Tiled, out: &mut [u8]) {
    let first = slices
        .iter()
        .find(|slice| !slice.rows.is_empty())
        .expect("a matrix without rows has no bytes");
    let start = first.rows[0];
    let held = first.columns.iter().cloned().flatten();
    let held = Vec::from_iter(held.map(|at| quantized(first).locate(start + at).1));
    let groups = columns::groups_of(&held, tiled.format, quantized(first).groups());
    let order = columns::order(tiled, &groups);
    // A filler meets an input of zero, so any column serves for it.
    let sources = Vec::from_iter(order.iter().map(|&column| column.max(0) as usize));
    let block_groups = Vec::from_iter(
        sources
            .iter()
            .step_by(tiled.block_columns)
            .map(|&it| groups[it] as usize),
    );
    let places_in = |slice: &Slice| {
        Vec::from_iter(
            sources
                .iter()
                .map(|&it| quantized(slice).place_of(held[it])),
        )
    };
    let places = Vec::from_iter(slices.iter().map(places_in));
    let of_slice = |(slice, places): (&'s Slice<'a>, _)| {
        slice
            .rows
            .iter()
            .map(move |&start| (quantized(slice), start, places))
    };
    let rows = Vec::from_iter(slices.iter().zip(&places).flat_map(of_slice));

    let (strips, rest) = out.split_at_mut(tiled.row_scales_at());
    rest.fill(0);
    let scales = rest.par_chunks_mut(Tiled::ROWS * size_of::<f32>());
    let tasks = strips
        .par_chunks_mut(tiled.strip_bytes())
        .zip(scales)
        .zip(rows.par_chunks(Tiled::ROWS));
    tasks.for_each(|((strip, scales), rows)| {
        strip.fill(0);
        let mut read = tiled.empty_row();
        for (index, &(values, start, places)) in rows.iter().enumerate() {
            let (row, _) = values.locate(start);
            values.codes(row, places, &mut read.codes);
            for (block, &group) in block_groups.iter().enumerate() {
                read.scales[block] = values.block_scale(row, group);
                read.zero_points[block] = values.zero_point(row, group);
            }
            read.row_scale = values.row_scale(row);
            write_f32(
                scales,
                index * size_of::<f32>(),
                tiled.write_row(index, &mut read, strip),
            );
        }
    });
    if tiled.is_reordered {
        out[tiled.order_at()..][..size_of_val(&order[..])]
            .copy_from_slice(bytemuck::cast_slice(&order));
    }
}

/// An input is quantised once for merged layers and for all experts, so the largest scale serves.
fn input_scale(
    checkpoint: &Checkpoint,
    weight_buffer: &WeightBuffer,
    slices: &[Slice],
) -> Result<f32> {
    let mut largest = 0f32;
    for (weight, slice) in weight_buffer.weights().zip(slices) {
        let Values::Quantized(quantized) = &slice.values else {
            continue;
        };
        let Some(own) = quantized.input_scale() else {
            continue;
        };
        largest = largest.max(own);
        let experts = weight
            .experts
            .filter(|_| matches!(quantized, QuantizedValues::Stored(_)));
        for expert in experts.into_iter().flat_map(|experts| 0..experts.whole) {
            let weight = matching::for_expert(checkpoint, weight, expert);
            let scale = matching::quantized(checkpoint, &weight)?.and_then(|it| it.input_scale);
            largest = largest.max(scale.unwrap_or(0.0));
        }
    }
    Ok(largest)
}

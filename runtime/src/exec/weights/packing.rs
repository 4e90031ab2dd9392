//! Lays a rank's slices of quantised tensors out as one packed matrix.

use rayon::prelude::*;

use super::slice::{Slice, TASK_BYTES};
use super::values::{QuantizedValues, Values};
use crate::checkpoint::Checkpoint;
use crate::core::{Element, FP8, Format, Packed, Result, encode_fp8, fp4_word, write_f32};
use crate::graph::{WeightBuffer, matching};

pub(super) fn fill(
    checkpoint: &Checkpoint,
    weight_buffer: &WeightBuffer,
    expert: usize,
    packed: Packed,
    out: &mut [u8],
) -> Result<()> {
    let slices = weight_buffer
        .weights()
        .map(|weight| Slice::new(checkpoint, weight_buffer, weight, expert));
    let slices = slices.collect::<Result<Vec<_>>>()?;
    let rows = Vec::from_iter(
        slices
            .iter()
            .flat_map(|slice| slice.rows.iter().map(move |&start| (slice, start))),
    );
    out[packed.block_scales_at()..].fill(0);

    let tasks = out[..packed.block_scales_at()]
        .par_chunks_mut(packed.row_bytes())
        .zip(&rows);
    let row_scales: Vec<f32> = (tasks.with_min_len(TASK_BYTES.div_ceil(packed.row_bytes())))
        .map(|(quantized, &(slice, start))| fill_quantized(slice, start, packed.format, quantized))
        .collect();
    if packed.format.block.is_some() {
        let tasks = out[packed.block_scales_at()..packed.row_scales_at()]
            .par_chunks_mut(packed.scale_pitch());
        tasks
            .zip(rows.par_iter().step_by(packed.block_rows))
            .for_each(|(scales, &(slice, start))| {
                fill_block_scales(slice, start, packed.format, scales)
            });
    }
    if packed.format.has_row_scales {
        out[packed.row_scales_at()..packed.input_scale_at()]
            .copy_from_slice(bytemuck::cast_slice(&row_scales));
    }
    if expert == weight_buffer.experts().start {
        write_f32(
            out,
            packed.input_scale_at(),
            input_scale(checkpoint, weight_buffer, &slices)?,
        );
    }
    Ok(())
}

/// Returns the row's scale.
fn fill_quantized(slice: &Slice, start: usize, format: Format, out: &mut [u8]) -> f32 {
    let Values::Quantized(quantized) = &slice.values else {
        let (values, scale) = slice.row(start);
        let scale = scale.expect("what is packed is quantised, or is converted");
        encode_fp8(&values, scale, out);
        return scale;
    };
    let mut rest = &mut out[..];
    for run in &slice.columns {
        let filled = rest.split_off_mut(..run.len() / format.values_per_byte());
        quantized.copy(start + run.start, filled.expect("the runs fit in a row"));
    }
    rest.fill(0);
    if format.element == Element::E2M1 {
        for word in out.as_chunks_mut::<4>().0 {
            *word = fp4_word(|index| word[index / 2] >> (index % 2 * 4) & 15);
        }
    }
    quantized.row_scale(start)
}

fn fill_block_scales(slice: &Slice, start: usize, format: Format, out: &mut [u8]) {
    let Values::Quantized(quantized) = &slice.values else {
        unreachable!("no conversion has blocks")
    };
    let firsts = slice
        .columns
        .iter()
        .flat_map(|run| run.clone().step_by(format.block_columns()));
    for (column, out) in firsts.zip(out.chunks_mut(format.block_scale_bytes())) {
        match (quantized.block_scale(start + column), out) {
            (scale, [code]) => *code = FP8.encode(scale),
            (scale, out) => write_f32(out, 0, scale),
        }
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
            if let Some((name, tensor)) = matching::find(checkpoint, &weight) {
                let scale = checkpoint
                    .quantized(name, tensor)?
                    .and_then(|quantized| quantized.input_scale);
                largest = largest.max(scale.unwrap_or(0.0));
            }
        }
    }
    Ok(largest)
}

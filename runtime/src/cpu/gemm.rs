//! `x * weight^T + bias`.

use std::cell::{Cell, RefCell};
use std::ops::Range;

use pulp::{Arch, Simd, WithSimd};
use rayon::prelude::*;

use super::buffers::Rows;
use super::lanes::{Element, LANES, round};
use super::sgemm::{add_matmul, aligned, transpose};
use super::tiles::{self, Tile};
use super::weights::{Elements, Weights};
use crate::core::Dtype;

/// Up to this many rows, the time goes on reading the weights, and transposing the input would not pay.
const FEW_ROWS: usize = 24;
/// The tokens that are transposed together, and the weight rows that one task widens.
const PANEL: usize = 64;
const TASK_ROWS: usize = 96;
/// How many weight rows the streaming kernel reads side by side.
const STREAMS: usize = 4;
/// The fewest weights that are worth handing to another thread.
const MIN_TASK_WEIGHTS: usize = 1 << 15;

/// Multiplies by a `run` of the weight buffer's rows. The bias has an element for each row of the weight buffer.
/// Any `row_scales` multiply the rows of `x`.
pub(super) fn matmul(
    (x, row_scales): (Rows, &[f32]),
    (weights, run): (&Weights, Range<usize>),
    bias: Option<&[f32]>,
    batches: usize,
    dtype: Dtype,
    out: &mut [f32],
) {
    let columns = run.len();
    // Several tasks for each thread, so that a slow thread holds nobody up.
    let tasks = 4 * rayon::current_num_threads();
    let (height, width) = if batches > 1 {
        (x.rows, columns / batches)
    } else if x.rows <= FEW_ROWS && weights.layout.is_none() {
        let width = columns.div_ceil(tasks).max(MIN_TASK_WEIGHTS / x.width);
        (x.rows, width.next_multiple_of(STREAMS))
    } else {
        // Each band of rows widens the weights again, so bands stay tall.
        let bands = tasks.div_ceil(columns.div_ceil(TASK_ROWS));
        (x.rows.div_ceil(bands).next_multiple_of(PANEL), TASK_ROWS)
    };
    let mut memory = PANELS.take();
    let panels = if x.rows > FEW_ROWS {
        transposed_panels(x, &mut memory)
    } else {
        Vec::new()
    };
    let tiles = tiles::cut(out, columns, height, width).into_par_iter();
    tiles.with_max_len(1).for_each(|mut tile| {
        let (batch, depth) = (tile.first_column / (columns / batches), x.width / batches);
        let x = Rows {
            values: &x.values[tile.first_row * x.pitch + batch * depth..],
            rows: tile.rows.len(),
            width: depth,
            ..x
        };
        tile.first_column += run.start;
        match weights.elements() {
            _ if !panels.is_empty() => SCRATCH.with_borrow_mut(|scratch| {
                let (panels, terms) = (
                    &panels[tile.first_row / PANEL..],
                    batch * depth..(batch + 1) * depth,
                );
                blocked(panels, terms, weights, scratch, &mut tile)
            }),
            Elements::F32(elements) => streamed(x, elements, weights.pitch, &mut tile),
            Elements::Bf16(elements) => streamed(x, elements, weights.pitch, &mut tile),
            Elements::F16(elements) => streamed(x, elements, weights.pitch, &mut tile),
            Elements::Packed(_) => SCRATCH.with_borrow_mut(|Scratch { panel, .. }| {
                let (pitch, values) = (weights.pitch, widened(weights, &tile, panel));
                Arch::new().dispatch(Streamed {
                    x,
                    weights: values,
                    pitch,
                    out: &mut tile.rows,
                });
            }),
        }
        for (index, row) in (tile.first_row..).zip(tile.rows) {
            if weights.layout.is_some() {
                let scale = row_scales.get(index).copied().unwrap_or(1.0);
                for (column, sum) in (tile.first_column..).zip(&mut *row) {
                    *sum *= scale * weights.row_scale(column);
                }
            }
            if let Some(bias) = bias {
                row.iter_mut()
                    .zip(&bias[tile.first_column..])
                    .for_each(|(sum, bias)| *sum += bias);
            }
            round(row, dtype);
        }
    });
    PANELS.set(memory);
}

thread_local! {
    /// Fresh memory would cost a page fault for every few tokens.
    static PANELS: Cell<Vec<f32>> = Cell::default();
    /// Kept from one matmul to the next, so that it stays in the cache of its core.
    static SCRATCH: RefCell<Scratch> = RefCell::default();
}

#[derive(Default)]
struct Scratch {
    panel: Vec<f32>,
    sums: Vec<f32>,
}

fn widened<'a>(weights: &Weights, tile: &Tile, panel: &'a mut Vec<f32>) -> &'a [f32] {
    panel.resize(tile.width() * weights.pitch, 0.0);
    weights.widen_into(tile.first_column, panel);
    panel
}

/// Each has a column for each of up to [`PANEL`] rows of `x`.
fn transposed_panels<'a>(x: Rows, memory: &'a mut Vec<f32>) -> Vec<&'a [f32]> {
    let panels =
        aligned(memory, x.rows.next_multiple_of(LANES) * x.width).par_chunks_mut(PANEL * x.width);
    let fill = |(index, panel): (usize, &'a mut [f32])| {
        let (x, tokens) = (x.skip(index * PANEL).take(PANEL), panel.len() / x.width);
        if x.rows < tokens {
            panel.fill(0.0);
        }
        transpose(x, &mut Vec::from_iter(panel.chunks_mut(tokens)));
        &*panel
    };
    panels.enumerate().map(fill).collect()
}

fn blocked(
    panels: &[&[f32]],
    terms: Range<usize>,
    weights: &Weights,
    Scratch { panel, sums }: &mut Scratch,
    tile: &mut Tile,
) {
    let (rows, pitch) = (tile.width(), weights.pitch);
    let values = match weights.elements() {
        Elements::F32(elements) => &elements[tile.first_column * pitch..],
        _ => widened(weights, tile, panel),
    };
    let weights = Rows {
        values,
        rows,
        width: terms.len(),
        pitch,
    };
    for (outs, x) in tile.rows.chunks_mut(PANEL).zip(panels) {
        let tokens = outs.len().next_multiple_of(LANES);
        let sums = aligned(sums, rows * tokens);
        sums.fill(0.0);
        add_matmul(
            weights.into(),
            &x[terms.start * tokens..terms.end * tokens],
            sums,
        );
        transpose(
            Rows {
                values: sums,
                rows,
                width: outs.len(),
                pitch: tokens,
            },
            outs,
        );
    }
}

fn streamed<E: Element>(x: Rows, elements: &[E], pitch: usize, tile: &mut Tile) {
    let weights = &elements[tile.first_column * pitch..];
    Arch::new().dispatch(Streamed {
        x,
        weights,
        pitch,
        out: &mut tile.rows,
    });
}

/// Reads each weight from memory once, and widens it in a register.
struct Streamed<'a, 'b, E> {
    x: Rows<'a>,
    weights: &'a [E],
    pitch: usize,
    out: &'a mut [&'b mut [f32]],
}

impl<E: Element> WithSimd for Streamed<'_, '_, E> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(mut self, simd: S) {
        // Each stream has its own run of rows: the prefetcher follows one stream in a memory page.
        let width = self.out[0].len();
        let run = width.div_ceil(STREAMS);
        for step in 0..run {
            let columns = std::array::from_fn(|stream| (stream * run + step).min(width - 1));
            for row in (0..self.x.rows).step_by(4) {
                match self.x.rows - row {
                    1 => self.dots::<S, 1>(simd, row, columns),
                    2 => self.dots::<S, 2>(simd, row, columns),
                    3 => self.dots::<S, 3>(simd, row, columns),
                    _ => self.dots::<S, 4>(simd, row, columns),
                }
            }
        }
    }
}

impl<E: Element> Streamed<'_, '_, E> {
    /// Computes these columns of `ROWS` rows.
    #[inline(always)]
    fn dots<S: Simd, const ROWS: usize>(
        &mut self,
        simd: S,
        first_row: usize,
        columns: [usize; STREAMS],
    ) {
        let depth = self.x.width;
        let whole = depth / LANES;
        let (all, pitch) = (self.weights, self.pitch);
        let weight_row = |stream: usize| &all[columns[stream] * pitch..][..depth];
        // Plain loops over slices of one known length leave no bounds check in the hot loop.
        let mut weights: [&[[E; LANES]]; STREAMS] = [&[]; STREAMS];
        for (stream, weights) in weights.iter_mut().enumerate() {
            *weights = &weight_row(stream).as_chunks().0[..whole];
        }
        let mut x: [&[[f32; LANES]]; ROWS] = [&[]; ROWS];
        for (row, x) in x.iter_mut().enumerate() {
            *x = &self.x.row(first_row + row).as_chunks().0[..whole];
        }

        let mut sums = [[simd.splat_f32s(0.0); ROWS]; STREAMS];
        for index in 0..whole {
            for stream in 0..STREAMS {
                let mut widened = [0.0; LANES];
                for (wide, narrow) in widened.iter_mut().zip(weights[stream][index]) {
                    *wide = narrow.widen();
                }
                for (sum, x) in sums[stream].iter_mut().zip(x) {
                    let [weights, x] = [S::as_simd_f32s(&widened).0, S::as_simd_f32s(&x[index]).0];
                    for (&weights, &x) in weights.iter().zip(x) {
                        *sum = simd.mul_add_e_f32s(weights, x, *sum);
                    }
                }
            }
        }
        for stream in 0..STREAMS {
            for (row, &sum) in (first_row..).zip(&sums[stream]) {
                let mut sum = simd.reduce_sum_f32s(sum);
                for index in whole * LANES..depth {
                    sum += self.x.row(row)[index] * weight_row(stream)[index].widen();
                }
                self.out[row][columns[stream]] = sum;
            }
        }
    }
}

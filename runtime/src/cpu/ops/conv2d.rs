//! 2-D convolution, by im2col on some pixels at a time, and upsampling.

use rayon::prelude::*;

use super::{Replay, Run};
use crate::core::Result;
use crate::cpu::buffers::{Buffers, Rows};
use crate::cpu::gemm::matmul;
use crate::graph::ops::{Convolution, Matmul, Upsample};

const PIXELS_AT_ONCE: usize = 1024;

impl Run for Convolution {
    fn run(&self, cx: &mut Replay, buffers: &Buffers, outputs: &mut [Vec<f32>]) -> Result<()> {
        let Matmul {
            x,
            weight,
            bias,
            out,
            ..
        } = self.matmul;
        let (x, weights, bias) = (
            buffers.rows(x),
            &cx.weights[weight],
            bias.map(|it| cx.weights[it].as_f32()),
        );
        let (taps, mut windows) = (self.size * self.size, Vec::new());
        let (width, runs) = (
            taps * x.width,
            outputs[0].chunks_mut(PIXELS_AT_ONCE * out.width),
        );
        for (first, run) in (0..).step_by(PIXELS_AT_ONCE).zip(runs) {
            let rows = run.len() / out.width;
            windows.resize(rows * width, 0.0);
            let pieces = windows
                .par_chunks_mut(x.width)
                .enumerate()
                .with_min_len(PIXELS_AT_ONCE);
            pieces.for_each(
                |(at, piece)| match self.source(first + at / taps, at % taps) {
                    Some(row) => piece.copy_from_slice(x.row(row)),
                    None => piece.fill(0.0),
                },
            );
            let windows = Rows {
                values: &windows,
                rows,
                width,
                pitch: width,
            };
            matmul(
                (windows, &[]),
                (weights, 0..weights.rows()),
                bias,
                1,
                cx.dtype,
                run,
            );
        }
        Ok(())
    }
}

impl Run for Upsample {
    fn run(&self, _: &mut Replay, buffers: &Buffers, outputs: &mut [Vec<f32>]) -> Result<()> {
        let x = buffers.rows(self.x);
        for (pixel, out) in outputs[0].chunks_mut(x.width).enumerate() {
            out.copy_from_slice(x.row(self.source(pixel)));
        }
        Ok(())
    }
}

//! What a GPU achieves at best, measured.

use std::time::Instant;

use super::cards::card;
use crate::core::{Dtype, Options, Result, uniform};
use crate::cuda::compile::cubins::cubin;
use crate::cuda::ops::utility::sweep;
use crate::cuda::sys::{Blas, Function, Gemm, Gpu, Memory, Pinned, Rows};

/// Many times any L2.
const READ_BYTES: usize = 1 << 30;
const SIDE: usize = 8192;
const RUNS: usize = 10;

/// The speed of a kernel that only reads, and that of a large GEMM in bf16.
#[derive(Clone, Copy, Debug, serde::Serialize)]
pub struct Ceilings {
    pub gb_per_s: f64,
    pub tflop_per_s: f64,
}

impl Ceilings {
    /// Of the first rank's GPU.
    pub fn measure(options: &Options) -> Result<Self> {
        let gpu = Gpu::open(card(options, options.only_rank.unwrap_or(0), 0)?)?;
        let seconds = |launch: &dyn Fn() -> Result<()>| -> Result<f64> {
            launch().and_then(|()| gpu.synchronize())?;
            let started = Instant::now();
            (0..RUNS).try_for_each(|_| launch())?;
            gpu.synchronize()
                .map(|()| started.elapsed().as_secs_f64() / RUNS as f64)
        };
        let memory = Memory::zeroed(&gpu, READ_BYTES)?;
        let read = sweep(memory.address, READ_BYTES);
        let function = Function::load(
            &gpu,
            &cubin(&read.source, gpu.card.target.sm)?,
            read.source.name,
        )?;
        let reading = seconds(&|| read.start(&function, gpu.stream, false))?;

        // Tensor cores run faster on zeros.
        let (dtype, matrix_bytes) = (Dtype::Bf16, SIDE * SIDE * Dtype::Bf16.size());
        let values = Vec::from_iter((0..1 << 20).map(|index| uniform(0, index) - 0.5));
        let noise_bytes = values.len() * dtype.size();
        let mut noise = Pinned::zeroed(&gpu, noise_bytes)?;
        dtype.encode_all(&values, noise.as_mut());
        for at in (0..2 * matrix_bytes).step_by(noise_bytes) {
            noise.start_upload(0..noise_bytes, memory.address + at as u64)?;
        }
        let [x, weight, out] = std::array::from_fn(|index| Rows {
            address: memory.address + (index * matrix_bytes) as u64,
            dtype,
            rows: SIDE,
            width: SIDE,
            pitch: SIDE,
            batch_stride: 0,
        });
        let gemm = Gemm {
            x,
            weight,
            out,
            bias: None,
            batches: 1,
            gelu: false,
            scales: None,
            algorithm: 0,
        };
        let blas = Blas::new(&gpu)?;
        let multiplying = seconds(&|| blas.launch(&gemm, gpu.stream))?;
        Ok(Self {
            gb_per_s: READ_BYTES as f64 / reading / 1e9,
            tflop_per_s: 2.0 * (SIDE as f64).powi(3) / multiplying / 1e12,
        })
    }
}

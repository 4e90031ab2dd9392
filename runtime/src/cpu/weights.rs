//! A weight buffer in memory.

use std::sync::OnceLock;

use half::{bf16, f16};
use memmap2::MmapMut;

use super::lanes::{vectorized, widen};
use super::memory::out_of_memory;
use crate::core::{Dtype, Layout, Result};
use crate::exec::weights::WeightSource;
use crate::graph::WeightBuffer;

pub(super) struct Weights {
    /// Mapped rather than allocated: it is aligned for vectors, and can have huge pages.
    memory: MmapMut,
    dtype: Dtype,
    pub pitch: usize,
    rows: usize,
    pub layout: Option<Layout>,
    widened: OnceLock<Vec<f32>>,
}

pub(super) enum Elements<'a> {
    F32(&'a [f32]),
    Bf16(&'a [bf16]),
    F16(&'a [f16]),
    Packed(Layout),
}

impl Weights {
    pub fn load(weight_buffer: &WeightBuffer, source: &WeightSource) -> Result<Self> {
        let memory = MmapMut::map_anon(weight_buffer.bytes());
        let mut memory = memory.map_err(|_| out_of_memory(weight_buffer.bytes()))?;
        #[cfg(target_os = "linux")]
        memory.advise(memmap2::Advice::HugePage).ok();
        source.read(weight_buffer, 0, &mut memory)?;
        Ok(Self {
            memory,
            dtype: weight_buffer.dtype,
            pitch: weight_buffer.pitch,
            rows: weight_buffer.rows(),
            layout: weight_buffer.layout(),
            widened: OnceLock::new(),
        })
    }

    pub fn rows(&self) -> usize {
        self.rows
    }

    /// The static scale of a packed weight buffer's inputs.
    pub fn input_scale(&self) -> Option<f32> {
        Some(self.layout?.input_scale(&self.memory))
    }

    /// What [`Self::widen_into`] leaves out.
    pub fn row_scale(&self, row: usize) -> f32 {
        self.layout.map_or(1.0, |layout| {
            layout.row_scale(self.matrix_with(layout, row), row % layout.rows())
        })
    }

    /// The input that each column of an expert's reordered matrix meets.
    pub fn order(&self, expert: usize) -> &[i32] {
        let Some(Layout::Tiled(tiled)) = self.layout else {
            unreachable!("only 4-bit weights are reordered")
        };
        tiled.order(&self.memory[expert * tiled.bytes()..])
    }

    fn matrix_with(&self, layout: Layout, row: usize) -> &[u8] {
        &self.memory[row / layout.rows() * layout.bytes()..]
    }

    pub fn elements(&self) -> Elements<'_> {
        match self.dtype {
            _ if let Some(layout) = self.layout => Elements::Packed(layout),
            Dtype::F32 => Elements::F32(bytemuck::cast_slice(&self.memory)),
            Dtype::Bf16 => Elements::Bf16(bytemuck::cast_slice(&self.memory)),
            Dtype::F16 => Elements::F16(bytemuck::cast_slice(&self.memory)),
        }
    }

    /// Fills `out` with the elements from the start of `row` on.
    pub fn widen_into(&self, row: usize, out: &mut [f32]) {
        let start = row * self.pitch;
        match self.elements() {
            Elements::F32(elements) => widen(&elements[start..], out),
            Elements::Bf16(elements) => widen(&elements[start..], out),
            Elements::F16(elements) => widen(&elements[start..], out),
            Elements::Packed(layout) => vectorized(
                #[inline(always)]
                || {
                    for (row, out) in (row..).zip(out.chunks_mut(self.pitch)) {
                        layout.widen(self.matrix_with(layout, row), row % layout.rows(), out);
                    }
                },
            ),
        }
    }

    /// All of it in f32. The copy is kept, so this is for small weight buffers such as a norm's.
    pub fn as_f32(&self) -> &[f32] {
        self.widened.get_or_init(|| {
            let mut values = vec![0.0; self.rows() * self.pitch];
            self.widen_into(0, &mut values);
            values
        })
    }
}

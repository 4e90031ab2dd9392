//! The paged KV cache.

use std::ops::Range;

use super::rotary::{rotate, tables};
use super::{Replay, Run};
use crate::core::{Dtype, FP8, PAGE_TOKENS, Result};
use crate::cpu::buffers::{Buffers, Rows, zeros};
use crate::exec::SequenceChunk;
use crate::graph::ops::{CacheShape, GatherKv, KvWrite, Rotary};

/// The keys and values of one attention.
pub(crate) struct Cache {
    pub shape: CacheShape,
    /// Its cache group.
    pub group: usize,
    /// For each head its keys and then its values, each `[position, width]`; or empty until first written.
    pages: Vec<Vec<f32>>,
}

impl Cache {
    pub fn new(shape: CacheShape, group: usize) -> Self {
        Self {
            shape,
            group,
            pages: Vec::new(),
        }
    }

    pub fn store(
        &mut self,
        chunks: &[SequenceChunk],
        k: Rows,
        v: Rows,
        rope: Option<(&Rotary, [Rows; 2])>,
        dtype: Dtype,
    ) -> Result<()> {
        let CacheShape {
            head_width: width,
            value_width,
            ..
        } = self.shape;
        let (scales, group) = (self.shape.scales(), self.group);
        let places = chunks.iter().flat_map(|chunk| {
            let positions = chunk.start..chunk.start + chunk.tokens.len();
            positions.map(move |at| {
                (
                    chunk.block_tables[group].page(at) as usize,
                    at % PAGE_TOKENS,
                )
            })
        });
        for (token, (page, slot)) in places.enumerate() {
            let heads = self
                .page_mut(page)?
                .chunks_mut(PAGE_TOKENS * (width + value_width));
            for ((head, k), v) in heads
                .zip(k.row(token).chunks(width))
                .zip(v.row(token).chunks(value_width))
            {
                let key = &mut head[slot * width..][..width];
                match rope {
                    Some((op, tables)) => {
                        rotate(op, k, tables.map(|table| table.row(token)), dtype, key)
                    }
                    None => key.copy_from_slice(k),
                }
                round_to_fp8(key, scales.map(|[keys, _]| keys));
                let value = &mut head[PAGE_TOKENS * width + slot * value_width..][..value_width];
                value.copy_from_slice(v);
                round_to_fp8(value, scales.map(|[_, values]| values));
            }
        }
        Ok(())
    }

    fn page_mut(&mut self, page: usize) -> Result<&mut [f32]> {
        if self.pages.len() <= page {
            self.pages.resize(page + 1, Vec::new());
        }
        if self.pages[page].is_empty() {
            self.pages[page] = zeros(PAGE_TOKENS * self.shape.elements())?;
        }
        Ok(&mut self.pages[page])
    }

    /// One head's keys and values in some slots of a page, a row for each position.
    pub fn read(&self, page: u32, head: usize, slots: Range<usize>) -> [Rows<'_>; 2] {
        let CacheShape {
            head_width,
            value_width,
            ..
        } = self.shape;
        let first = head * PAGE_TOKENS * (head_width + value_width);
        [
            (first, head_width),
            (first + PAGE_TOKENS * head_width, value_width),
        ]
        .map(|(first, width)| {
            let values = &self.pages[page as usize][first + slots.start * width..];
            Rows {
                values,
                rows: slots.len(),
                width,
                pitch: width,
            }
        })
    }
}

impl Run for KvWrite {
    fn run(&self, cx: &mut Replay, buffers: &Buffers, outputs: &mut [Vec<f32>]) -> Result<()> {
        if let Some(rotary) = &self.rotation {
            rotary.run(cx, buffers, outputs)?;
        }
        let rope = self
            .rotation
            .as_ref()
            .map(|op| (op, tables(op, &mut cx.rope_caches, cx.chunks, buffers)));
        let [k, v] = [self.k, self.v].map(|rows| buffers.rows(rows));
        cx.caches[self.cache].store(cx.chunks, k, v, rope, cx.dtype)
    }
}

impl Run for GatherKv {
    fn run(&self, _: &mut Replay, _: &Buffers, _: &mut [Vec<f32>]) -> Result<()> {
        unreachable!("MLA is expanded only in buckets of the GPU's")
    }
}

fn round_to_fp8(values: &mut [f32], scale: Option<f32>) {
    if let Some(scale) = scale {
        values
            .iter_mut()
            .for_each(|value| *value = FP8.round(*value, scale));
    }
}

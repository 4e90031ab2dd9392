//! The indexer of sparse attention.

use rayon::prelude::*;

use super::{Replay, Run};
use crate::core::{PAGE_TOKENS, Result};
use crate::cpu::buffers::Buffers;
use crate::cpu::lanes::dot;
use crate::graph::largest;
use crate::graph::ops::TopKeys;

impl Run for TopKeys {
    fn run(&self, cx: &mut Replay, buffers: &Buffers, outputs: &mut [Vec<f32>]) -> Result<()> {
        let (q, weights, cache) = (
            buffers.rows(self.q),
            buffers.rows(self.weights),
            &cx.caches[self.cache],
        );
        let tokens = cx
            .chunks
            .iter()
            .flat_map(|chunk| (chunk.start..chunk.end()).map(move |position| (chunk, position)));
        outputs[0].fill(-1.0);
        let rows = outputs[0]
            .par_chunks_mut(self.out.width)
            .zip(Vec::from_iter(tokens));
        rows.enumerate()
            .for_each(|(row, (out, (chunk, position)))| {
                let score = |at: usize| {
                    let slot = at % PAGE_TOKENS;
                    let key =
                        cache.read(chunk.block_tables[cache.group].page(at), 0, slot..slot + 1)[0]
                            .row(0);
                    let heads = q.row(row).chunks(key.len()).zip(weights.row(row));
                    heads.map(|(q, weight)| weight * dot(q, key).max(0.0)).sum()
                };
                let picks = largest(out.len(), &Vec::from_iter((0..=position).map(score)));
                out.iter_mut()
                    .zip(picks)
                    .for_each(|(out, pick)| *out = pick as f32);
            });
        Ok(())
    }
}

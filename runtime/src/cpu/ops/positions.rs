//! What a step knows of each token.

use super::{Replay, Run};
use crate::core::Result;
use crate::cpu::buffers::Buffers;
use crate::graph::ops::{Positions, TokenFact};

impl Run for Positions {
    fn run(&self, cx: &mut Replay, _: &Buffers, outputs: &mut [Vec<f32>]) -> Result<()> {
        let facts = cx.chunks.iter().flat_map(|chunk| {
            (chunk.start..chunk.end()).map(|position| match self.fact {
                TokenFact::Position => position as f32,
                TokenFact::IsLong => chunk.is_long.into(),
            })
        });
        outputs[0].fill(0.0);
        outputs[0]
            .iter_mut()
            .zip(facts)
            .for_each(|(out, fact)| *out = fact);
        Ok(())
    }
}

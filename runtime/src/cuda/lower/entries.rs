//! The entries of a step's description. In those that only fill the bucket, every field is 0.

use crate::cuda::compile::cuda_struct;
use crate::exec::LogitRow;

cuda_struct! {
    /// All the tokens that one sequence has in the step.
    pub(crate) struct SequenceRows aligned(16) {
        first_row: i32,
        rows: i32,
        first_position: i32,
        /// Where the sequence's recurrent state lies.
        slot: i32,
    }
}

cuda_struct! {
    /// Up to 128 consecutive tokens of a sequence.
    pub(crate) struct Tile aligned(16) {
        first_row: i32,
        rows: i32,
        first_position: i32,
        /// Where the sequence's block table starts.
        first_page: i32,
    }
}

cuda_struct! {
    /// What attention has to do in one cache group.
    pub(crate) struct AttentionWork {
        /// Sequences with one token, which have the first tiles.
        decoding: i32,
        /// The positions that those see.
        decoded_positions: f32,
        prompt_tiles: i32,
        /// The positions that those tiles see.
        prompt_positions: f32,
    }
}

impl AttentionWork {
    /// Counts a tile that sees so many positions.
    pub fn add(&mut self, decodes: bool, positions: usize) {
        let (tiles, seen) = match decodes {
            true => (&mut self.decoding, &mut self.decoded_positions),
            false => (&mut self.prompt_tiles, &mut self.prompt_positions),
        };
        *tiles += 1;
        *seen += positions as f32;
    }
}

cuda_struct! {
    /// What is asked of a row of logits.
    pub(crate) struct SamplingParams {
        is_sampled: u32,
        seed_low: u32,
        seed_high: u32,
        top_k: u32,
        temperature: f32,
        top_p: f32,
        /// How far from the top min-p lets a logit lie.
        min_p_depth: f32,
        /// 0 for none, or one more than the top logprobs.
        logprobs: u32,
        /// The token that follows a row that is not sampled.
        next: u32,
    }
}

impl SamplingParams {
    pub fn of(row: &LogitRow) -> Self {
        let sampling = row.sampling.unwrap_or_default();
        Self {
            is_sampled: row.sampling.is_some().into(),
            seed_low: sampling.seed as u32,
            seed_high: (sampling.seed >> 32) as u32,
            top_k: sampling.top_k,
            temperature: sampling.temperature,
            top_p: sampling.top_p,
            min_p_depth: sampling.min_p_depth(),
            logprobs: row.top_logprobs.map_or(0, |top| top as u32 + 1),
            next: row.next.unwrap_or(0),
        }
    }
}

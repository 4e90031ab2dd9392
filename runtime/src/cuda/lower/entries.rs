//! The entries of a step's description. In those that only fill the bucket, every field is 0.

use crate::cuda::compile::cuda_struct;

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
    pub(crate) struct SamplingParams {
        /// One more than the place for the row's [`SampledToken`].
        slot: u32,
        seed_low: u32,
        seed_high: u32,
        top_k: u32,
        temperature: f32,
        top_p: f32,
    }
}

cuda_struct! {
    pub(crate) struct RowEdits {
        /// Of the list, in host memory.
        address_low: u32,
        address_high: u32,
        count: i32,
        /// 0 if the row stays as it is.
        penalty: f32,
    }
}

cuda_struct! {
    /// What comes back for a row of logits. The id is negative if they overflowed.
    pub(crate) struct SampledToken {
        id: i32,
        logit: f32,
    }
}

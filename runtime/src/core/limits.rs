//! The sizes of a page and of a step, which the scheduler and the back ends must agree on.

/// Positions in one page of the cache.
pub(crate) const PAGE_TOKENS: usize = 64;

/// The most tokens in one step, which bounds the memory for activations.
pub(crate) const MAX_STEP_TOKENS: usize = 8192;

/// Fewer tokens than this in a step would leave its matmuls bound by memory.
pub(super) const LEAST_STEP_TOKENS: usize = 256;

/// The most sequences in one step, and the most rows that reach the head, which bounds the memory for logits.
pub(crate) const MAX_LOGIT_ROWS: usize = 1024;

/// What one group of ranks takes in one micro-batch.
#[derive(Clone, Copy, Debug)]
pub(crate) struct StepLimits {
    pub tokens: usize,
    pub sequences: usize,
}

/// The most tokens in one of so many micro-batches, or in one of so many groups of ranks.
pub(crate) fn step_tokens(budget: usize, ways: usize) -> usize {
    (budget / ways).max(LEAST_STEP_TOKENS.min(budget))
}

/// The GPU's bucket for so many rows: a power of two up to 8, and above that a multiple of 8 that
/// adds at most an eighth.
pub(crate) fn padded(count: usize) -> usize {
    match count {
        0 => 0,
        1..=8 => count.next_power_of_two(),
        _ => count.next_multiple_of((count.next_power_of_two() / 16).max(8)),
    }
}

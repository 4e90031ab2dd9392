//! The sizes of a page and of a step, which the scheduler and the back ends must agree on.

/// Positions in one page of the cache.
pub(crate) const PAGE_TOKENS: usize = 64;

/// The most tokens in one step, which bounds the memory for activations.
pub(crate) const MAX_STEP_TOKENS: usize = 2048;

/// Fewer tokens than this in a step would leave its matmuls bound by memory.
const LEAST_STEP_TOKENS: usize = 256;

/// The most rows that reach the head in one step, which bounds the memory for logits.
pub(crate) const MAX_LOGIT_ROWS: usize = 1024;

/// The most tokens in one of so many micro-batches, or in one of so many groups of ranks.
pub(crate) fn step_tokens(ways: usize) -> usize {
    (MAX_STEP_TOKENS / ways).max(LEAST_STEP_TOKENS)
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

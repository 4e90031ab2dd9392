//! Copying a large tensor on the host.

use rayon::prelude::*;

/// The fewest elements that are worth waking another thread for, where each is only moved or rounded.
pub(crate) const COPY_TASK_ELEMENTS: usize = 1 << 18;

/// Most of the time goes into faulting in new pages, which threads can share.
pub(crate) fn copy_of(values: &[f32]) -> Vec<f32> {
    let tasks = values.par_iter().with_min_len(COPY_TASK_ELEMENTS);
    tasks.copied().collect()
}

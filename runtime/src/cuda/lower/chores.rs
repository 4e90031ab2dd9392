//! Launches that are no part of a model.

use std::ops::Range;

use super::THREADS;
use super::launch::KernelLaunch;
use super::source::{Source, files};
use crate::cuda::driver::Address;

/// Copies so many words of a description, of which the `ids` are taken from the `winners`.
pub(crate) fn begin(
    [from, to]: [Address; 2],
    words: usize,
    ids: Range<usize>,
    winners: Address,
) -> KernelLaunch {
    let arguments = [
        from,
        to,
        words as u64,
        ids.start as u64,
        winners,
        ids.len() as u64,
    ];
    let source = Source::new("begin", files!["begin.cu"]);
    KernelLaunch::new(source, words.div_ceil(THREADS), THREADS, &arguments)
}

/// Writes the time into this one of the `stamps`.
pub(crate) fn stamp(stamps: Address, index: usize) -> KernelLaunch {
    let place = stamps + (index * size_of::<u64>()) as u64;
    KernelLaunch::new(Source::new("stamp", files!["stamp.cu"]), 1, 1, &[place])
}

/// Reads this run of zeros.
pub(crate) fn sweep(zeros: Address, bytes: usize) -> KernelLaunch {
    let source = Source::new("sweep", files!["sweep.cu"]);
    KernelLaunch::new(source, bytes / (16 * THREADS), THREADS, &[zeros])
}

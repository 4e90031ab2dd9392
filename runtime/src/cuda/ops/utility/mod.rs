//! Utility kernels, which are no part of a model.

use std::ops::Range;

use crate::cuda::compile::{KernelLaunch, Source, files, params};
use crate::cuda::lower::{SampledToken, THREADS};
use crate::cuda::sys::Address;

params! {
    struct BeginParams {
        from: *const i32,
        words: *mut i32,
        count: i32,
        first_id: i32,
        sampled_tokens: *const SampledToken,
        async_tokens: i32,
    }
}

params! {
    struct StampParams {
        time: *mut u64,
    }
}

params! {
    struct SweepParams {
        zeros: *mut Chunk,
    }
}

/// Copies so many words of a description, of which the `ids` are taken from the `sampled_tokens`.
pub(crate) fn begin(
    [from, to]: [Address; 2],
    words: usize,
    ids: Range<usize>,
    sampled_tokens: Address,
) -> KernelLaunch {
    let params = BeginParams {
        from,
        words: to,
        count: words as i32,
        first_id: ids.start as i32,
        sampled_tokens,
        async_tokens: ids.len() as i32,
    };
    let source = Source::new("begin", files!["begin.cu"]).declare::<SampledToken>();
    KernelLaunch::new(source, words.div_ceil(THREADS), THREADS, params)
}

/// Writes the time into this one of the `stamps`.
pub(crate) fn stamp(stamps: Address, index: usize) -> KernelLaunch {
    let time = stamps + (index * size_of::<u64>()) as u64;
    KernelLaunch::new(
        Source::new("stamp", files!["stamp.cu"]),
        1,
        1,
        StampParams { time },
    )
}

/// Reads this run of zeros.
pub(crate) fn sweep(zeros: Address, bytes: usize) -> KernelLaunch {
    let source = Source::new("sweep", files!["sweep.cu"]);
    KernelLaunch::new(
        source,
        bytes / (16 * THREADS),
        THREADS,
        SweepParams { zeros },
    )
}

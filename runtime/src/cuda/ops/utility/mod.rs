//! Utility kernels, which are no part of a model.

use std::ops::Range;

use crate::cuda::compile::{KernelLaunch, Source, files, params};
use crate::cuda::lower::{FOLLOWS, THREADS};
use crate::cuda::sys::Address;

params! {
    struct BeginParams {
        from: *const u32,
        words: *mut u32,
        count: i32,
        first_id: i32,
        last_id: i32,
        sampled_ids: *const i32,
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

/// Copies so many words of a description, and fills in those of its `ids` that are among the `sampled_ids`.
pub(crate) fn begin(
    [from, to]: [Address; 2],
    words: usize,
    ids: Range<usize>,
    sampled_ids: Address,
) -> KernelLaunch {
    let params = BeginParams {
        from,
        words: to,
        count: words as i32,
        first_id: ids.start as i32,
        last_id: ids.end as i32 - 1,
        sampled_ids,
    };
    let source = Source::new("begin", files!["begin.cu"]).long("FOLLOWS", FOLLOWS as usize);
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

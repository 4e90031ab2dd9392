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
    struct CopyParams {
        states: *mut f32,
        slots: i32,
        from: i32,
        to: i32,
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

/// The states lie one after another, each with all its slots, and start at multiples of so many elements.
pub(crate) const STATE_ALIGNMENT: usize = 64;

/// Copies one of the `slots` to another, in each of the states that have these lengths.
pub(crate) fn copy_states(
    states: Address,
    lens: &[usize],
    slots: usize,
    [from, to]: [usize; 2],
) -> KernelLaunch {
    let source = Source::new("copy_states", files!["copy_states.cu"])
        .int("ALIGNMENT", STATE_ALIGNMENT)
        .line(format_args!(
            "__device__ const i64 LENS[] = {{{}}};",
            String::from_iter(lens.iter().map(|len| format!("{len}, ")))
        ));
    let params = CopyParams {
        states,
        slots: slots as i32,
        from: from as i32,
        to: to as i32,
    };
    let blocks = lens
        .iter()
        .fold(1, |most, len| len.div_ceil(16 * THREADS).max(most));
    KernelLaunch::new(source, blocks, THREADS, params).with_height(lens.len())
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

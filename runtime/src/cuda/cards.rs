//! Which GPU each rank gets.

use crate::core::{AllReduce, Error, Options, Result};
use crate::cuda::sys::driver;
use crate::cuda::sys::{Card, nccl};

pub(crate) fn has_gpu() -> bool {
    driver::cards().is_ok_and(|cards| !cards.is_empty())
}

/// Refuses a mapping that this machine cannot run, before any process is started for it.
pub(crate) fn check_devices(options: &Options, world: usize) -> Result<()> {
    let visible = driver::cards()?.len();
    if options.devices.is_empty() && visible < world {
        let sharing = Vec::from_iter((0..world).map(|rank| (rank % visible.max(1)).to_string()));
        return Err(Error::Request(format!(
            "the mapping has {world} ranks, but this machine has GPUs for {visible}. For testing, \
             `--devices {}` lets ranks share, and `--device cpu` runs them as threads",
            sharing.join(",")
        )));
    }
    (0..world).try_for_each(|rank| card(options, rank, rank).map(drop))?;
    nccl::version().map(drop)
}

/// The GPU of a rank that is number `local` on its machine.
pub(crate) fn card(options: &Options, rank: usize, local: usize) -> Result<Card> {
    let cards = driver::cards()?;
    let visible = cards.len();
    let number = match options.devices.get(rank) {
        Some(&named) => named,
        // A launcher may show each process only its own GPU.
        None if visible == 1 || options.all_reduce == AllReduce::Streams => 0,
        None => local,
    };
    let card = cards.into_iter().nth(number).ok_or_else(|| {
        Error::Device(format!(
            "there is no GPU {number}: the NVIDIA driver sees {visible}, counted from 0"
        ))
    })?;
    card.check().map(|()| card)
}

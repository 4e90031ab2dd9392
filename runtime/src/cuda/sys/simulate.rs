//! Hardware and faults that tests need, and one good GPU does not have.

use std::env;

#[derive(Clone, Copy)]
pub(crate) enum Simulated {
    /// Ranks that share a GPU count as peers with NVLink.
    Peers,
    /// One peer's memory does not hold what it wrote.
    CorruptPeer,
    /// One peer's signals never arrive.
    SilentPeer,
    SmallSharedMemory,
    /// Kernels are chosen as for sm_80.
    Ampere,
}

impl Simulated {
    pub fn is_on(self) -> bool {
        let name = match self {
            Self::Peers => "peers",
            Self::CorruptPeer => "corrupt-peer",
            Self::SilentPeer => "silent-peer",
            Self::SmallSharedMemory => "small-shared-memory",
            Self::Ampere => "ampere",
        };
        env::var("SHARDWRIGHT_SIMULATE").is_ok_and(|names| names.split(',').any(|it| it == name))
    }
}

//! The memory in which one-shot collectives meet.

use crate::cuda::sys::Address;

/// The room for `Meetings`, before the slots.
pub(crate) const HEAD_BYTES: usize = 4096;

/// The memory that the ranks of a group share, as one of them sees it.
#[derive(Clone, Default)]
pub(crate) struct PeerMemory {
    pub of_rank: Vec<Address>,
    pub own: usize,
    pub slot_bytes: usize,
    pub given_up: Address,
    /// Whether the ranks' kernels run side by side on one GPU.
    pub shares_gpu: bool,
}

impl PeerMemory {
    pub fn bytes(slot_bytes: usize) -> usize {
        HEAD_BYTES + 2 * slot_bytes.next_multiple_of(HEAD_BYTES)
    }

    pub fn slot(&self, slot: usize) -> Address {
        let offset = HEAD_BYTES + slot * self.slot_bytes.next_multiple_of(HEAD_BYTES);
        self.of_rank[self.own] + offset as u64
    }
}

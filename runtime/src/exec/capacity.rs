//! How much KV cache and recurrent state a rank has room for.

use serde::{Deserialize, Serialize};

/// What sequences take up on a rank: a page for each run of positions in the cache, and a slot for
/// the state that does not grow.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct CacheCapacity {
    pub pages: usize,
    pub slots: usize,
}

/// The cache capacity that a back end should allocate: as much as fits, within these bounds.
#[derive(Clone, Copy, Debug)]
pub(crate) struct CapacityBounds {
    pub least: CacheCapacity,
    pub most: CacheCapacity,
}

impl CacheCapacity {
    pub fn common(self, other: Self) -> Self {
        Self {
            pages: self.pages.min(other.pages),
            slots: self.slots.min(other.slots),
        }
    }

    /// Their memory, where `each` has the bytes of one of each kind.
    pub fn bytes(self, each: Self) -> usize {
        let pages = self.pages.saturating_mul(each.pages);
        pages.saturating_add(self.slots.saturating_mul(each.slots))
    }
}

impl CapacityBounds {
    /// What fits in so many `bytes`, unless that is too little. Slots leave the pages half of what
    /// is spare, if they can use it.
    pub fn within(self, bytes: usize, each: CacheCapacity) -> Option<CacheCapacity> {
        let Self { least, most } = self;
        let spare = bytes.checked_sub(least.bytes(each))?;
        let for_pages = (most.pages - least.pages).saturating_mul(each.pages);
        let count = |least: usize, bytes: usize, each| {
            least.saturating_add(bytes.checked_div(each).unwrap_or(usize::MAX))
        };
        let slots =
            count(least.slots, spare - for_pages.min(spare / 2), each.slots).min(most.slots);
        let spare = spare - (slots - least.slots) * each.slots;
        let pages = count(least.pages, spare, each.pages).min(most.pages);
        Some(CacheCapacity { pages, slots })
    }
}

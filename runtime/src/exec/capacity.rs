//! How much KV cache and recurrent state a rank has room for.

use serde::{Deserialize, Serialize};

/// What sequences take up on a rank: a page for each run of positions in the cache, and a slot for
/// the state that does not grow.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Places {
    pub pages: usize,
    pub slots: usize,
}

/// The places that a back end should make room for: as many as fit, within these bounds.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Capacity {
    pub least: Places,
    pub most: Places,
}

impl Places {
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

impl Capacity {
    /// What fits in so many `bytes`, unless that is too little. Slots leave the pages half of what
    /// is spare, if they can use it.
    pub fn within(self, bytes: usize, each: Places) -> Option<Places> {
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
        Some(Places { pages, slots })
    }
}

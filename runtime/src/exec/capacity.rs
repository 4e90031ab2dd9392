//! How much KV cache and recurrent state a rank has room for.

use serde::{Deserialize, Serialize};

use crate::core::PAGE_TOKENS;
use crate::graph::Record;
use crate::graph::ops::CacheShape;

/// What sequences take up on a rank: a page for each run of positions in the cache, and a slot for
/// the state that does not grow.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct CacheCapacity {
    /// Of each [`CacheGroup`] that can use so many.
    pub pages: usize,
    pub slots: usize,
}

/// The cache capacity that a back end should allocate: as much as fits, within these bounds.
#[derive(Clone, Copy, Debug)]
pub(crate) struct CapacityBounds {
    pub least: CacheCapacity,
    pub most: CacheCapacity,
}

/// The layers with one sliding window, or with none. A sequence has one block table for them all.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct CacheGroup {
    pub window: usize,
    /// More could never be in use at once.
    pub most_pages: usize,
}

/// The same on every rank, the widest window first.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct CacheGroups(pub Vec<CacheGroup>);

/// The memory that a capacity takes.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct CacheCosts {
    /// For each cache, the bytes of a page and the most pages.
    pub pages: Vec<(usize, usize)>,
    pub slot: usize,
}

impl CacheCapacity {
    pub fn common(self, other: Self) -> Self {
        Self {
            pages: self.pages.min(other.pages),
            slots: self.slots.min(other.slots),
        }
    }
}

impl CacheGroup {
    pub const FULL: Self = Self {
        window: usize::MAX,
        most_pages: usize::MAX,
    };

    /// For so many sequences, with so many of their tokens in steps under way.
    pub fn sliding(window: usize, sequences: usize, tokens: usize) -> Self {
        // A window starts and ends within a page, and drafts run past its end.
        let each = window.div_ceil(PAGE_TOKENS) + 2;
        let most_pages = sequences
            .saturating_mul(each)
            .saturating_add(tokens.div_ceil(PAGE_TOKENS));
        Self { window, most_pages }
    }

    pub fn pages(self, capacity: CacheCapacity) -> usize {
        capacity.pages.min(self.most_pages)
    }

    /// Where in a block table the pages start that the token at `position` sees.
    pub fn first_page(self, position: usize) -> usize {
        (position + 1).saturating_sub(self.window) / PAGE_TOKENS
    }
}

impl CacheGroups {
    /// A window that the `context` never fills counts as none.
    pub fn new(caches: &[CacheShape], context: usize, sequences: usize, tokens: usize) -> Self {
        let group = |cache: &CacheShape| match cache.window < context {
            true => CacheGroup::sliding(cache.window, sequences, tokens),
            false => CacheGroup::FULL,
        };
        let mut groups = Vec::from_iter(caches.iter().map(group));
        groups.sort_unstable_by_key(|group| std::cmp::Reverse(group.window));
        groups.dedup();
        Self(groups)
    }

    pub fn index_of(&self, cache: CacheShape) -> usize {
        self.0
            .iter()
            .rposition(|group| group.window >= cache.window)
            .unwrap_or(0)
    }

    pub fn of(&self, cache: CacheShape) -> CacheGroup {
        self.0[self.index_of(cache)]
    }

    pub fn costs(
        &self,
        outline: &Record,
        position_bytes: impl Fn(CacheShape) -> usize,
    ) -> CacheCosts {
        let cost = |&cache: &CacheShape| {
            (
                PAGE_TOKENS * position_bytes(cache),
                self.of(cache).most_pages,
            )
        };
        CacheCosts {
            pages: outline.caches.iter().map(cost).collect(),
            slot: outline.state_bytes(),
        }
    }
}

impl CacheCosts {
    pub fn and(mut self, other: Self) -> Self {
        self.pages.extend(other.pages);
        self.slot = self.slot.saturating_add(other.slot);
        self
    }

    pub fn bytes(&self, CacheCapacity { pages, slots }: CacheCapacity) -> usize {
        let caches = self
            .pages
            .iter()
            .map(|&(bytes, most)| pages.min(most).saturating_mul(bytes));
        caches.fold(slots.saturating_mul(self.slot), usize::saturating_add)
    }
}

impl CapacityBounds {
    /// What fits in so many `bytes`, unless that is too little. Slots leave the pages half of what
    /// is spare, if they can use it.
    pub fn within(self, bytes: usize, costs: &CacheCosts) -> Option<CacheCapacity> {
        let Self { least, most } = self;
        let spare = bytes.checked_sub(costs.bytes(least))?;
        let for_pages = costs.bytes(CacheCapacity {
            pages: most.pages,
            ..least
        }) - costs.bytes(least);
        let more_slots = (spare - for_pages.min(spare / 2)).checked_div(costs.slot);
        let slots = least
            .slots
            .saturating_add(more_slots.unwrap_or(usize::MAX))
            .min(most.slots);
        let (mut pages, mut limit) = (least.pages, most.pages);
        while pages < limit {
            let middle = pages + (limit - pages).div_ceil(2);
            match costs.bytes(CacheCapacity {
                pages: middle,
                slots,
            }) <= bytes
            {
                true => pages = middle,
                false => limit = middle - 1,
            }
        }
        Some(CacheCapacity { pages, slots })
    }
}

//! Hands out the pages and the slots of one group of ranks.

use std::collections::BTreeSet;

use crate::exec::CacheCapacity;

#[derive(Clone)]
pub(super) struct BlockManager {
    pages: Numbers,
    slots: Numbers,
}

/// What one sequence holds of the block manager's pages. It has a slot for as long as it is running.
#[derive(Default)]
pub(super) struct BlockTable {
    pub pages: Vec<u32>,
    pub slot: Option<u32>,
}

impl BlockManager {
    pub fn new(CacheCapacity { pages, slots }: CacheCapacity) -> Self {
        Self {
            pages: Numbers::new(pages),
            slots: Numbers::new(slots),
        }
    }

    pub fn free_pages(&self) -> usize {
        self.pages.free()
    }

    pub fn has_room(&self, block_table: &BlockTable, pages: usize) -> bool {
        pages <= block_table.pages.len() + self.pages.free()
            && (block_table.slot.is_some() || self.slots.free() > 0)
    }

    /// Grows `block_table` to a slot and so many pages, or leaves it alone if too few are free.
    pub fn extend(&mut self, block_table: &mut BlockTable, pages: usize) -> bool {
        let enough = self.has_room(block_table, pages);
        if enough {
            block_table.slot.get_or_insert_with(|| self.slots.take());
            block_table
                .pages
                .extend((block_table.pages.len()..pages).map(|_| self.pages.take()));
        }
        enough
    }

    /// Takes back all but the first `keep` pages.
    pub fn shrink(&mut self, block_table: &mut BlockTable, keep: usize) {
        let rest = block_table.pages.drain(keep.min(block_table.pages.len())..);
        self.pages.returned.extend(rest);
    }

    pub fn release(&mut self, block_table: &mut BlockTable) {
        self.shrink(block_table, 0);
        self.slots.returned.extend(block_table.slot.take());
    }
}

/// The lowest go out first.
#[derive(Clone)]
struct Numbers {
    total: usize,
    /// Those from here on have never been used.
    fresh: usize,
    returned: BTreeSet<u32>,
}

impl Numbers {
    fn new(total: usize) -> Self {
        Self {
            total,
            fresh: 0,
            returned: BTreeSet::new(),
        }
    }

    fn free(&self) -> usize {
        self.returned.len() + (self.total - self.fresh)
    }

    fn take(&mut self) -> u32 {
        self.returned.pop_first().unwrap_or_else(|| {
            self.fresh += 1;
            self.fresh as u32 - 1
        })
    }
}

//! Hands out the pages and the slots of one group of ranks.

use std::collections::BTreeSet;

use crate::exec::Places;

#[derive(Clone)]
pub(super) struct Pool {
    pages: Numbers,
    slots: Numbers,
}

/// What one sequence has of a pool. It has a slot for as long as it is running.
#[derive(Default)]
pub(super) struct Held {
    pub pages: Vec<u32>,
    pub slot: Option<u32>,
}

impl Pool {
    pub fn new(Places { pages, slots }: Places) -> Self {
        Self {
            pages: Numbers::new(pages),
            slots: Numbers::new(slots),
        }
    }

    pub fn free_pages(&self) -> usize {
        self.pages.free()
    }

    pub fn has_room(&self, held: &Held, pages: usize) -> bool {
        pages <= held.pages.len() + self.pages.free()
            && (held.slot.is_some() || self.slots.free() > 0)
    }

    /// Grows `held` to a slot and so many pages, or leaves it alone if too few are free.
    pub fn extend(&mut self, held: &mut Held, pages: usize) -> bool {
        let enough = self.has_room(held, pages);
        if enough {
            held.slot.get_or_insert_with(|| self.slots.take());
            held.pages
                .extend((held.pages.len()..pages).map(|_| self.pages.take()));
        }
        enough
    }

    /// Takes back all but the first `keep` pages.
    pub fn shrink(&mut self, held: &mut Held, keep: usize) {
        let rest = held.pages.drain(keep.min(held.pages.len())..);
        self.pages.returned.extend(rest);
    }

    pub fn release(&mut self, held: &mut Held) {
        self.shrink(held, 0);
        self.slots.returned.extend(held.slot.take());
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

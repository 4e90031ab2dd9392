//! The pages of one cache group: who holds them, and which can be found by what they hold.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use super::prefix::PageHash;

pub(super) struct PagePool {
    /// Those that have ever been used.
    pages: Vec<Page>,
    /// Those that nobody holds or can find.
    empty: Numbers,
    index: HashMap<PageHash, u32>,
    /// Those in the index that nobody holds, the least recently used first.
    evictable: BTreeMap<u64, u32>,
    clock: u64,
}

#[derive(Clone, Default)]
struct Page {
    references: u32,
    hash: Option<PageHash>,
    released: u64,
}

impl PagePool {
    pub fn new(pages: usize) -> Self {
        Self {
            pages: Vec::new(),
            empty: Numbers::new(pages),
            index: HashMap::new(),
            evictable: BTreeMap::new(),
            clock: 0,
        }
    }

    pub fn free(&self) -> usize {
        self.empty.free() + self.evictable.len()
    }

    pub fn usage(&self) -> f64 {
        (self.empty.total - self.free()) as f64 / self.empty.total.max(1) as f64
    }

    pub fn references(&self, page: u32) -> u32 {
        self.pages[page as usize].references
    }

    /// A page to write. One must be free.
    pub fn take(&mut self) -> u32 {
        let page = self.empty.take().unwrap_or_else(|| {
            let (_, oldest) = self.evictable.pop_first().expect("a page is free");
            self.unpublish(oldest);
            oldest
        });
        self.pages
            .resize(self.pages.len().max(page as usize + 1), Page::default());
        self.pages[page as usize].references = 1;
        page
    }

    pub fn contains(&self, hash: &PageHash) -> bool {
        self.index.contains_key(hash)
    }

    /// A page to read, which the pool contains.
    pub fn share(&mut self, hash: &PageHash) -> u32 {
        let number = self.index[hash];
        let page = &mut self.pages[number as usize];
        if page.references == 0 {
            self.evictable.remove(&page.released);
        }
        page.references += 1;
        number
    }

    pub fn release(&mut self, number: u32) {
        let page = &mut self.pages[number as usize];
        page.references -= 1;
        match (page.references, page.hash) {
            (0, Some(_)) => {
                self.clock += 1;
                page.released = self.clock;
                self.evictable.insert(self.clock, number);
            }
            (0, None) => self.empty.give_back(number),
            _ => {}
        }
    }

    /// Lets others find a full page, unless another with the same contents came first.
    pub fn publish(&mut self, page: u32, hash: PageHash) {
        if *self.index.entry(hash).or_insert(page) == page {
            self.pages[page as usize].hash = Some(hash);
        }
    }

    pub fn unpublish(&mut self, page: u32) {
        if let Some(hash) = self.pages[page as usize].hash.take() {
            self.index.remove(&hash);
        }
    }

    pub fn unpublish_all(&mut self) {
        self.index
            .drain()
            .for_each(|(_, page)| self.pages[page as usize].hash = None);
        while let Some((_, page)) = self.evictable.pop_first() {
            self.empty.give_back(page);
        }
    }
}

/// The lowest go out first, since the CPU allocates memory up to the highest.
struct Numbers {
    total: usize,
    /// Those from here on have never been used.
    fresh: usize,
    returned: BTreeSet<u32>,
}

impl Numbers {
    pub fn new(total: usize) -> Self {
        Self {
            total,
            fresh: 0,
            returned: BTreeSet::new(),
        }
    }

    pub fn free(&self) -> usize {
        self.returned.len() + (self.total - self.fresh)
    }

    pub fn take(&mut self) -> Option<u32> {
        if self.returned.is_empty() && self.fresh < self.total {
            self.fresh += 1;
            return Some(self.fresh as u32 - 1);
        }
        self.returned.pop_first()
    }

    pub fn give_back(&mut self, number: u32) {
        let is_new = self.returned.insert(number);
        assert!(is_new, "{number} is freed twice");
    }
}

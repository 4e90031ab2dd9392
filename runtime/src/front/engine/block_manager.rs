//! Hands out the pages and the slots of one group of ranks, and finds cached prefixes.
//!
//! Only full pages of finished steps are published, and a page that others can see is never written.

use super::page_pool::PagePool;
use super::prefix::PageHash;
use crate::core::PAGE_TOKENS;
use crate::exec::{BlockTable, CacheCapacity, CacheGroup, CacheGroups};

pub(super) struct BlockManager {
    pools: Vec<(CacheGroup, PagePool)>,
    /// One that is published holds a snapshot: the recurrent state after the page with that hash.
    slots: PagePool,
    has_state: bool,
}

/// What a running sequence holds.
#[derive(Default)]
pub(super) struct Allocation {
    /// One for each cache group.
    pub tables: Vec<BlockTable>,
    pub slot: u32,
    /// How many of its pages have been offered to others.
    published: usize,
    /// The snapshot that it starts from, until its first step has ended.
    pub restores: Option<u32>,
    /// The snapshots that its steps under way take, each after so many pages.
    saves: Vec<(usize, u32)>,
}

/// The positions that need pages.
#[derive(Clone, Copy)]
pub(super) struct Reach {
    /// Those of the next step, which is as far as a sliding window allocates.
    pub step: usize,
    /// Those of the whole prompt, so that one which has started can end.
    pub prompt: usize,
}

impl Reach {
    pub fn to(positions: usize) -> Self {
        Self {
            step: positions,
            prompt: positions,
        }
    }

    fn pages(self, group: CacheGroup) -> usize {
        let positions = if group == CacheGroup::FULL {
            self.prompt.max(self.step)
        } else {
            self.step
        };
        positions.div_ceil(PAGE_TOKENS)
    }
}

impl BlockManager {
    pub fn new(groups: &CacheGroups, capacity: CacheCapacity, has_state: bool) -> Self {
        let pool = |&group: &CacheGroup| (group, PagePool::new(group.pages(capacity)));
        Self {
            pools: groups.0.iter().map(pool).collect(),
            slots: PagePool::new(capacity.slots),
            has_state,
        }
    }

    /// For layers without a window, if there are any.
    pub fn free_pages(&self) -> Option<usize> {
        let (_, pool) = self
            .pools
            .first()
            .filter(|(group, _)| *group == CacheGroup::FULL)?;
        Some(pool.free())
    }

    /// Of the fullest pool.
    pub fn usage(&self) -> f64 {
        (self.pools.iter().map(|(_, pool)| pool.usage())).fold(0.0, f64::max)
    }

    /// How many of these pages a sequence could skip. A state needs a snapshot after the last.
    pub fn cached_prefix(&self, hashes: &[PageHash]) -> usize {
        match self.has_state {
            true => self.longest_cached(hashes, |hash| self.slots.contains(hash)),
            false => self.cached_pages(hashes),
        }
    }

    /// The same, if only keys and values counted.
    pub fn cached_pages(&self, hashes: &[PageHash]) -> usize {
        self.longest_cached(hashes, |_| !self.pools.is_empty())
    }

    /// A window needs only the last few pages.
    fn longest_cached(&self, hashes: &[PageHash], may_end: impl Fn(&PageHash) -> bool) -> usize {
        // In each pool, where the latest run of cached pages starts.
        let (mut runs, mut longest) = (vec![0; self.pools.len()], 0);
        for (pages, hash) in (1..).zip(hashes) {
            let mut is_enough = may_end(hash);
            for ((group, pool), run) in self.pools.iter().zip(&mut runs) {
                if !pool.contains(hash) {
                    *run = pages;
                }
                is_enough &= *run <= group.first_page(pages * PAGE_TOKENS);
            }
            if is_enough {
                longest = pages;
            }
        }
        longest
    }

    /// Starts a sequence on a cached `prefix`, unless too little is free.
    pub fn allocate(&mut self, prefix: &[PageHash], reach: Reach) -> Option<Allocation> {
        let restores = prefix
            .last()
            .filter(|_| self.has_state)
            .map(|hash| self.slots.share(hash));
        let Some(slot) = self.take_slot() else {
            restores
                .into_iter()
                .for_each(|snapshot| self.slots.release(snapshot));
            return None;
        };
        let table = |(group, pool): &mut (CacheGroup, PagePool)| {
            let first = group.first_page(prefix.len() * PAGE_TOKENS);
            let pages = prefix[first..]
                .iter()
                .map(|hash| pool.share(hash))
                .collect();
            BlockTable { first, pages }
        };
        let tables = self.pools.iter_mut().map(table).collect();
        let mut allocation = Allocation {
            tables,
            slot,
            published: prefix.len(),
            restores,
            saves: Vec::new(),
        };
        if self.extend(&mut allocation, reach) {
            return Some(allocation);
        }
        self.release(allocation);
        None
    }

    fn take_slot(&mut self) -> Option<u32> {
        (self.slots.free() > 0).then(|| self.slots.take())
    }

    /// A slot for a snapshot after so many pages, if one is free.
    pub fn snapshot(&mut self, allocation: &mut Allocation, pages: usize) -> Option<u32> {
        let slot = self.take_slot()?;
        allocation.saves.push((pages, slot));
        Some(slot)
    }

    /// Adds pages, or none if too few are free.
    pub fn extend(&mut self, allocation: &mut Allocation, reach: Reach) -> bool {
        let mut tables = self.pools.iter().zip(&allocation.tables);
        let enough =
            tables.all(|((group, pool), table)| reach.pages(*group) <= table.end() + pool.free());
        for ((group, pool), table) in self
            .pools
            .iter_mut()
            .zip(&mut allocation.tables)
            .filter(|_| enough)
        {
            table
                .pages
                .extend((table.end()..reach.pages(*group)).map(|_| pool.take()));
        }
        enough
    }

    /// After a step that left `cached` positions: publishes the pages that have `hashes`, and frees those
    /// that windows have left behind.
    pub fn commit(&mut self, allocation: &mut Allocation, hashes: &[PageHash], cached: usize) {
        for ((group, pool), table) in self.pools.iter_mut().zip(&mut allocation.tables) {
            for (page, hash) in hashes
                .iter()
                .enumerate()
                .skip(allocation.published.max(table.first))
            {
                pool.publish(table.page(page * PAGE_TOKENS), *hash);
            }
            let behind = group.first_page(cached) - table.first;
            table
                .pages
                .drain(..behind)
                .for_each(|page| pool.release(page));
            table.first += behind;
        }
        allocation.published = allocation.published.max(hashes.len());
        allocation
            .restores
            .take()
            .into_iter()
            .for_each(|snapshot| self.slots.release(snapshot));
        for (pages, slot) in allocation
            .saves
            .extract_if(.., |(pages, _)| *pages <= hashes.len())
        {
            self.slots.publish(slot, hashes[pages - 1]);
            self.slots.release(slot);
        }
    }

    /// Keeps at most `cached` positions, and says how many. `None` if a window has moved past them.
    ///
    /// A last page that is shared is let go, and its few tokens run again. That is copy-on-write without a
    /// copy on every rank.
    pub fn roll_back(&mut self, allocation: &mut Allocation, mut cached: usize) -> Option<usize> {
        let is_behind = |cached| {
            let mut tables = self.pools.iter().zip(&allocation.tables);
            tables.any(|((group, _), table)| group.first_page(cached) < table.first)
        };
        let is_shared = |((_, pool), table): (&(_, PagePool), &BlockTable)| {
            pool.references(table.page(cached)) > 1
        };
        if !cached.is_multiple_of(PAGE_TOKENS)
            && !is_behind(cached)
            && self.pools.iter().zip(&allocation.tables).any(is_shared)
        {
            cached -= cached % PAGE_TOKENS;
        }
        if is_behind(cached) {
            return None;
        }
        for ((_, pool), table) in self.pools.iter_mut().zip(&mut allocation.tables) {
            let rest = table
                .pages
                .drain(cached.div_ceil(PAGE_TOKENS) - table.first..);
            rest.rev().for_each(|page| pool.release(page));
            if !cached.is_multiple_of(PAGE_TOKENS) {
                pool.unpublish(table.page(cached));
            }
        }
        allocation.published = allocation.published.min(cached / PAGE_TOKENS);
        Some(cached)
    }

    pub fn release(&mut self, allocation: Allocation) {
        for ((_, pool), table) in self.pools.iter_mut().zip(allocation.tables) {
            // The end of a sequence is evicted before its start, which more prompts share.
            table
                .pages
                .into_iter()
                .rev()
                .for_each(|page| pool.release(page));
        }
        let snapshots = allocation
            .saves
            .into_iter()
            .map(|(_, slot)| slot)
            .chain(allocation.restores);
        snapshots
            .chain([allocation.slot])
            .for_each(|slot| self.slots.release(slot));
    }

    pub fn forget_prefixes(&mut self) {
        self.pools
            .iter_mut()
            .for_each(|(_, pool)| pool.unpublish_all());
        self.slots.unpublish_all();
    }
}

#[cfg(test)]
mod tests;

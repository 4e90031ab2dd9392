//! Random sequences against a model of what each page holds.

use std::collections::HashMap;

use super::*;
use crate::core::uniform;
use crate::front::engine::prefix::PageHashes;

const CAPACITY: CacheCapacity = CacheCapacity {
    pages: 24,
    slots: 6,
};

struct Holder {
    salt: u32,
    tokens: Vec<u32>,
    hashes: PageHashes,
    allocation: Allocation,
    cached: usize,
}

struct World {
    manager: BlockManager,
    holders: Vec<Holder>,
    /// By cache group, page and place in it: the digest of all that the position depends on.
    memory: HashMap<(usize, u32, usize), u64>,
    seed: u64,
    draws: u64,
    reused: usize,
}

fn digests(salt: u32, tokens: &[u32]) -> Vec<u64> {
    let mix = |sum: &mut u64, &token: &u32| {
        *sum = sum
            .wrapping_mul(1_000_003)
            .wrapping_add(u64::from(token) + 1);
        Some(*sum)
    };
    tokens.iter().scan(salt.into(), mix).collect()
}

impl World {
    fn below(&mut self, limit: usize) -> usize {
        self.draws += 1;
        (uniform(self.seed, self.draws) * limit as f32) as usize
    }

    /// There are few kinds of page, so many prefixes are shared.
    fn more_tokens(&mut self, tokens: &mut Vec<u32>) {
        for _ in 0..=self.below(5) {
            let token = u32::from(self.below(4) == 0);
            tokens.resize((tokens.len() + 1).next_multiple_of(PAGE_TOKENS), token);
        }
    }

    fn start(&mut self) {
        let (salt, mut tokens) = (self.below(2) as u32, Vec::new());
        self.more_tokens(&mut tokens);
        let mut hashes = PageHashes::new((salt > 0).then_some("tenant"), false);
        let prefix = hashes.up_to(tokens.len() - 1, &tokens);
        let prefix = &prefix[..self.manager.cached_prefix(prefix)];
        let cached = prefix.len() * PAGE_TOKENS;
        if let Some(allocation) = self.manager.allocate(
            prefix,
            Reach {
                step: cached + 1,
                prompt: tokens.len(),
            },
        ) {
            self.reused += cached;
            self.holders.push(Holder {
                salt,
                tokens,
                hashes,
                allocation,
                cached,
            });
        }
    }

    fn run(&mut self, holder: &mut Holder) {
        let end = holder.tokens.len().min(holder.cached + 1 + self.below(100));
        if !self.manager.extend(&mut holder.allocation, Reach::to(end)) {
            return;
        }
        let digests = digests(holder.salt, &holder.tokens);
        for (group, table) in holder.allocation.tables.iter().enumerate() {
            for (position, &digest) in digests[..end].iter().enumerate().skip(holder.cached) {
                let page = table.page(position);
                assert_eq!(
                    self.manager.pools[group].1.references(page),
                    1,
                    "a shared page is written"
                );
                self.memory
                    .insert((group, page, position % PAGE_TOKENS), digest);
            }
        }
        holder.cached = end;
        self.manager.commit(
            &mut holder.allocation,
            holder.hashes.up_to(end, &holder.tokens),
            end,
        );
    }

    /// Says whether it goes on.
    fn roll_back(&mut self, holder: &mut Holder) -> bool {
        let keep = 1 + self.below(holder.tokens.len());
        holder.tokens.truncate(keep);
        holder.hashes.truncate(keep);
        self.more_tokens(&mut holder.tokens);
        let cached = self
            .manager
            .roll_back(&mut holder.allocation, holder.cached.min(keep - 1));
        cached.map(|cached| holder.cached = cached).is_some()
    }

    fn act(&mut self) {
        let action = self.below(40);
        if action < 8 || self.holders.is_empty() {
            return self.start();
        }
        let index = self.below(self.holders.len());
        let mut holder = self.holders.swap_remove(index);
        let goes_on = match action {
            8..13 => false,
            13..17 => self.roll_back(&mut holder),
            _ => {
                self.run(&mut holder);
                true
            }
        };
        match goes_on {
            true => self.holders.push(holder),
            false => self.manager.release(holder.allocation),
        }
    }

    fn check(&self) {
        assert_eq!(
            self.manager.slots.free() + self.holders.len(),
            CAPACITY.slots
        );
        for (index, (group, pool)) in self.manager.pools.iter().enumerate() {
            let mut references = HashMap::<u32, u32>::new();
            for holder in &self.holders {
                let (table, digests) = (
                    &holder.allocation.tables[index],
                    digests(holder.salt, &holder.tokens),
                );
                table
                    .pages
                    .iter()
                    .for_each(|&page| *references.entry(page).or_default() += 1);
                assert_eq!(
                    table.first,
                    group.first_page(holder.cached),
                    "a window holds only its own pages"
                );
                for (position, &digest) in digests[..holder.cached]
                    .iter()
                    .enumerate()
                    .skip(table.first * PAGE_TOKENS)
                {
                    let place = (index, table.page(position), position % PAGE_TOKENS);
                    assert_eq!(self.memory[&place], digest);
                }
            }
            assert!(
                references
                    .iter()
                    .all(|(&page, &count)| pool.references(page) == count)
            );
            assert_eq!(
                pool.free() + references.len(),
                group.pages(CAPACITY),
                "a page is leaked"
            );
        }
    }
}

#[test]
fn no_page_is_leaked_freed_twice_or_written_while_shared() {
    let [narrow, wide] = [1, 100].map(|window| CacheGroup::sliding(window, 3, 64));
    let kinds = [
        vec![CacheGroup::FULL],
        vec![wide],
        vec![CacheGroup::FULL, wide, narrow],
    ];
    for (seed, groups) in (0..12).zip(kinds.iter().cycle()) {
        let mut world = World {
            manager: BlockManager::new(&CacheGroups(groups.clone()), CAPACITY, false),
            holders: Vec::new(),
            memory: HashMap::new(),
            seed,
            draws: 0,
            reused: 0,
        };
        for turn in 1..=600 {
            world.act();
            if turn % 250 == 0 {
                world.manager.forget_prefixes();
            }
            world.check();
        }
        assert!(world.reused > 0, "{groups:?}");
        std::mem::take(&mut world.holders)
            .into_iter()
            .for_each(|it| world.manager.release(it.allocation));
        world.check();
    }
}

#[test]
fn the_least_recently_used_page_goes_first_and_an_end_before_its_start() {
    let capacity = CacheCapacity { pages: 5, slots: 1 };
    let mut manager = BlockManager::new(&CacheGroups(vec![CacheGroup::FULL]), capacity, false);
    let hashes = [0, 1, 2].map(|token| {
        PageHashes::new(None, false)
            .up_to(128, &[token; 128])
            .to_vec()
    });
    for hashes in &hashes {
        let mut allocation = manager.allocate(&[], Reach::to(128)).unwrap();
        manager.commit(&mut allocation, hashes, 128);
        manager.release(allocation);
    }
    assert_eq!(
        hashes.map(|hashes| manager.cached_prefix(&hashes)),
        [1, 2, 2]
    );
}

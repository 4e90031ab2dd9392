use std::collections::BTreeSet;

/// Hands out the cache's pages, lowest first.
#[derive(Clone)]
pub(super) struct Pages {
    total: usize,
    /// Pages from here on have never been used.
    fresh: usize,
    returned: BTreeSet<u32>,
}

impl Pages {
    pub fn new(total: usize) -> Self {
        Self {
            total,
            fresh: 0,
            returned: BTreeSet::new(),
        }
    }

    pub fn free(&self) -> usize {
        self.returned.len() + self.total - self.fresh
    }

    /// Grows `held` to `len` pages, or leaves it alone if too few are free.
    pub fn extend(&mut self, held: &mut Vec<u32>, len: usize) -> bool {
        let enough = len <= held.len() + self.free();
        while enough && held.len() < len {
            held.push(self.returned.pop_first().unwrap_or_else(|| {
                self.fresh += 1;
                self.fresh as u32 - 1
            }));
        }
        enough
    }

    /// Takes back all but the first `keep` pages of `held`.
    pub fn release(&mut self, held: &mut Vec<u32>, keep: usize) {
        self.returned.extend(held.drain(keep.min(held.len())..));
    }
}

//! Names each full page of a sequence by all that its keys and values depend on.

use ring::digest::{Context, SHA256, digest};

use crate::core::PAGE_TOKENS;

/// A collision would give one tenant another's pages, so the hash is cryptographic.
pub(super) type PageHash = [u8; 32];

/// Each hash covers the one before it, and the first the salt.
pub(super) struct PageHashes {
    root: PageHash,
    /// A prediction module caches each position together with the token after it.
    lookahead: usize,
    /// With LongRoPE, the same tokens have other keys in a long sequence.
    is_long: bool,
    chain: Vec<PageHash>,
}

impl PageHashes {
    pub fn new(salt: Option<&str>, has_drafts: bool) -> Self {
        // Hashing twice keeps a salt from passing for a hash and a page.
        let salted =
            |salt: &str| whole(digest(&SHA256, digest(&SHA256, salt.as_bytes()).as_ref()).as_ref());
        Self {
            root: salt.map_or(PageHash::default(), salted),
            lookahead: has_drafts.into(),
            is_long: false,
            chain: Vec::new(),
        }
    }

    /// Those of the pages that lie within the first `positions`.
    pub fn up_to(&mut self, positions: usize, tokens: &[u32]) -> &[PageHash] {
        let pages = positions.min(tokens.len() - self.lookahead) / PAGE_TOKENS;
        for page in self.chain.len()..pages {
            let mut context = Context::new(&SHA256);
            context.update(self.chain.last().unwrap_or(&self.root));
            let own = &tokens[page * PAGE_TOKENS..][..PAGE_TOKENS + self.lookahead];
            context.update(bytemuck::cast_slice(own));
            context.update(&[self.is_long.into()]);
            self.chain.push(whole(context.finish().as_ref()));
        }
        &self.chain[..pages]
    }

    pub fn set_long(&mut self, is_long: bool) {
        if std::mem::replace(&mut self.is_long, is_long) != is_long {
            self.chain.clear();
        }
    }

    /// After the sequence has lost all but `keep` tokens.
    pub fn truncate(&mut self, keep: usize) {
        self.chain.truncate((keep - self.lookahead) / PAGE_TOKENS);
    }
}

fn whole(digest: &[u8]) -> PageHash {
    digest.try_into().expect("SHA-256 has 32 bytes")
}

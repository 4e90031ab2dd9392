//! How a step is described to the kernels: one array of words, whose layout depends only on the
//! step's [`Shape`]. So one graph serves every step of that shape.

use std::cmp::Reverse;

use super::entries::{AttentionWork, SamplingParams, SequenceRows, Tile};
use super::shapes::Shape;
use crate::core::PAGE_TOKENS;
use crate::exec::{SequenceChunk, Step, logit_row_indices};

/// The most queries in a tile.
pub(crate) const TILE_ROWS: usize = 128;
/// A shape has room for far more tiles than most steps have, so blocks go on to any further ones.
pub(crate) const SPARE_TILES: usize = 8;
/// Marks a token id as the row of the last step that samples it; see `begin.cu`.
pub(crate) const FOLLOWS: u32 = 1 << 31;
const NO_PAGE: u32 = u32::MAX;

const fn words_of<T>() -> usize {
    size_of::<T>() / size_of::<u32>()
}

/// Where each list starts, in words.
pub(crate) struct Layout {
    pub chunks: usize,
    pub ids: usize,
    pub positions: usize,
    pub logit_rows: usize,
    pub samplings: usize,
    pub state_rows: usize,
    /// For each token, the number of its chunk.
    pub token_chunks: usize,
    /// For each chunk, whether its sequence is past LongRoPE's original context.
    pub long_chunks: usize,
    /// How many tokens each group of ranks has.
    pub live: usize,
    /// The block tables of every chunk, cache group by cache group.
    pub page_lists: usize,
}

/// The lists that each cache group has for itself. They come first.
pub(crate) struct PagesLayout {
    /// Those of the sequences that decode, and then those of prompts.
    pub tiles: usize,
    pub work: usize,
    pub token_pages: usize,
    /// The same, but for the tokens that decode, which have none.
    pub prompt_pages: usize,
    /// For each token, where its sequence's block table starts.
    pub first_pages: usize,
    end: usize,
}

impl Shape {
    /// A model without a cache has the tiles of group 0 too.
    pub fn pages_layout(self, cache_group: usize) -> PagesLayout {
        let tokens = self.bucket.tokens;
        let lengths = [
            self.tiles() * words_of::<Tile>(),
            words_of::<AttentionWork>(),
            tokens,
            tokens,
            tokens,
        ];
        let each = lengths
            .iter()
            .sum::<usize>()
            .next_multiple_of(words_of::<Tile>());
        let [tiles, work, token_pages, prompt_pages, first_pages] =
            std::array::from_fn(|list| cache_group * each + lengths[..list].iter().sum::<usize>());
        PagesLayout {
            tiles,
            work,
            token_pages,
            prompt_pages,
            first_pages,
            end: tiles + each,
        }
    }

    pub fn layout(self) -> Layout {
        let mut end = self.pages_layout(self.cache_groups.max(1) - 1).end;
        let mut list = |words| {
            end += words;
            end - words
        };
        Layout {
            chunks: list(self.sequences * words_of::<SequenceRows>()),
            ids: list(self.bucket.tokens),
            positions: list(self.bucket.tokens),
            logit_rows: list(self.rows()),
            samplings: list(self.rows() * words_of::<SamplingParams>()),
            state_rows: list(self.bucket.tokens),
            token_chunks: list(self.bucket.tokens),
            long_chunks: list(self.sequences),
            live: list(self.groups),
            page_lists: end,
        }
    }

    /// Writes a group's description, and returns its length. What only fills the bucket has no tile, no chunk
    /// and no page, so it touches no sequence's state. `last_rows` has the last logit row of each chunk of the
    /// step before.
    pub fn describe(
        self,
        step: &Step,
        group: usize,
        last_rows: &[u32],
        words: &mut [u32],
    ) -> usize {
        let (at, chunks) = (self.layout(), step.chunks_of(group));
        let gathered = at.page_lists + self.bucket.gathered_pages;
        words[..gathered].fill(0);
        for SequenceChunk { group, tokens, .. } in &step.chunks {
            words[at.live + group] += tokens.len() as u32;
        }
        for (word, row) in words[at.logit_rows..]
            .iter_mut()
            .zip(logit_row_indices(chunks))
        {
            *word = row as u32;
        }

        let (mut row, mut logit_row) = (0, 0);
        for (number, chunk) in chunks.iter().enumerate() {
            let whole = SequenceRows {
                first_row: row as i32,
                rows: chunk.tokens.len() as i32,
                first_position: chunk.start as i32,
                slot: chunk.slot as i32,
            };
            set(&mut words[at.chunks..], number, whole);
            words[at.long_chunks + number] = chunk.is_long.into();
            for (index, &id) in chunk.tokens.iter().enumerate() {
                words[at.ids + row] = chunk
                    .follows
                    .map_or(id, |earlier| FOLLOWS | last_rows[earlier]);
                words[at.positions + row] = (chunk.start + index) as u32;
                words[at.token_chunks + row] = number as u32;
                words[at.state_rows + row] = (chunk.state_row + index) as u32;
                row += 1;
            }
            // Logits that are returned must stay as they are, so the host samples from those.
            for (asked, row) in chunk.rows().zip(logit_row..).filter(|_| !chunk.logits) {
                set(&mut words[at.samplings..], row, SamplingParams::of(&asked));
            }
            logit_row += chunk.logit_rows();
        }
        let cache_groups = 0..self.cache_groups.max(1);
        let pages = cache_groups.fold(0, |pages, index| {
            self.describe_pages(chunks, index, pages, words)
        });
        gathered.max(at.page_lists + pages)
    }

    /// Lists one cache group's block tables after so many `pages`, and returns how many there are then.
    fn describe_pages(
        self,
        chunks: &[SequenceChunk],
        cache_group: usize,
        mut pages: usize,
        words: &mut [u32],
    ) -> usize {
        let (at, page_lists) = (self.pages_layout(cache_group), self.layout().page_lists);
        words[at.token_pages..at.end].fill(NO_PAGE);
        let (mut row, mut decoding, mut work) = (0, 0, AttentionWork::default());
        let mut tiles = chunks
            .iter()
            .filter(|chunk| chunk.tokens.len() == 1)
            .count();
        for chunk in chunks {
            let table = chunk.block_tables.get(cache_group);
            let (skipped, listed) = table.map_or((0, &[][..]), |table| (table.first, &table.pages));
            // Kernels count from position 0, and never read the pages that a window has left behind.
            let first_page = pages as i32 - skipped as i32;
            for (index, position) in (chunk.start..chunk.end()).enumerate() {
                if index % TILE_ROWS == 0 {
                    let rows = TILE_ROWS.min(chunk.tokens.len() - index);
                    let tile = Tile {
                        first_row: row as i32,
                        rows: rows as i32,
                        first_position: position as i32,
                        first_page,
                    };
                    let next = if chunk.tokens.len() == 1 {
                        &mut decoding
                    } else {
                        &mut tiles
                    };
                    set(&mut words[at.tiles..], *next, tile);
                    *next += 1;
                    work.add(
                        chunk.tokens.len() == 1,
                        position + rows - skipped * PAGE_TOKENS,
                    );
                }
                let page = table.map_or(NO_PAGE, |table| table.page(position));
                words[at.token_pages + row] = page;
                if chunk.tokens.len() > 1 {
                    words[at.prompt_pages + row] = page;
                }
                words[at.first_pages + row] = first_page as u32;
                row += 1;
            }
            words[page_lists + pages..][..listed.len()].copy_from_slice(listed);
            pages += listed.len();
        }
        set(&mut words[at.work..], 0, work);
        // The longest tiles start first, so that the short ones fill the gaps at the end.
        let tiles: &mut [Tile] =
            bytemuck::cast_slice_mut(&mut words[at.tiles..][..tiles * words_of::<Tile>()]);
        let (decoding, prompts) = tiles.split_at_mut(decoding);
        for tiles in [decoding, prompts] {
            tiles.sort_unstable_by_key(|tile| Reverse(tile.first_position));
        }
        pages
    }
}

/// Writes one entry of a list.
fn set<T: bytemuck::Pod>(list: &mut [u32], index: usize, entry: T) {
    list[index * words_of::<T>()..][..words_of::<T>()]
        .copy_from_slice(bytemuck::cast_slice(&[entry]));
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cuda::lower::shapes::tests::shapes;
    use crate::exec::BlockTable;

    #[test]
    fn filler_rows_have_no_page_and_no_tile() {
        let chunk = |start, pages| SequenceChunk {
            tokens: vec![9],
            start,
            block_tables: vec![BlockTable { first: 0, pages }],
            logits: true,
            ..SequenceChunk::default()
        };
        let chunks = vec![chunk(3, vec![5]), chunk(64, vec![0, 2]), chunk(0, vec![1])];
        let step = Step {
            chunks,
            ..Step::default()
        };
        let shape = shapes(64, &[]).of(&step);
        let (at, own, mut words) = (shape.layout(), shape.pages_layout(0), [7; 200]);
        let end = shape.describe(&step, 0, &[], &mut words);
        assert_eq!(
            words[..own.work],
            [1, 1, 64, 1, 0, 1, 3, 0, 2, 1, 0, 3, 0, 0, 0, 0]
        );
        assert_eq!(words[at.chunks..at.ids][8..], [2, 1, 0, 0, 0, 0, 0, 0]);
        assert_eq!(words[own.token_pages..own.prompt_pages], [5, 2, 1, NO_PAGE]);
        assert_eq!(words[at.page_lists..end], [5, 0, 2, 1]);
    }
}

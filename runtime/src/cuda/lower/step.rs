//! How a step is described to the kernels: one array of words, whose layout depends only on the
//! step's [`Shape`]. So one graph serves every step of that shape.

use std::cmp::Reverse;

use super::GEMV_TOKENS;
use super::entries::{RowEdits, SamplingParams, SequenceRows, Tile};
use crate::core::{LogitEdits, MAX_LOGIT_ROWS, PAGE_TOKENS, padded, step_tokens};
use crate::cuda::sys::Address;
use crate::exec::{SequenceChunk, Step, logit_row_indices};
use crate::graph::Bucket;

/// The most queries in a tile.
pub(crate) const TILE_ROWS: usize = 128;
const TILE_WORDS: usize = size_of::<Tile>() / 4;
const SEQUENCE_WORDS: usize = size_of::<SequenceRows>() / 4;
const SAMPLING_WORDS: usize = size_of::<SamplingParams>() / 4;
const EDITS_WORDS: usize = size_of::<RowEdits>() / 4;
/// Bounds the memory for expanded keys and values. Beyond it, latent attention stays absorbed.
pub(crate) const MAX_GATHERED_PAGES: usize = 256;
/// Expanding a position pays once about this many queries see it.
const LEAST_QUERIES: usize = 16;
const NO_PAGE: u32 = u32::MAX;

/// As in `edit_logits.cu`.
pub(crate) type Edit = [u32; 2];

/// Logits that are reported must stay as they are, so the host edits a copy of those.
pub(crate) fn device_edits(chunk: &SequenceChunk) -> &[LogitEdits] {
    if chunk.logits { &[] } else { &chunk.edits }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Shape {
    pub bucket: Bucket,
    /// Of ranks, in a stage.
    pub groups: usize,
    pub tiles: usize,
    /// Whether each sequence has exactly one token.
    pub decodes: bool,
    pub edits_logits: bool,
    pub profiled: bool,
}

/// Where each list starts, in words. The tiles come first.
pub(crate) struct Layout {
    /// As many as there are tiles.
    pub chunks: usize,
    pub ids: usize,
    pub positions: usize,
    pub token_pages: usize,
    pub logit_rows: usize,
    pub samplings: usize,
    pub edits: usize,
    /// For each token, where its sequence's list of pages starts.
    pub first_pages: usize,
    pub state_rows: usize,
    /// For each token, the number of its chunk.
    pub token_chunks: usize,
    /// How many tokens each group has.
    pub live: usize,
    pub page_lists: usize,
}

impl Shape {
    pub fn largest(groups: usize) -> Self {
        let tokens = padded(step_tokens(groups));
        Self {
            bucket: Bucket {
                tokens,
                logit_rows: Some(MAX_LOGIT_ROWS.min(tokens)),
                gathers: true,
                gathered_pages: MAX_GATHERED_PAGES,
                ..Bucket::default()
            },
            groups,
            tiles: tokens,
            decodes: false,
            edits_logits: true,
            profiled: false,
        }
    }

    /// `gathers_kv` is whether the model has attention that could use gathered pages. `counts` are
    /// the tokens that graphs for prompts and mixed batches should have.
    pub fn of(step: &Step, groups: usize, gathers_kv: bool, counts: &[usize]) -> Self {
        let exact = step.bucket();
        let decodes =
            step.sample.is_none() && step.chunks.iter().all(|chunk| chunk.tokens.len() == 1);
        let largest = Self::largest(groups);
        let most = exact
            .logit_rows
            .map_or(largest.rows(), |_| largest.bucket.tokens);
        let fitting = counts
            .iter()
            .copied()
            .filter(|count| (exact.tokens..=most).contains(count));
        // Few tokens, as in verifying drafts, stream their weights, and padding would slow them.
        let asked = fitting
            .min()
            .filter(|_| !decodes && exact.tokens > GEMV_TOKENS);
        let pages = step.most(|chunk| chunk.pages.len());
        let pairs = step.most(|chunk| chunk.tokens.len() * chunk.pages.len());
        let expands = gathers_kv && pages <= MAX_GATHERED_PAGES && pairs >= LEAST_QUERIES * pages;
        let bucket = Bucket {
            tokens: asked.unwrap_or(padded(exact.tokens)),
            logit_rows: exact.logit_rows.map(padded),
            gathered_pages: if expands {
                pages.next_power_of_two()
            } else {
                0
            },
            ..exact
        };
        let tiles = step.most(|chunk| chunk.tokens.len().div_ceil(TILE_ROWS));
        Self {
            bucket,
            groups,
            tiles: if decodes {
                bucket.tokens
            } else {
                tiles.next_power_of_two()
            },
            decodes,
            edits_logits: step
                .chunks
                .iter()
                .any(|chunk| !device_edits(chunk).is_empty()),
            profiled: step.profiled,
        }
    }

    /// Rows of logits.
    pub fn rows(self) -> usize {
        self.bucket.logit_rows.unwrap_or(self.bucket.tokens)
    }

    pub fn layout(self) -> Layout {
        let mut end = self.tiles * TILE_WORDS;
        let mut list = |words| {
            end += words;
            end - words
        };
        Layout {
            chunks: list(self.tiles * SEQUENCE_WORDS),
            ids: list(self.bucket.tokens),
            positions: list(self.bucket.tokens),
            token_pages: list(self.bucket.tokens),
            logit_rows: list(self.rows()),
            samplings: list(self.rows() * SAMPLING_WORDS),
            edits: list(usize::from(self.edits_logits) * self.rows() * EDITS_WORDS),
            first_pages: list(self.bucket.tokens),
            state_rows: list(self.bucket.tokens),
            token_chunks: list(self.bucket.tokens),
            live: list(self.groups),
            page_lists: end,
        }
    }

    /// Writes a group's description, and returns its length. What only fills the bucket has no tile, no chunk
    /// and no page, so it touches no sequence's state. The lists of [`device_edits`] follow each other
    /// from `edits` on.
    pub fn describe(
        self,
        step: &Step,
        group: usize,
        first_sampled_token: usize,
        mut edits: Address,
        words: &mut [u32],
    ) -> usize {
        let (at, chunks) = (self.layout(), step.chunks_of(group));
        let gathered = at.page_lists + self.bucket.gathered_pages;
        words[..gathered].fill(0);
        words[at.first_pages..at.state_rows].fill(NO_PAGE);
        for SequenceChunk { group, tokens, .. } in &step.chunks {
            words[at.live + group] += tokens.len() as u32;
        }
        words[at.token_pages..at.logit_rows].fill(NO_PAGE);
        for (word, row) in words[at.logit_rows..]
            .iter_mut()
            .zip(logit_row_indices(chunks))
        {
            *word = row as u32;
        }

        let (mut row, mut tiles, mut logit_rows, mut pages) = (0, 0, 0, 0);
        for (number, chunk) in chunks.iter().enumerate() {
            let whole = SequenceRows {
                first_row: row as i32,
                rows: chunk.tokens.len() as i32,
                first_position: chunk.start as i32,
                slot: chunk.slot as i32,
            };
            set(&mut words[at.chunks..], number, whole);
            for (index, &id) in chunk.tokens.iter().enumerate() {
                let position = chunk.start + index;
                if index % TILE_ROWS == 0 {
                    let tile = Tile {
                        first_row: row as i32,
                        rows: TILE_ROWS.min(chunk.tokens.len() - index) as i32,
                        first_position: position as i32,
                        first_page: pages as i32,
                    };
                    set(words, tiles, tile);
                    tiles += 1;
                }
                words[at.ids + row] = id;
                words[at.positions + row] = position as u32;
                let page = chunk.pages.get(position / PAGE_TOKENS);
                words[at.token_pages + row] = page.copied().unwrap_or(NO_PAGE);
                words[at.token_chunks + row] = number as u32;
                words[at.first_pages + row] = pages as u32;
                words[at.state_rows + row] = (chunk.state_row + index) as u32;
                row += 1;
            }
            logit_rows += chunk.logit_rows();
            for (sampling, row) in chunk.samplings().zip(logit_rows - chunk.sampled.len()..) {
                let params = SamplingParams {
                    slot: (1 + first_sampled_token + row) as u32,
                    seed_low: sampling.seed as u32,
                    seed_high: (sampling.seed >> 32) as u32,
                    top_k: sampling.top_k,
                    temperature: sampling.temperature,
                    top_p: sampling.top_p,
                };
                set(&mut words[at.samplings..], row, params);
            }
            for (list, row) in device_edits(chunk)
                .iter()
                .zip(logit_rows - chunk.sampled.len()..)
            {
                let own = RowEdits {
                    address_low: edits as u32,
                    address_high: (edits >> 32) as u32,
                    count: list.edits.len() as i32,
                    penalty: list.repetition_penalty,
                };
                set(&mut words[at.edits..], row, own);
                edits += (list.edits.len() * size_of::<Edit>()) as u64;
            }
            words[at.page_lists + pages..][..chunk.pages.len()].copy_from_slice(&chunk.pages);
            pages += chunk.pages.len();
        }
        // The longest tiles start first, so that the short ones fill the gaps at the end.
        let tiles: &mut [Tile] = bytemuck::cast_slice_mut(&mut words[..tiles * TILE_WORDS]);
        tiles.sort_unstable_by_key(|tile| Reverse(tile.first_position));
        gathered.max(at.page_lists + pages)
    }
}

/// Writes one entry of a list.
fn set<T: bytemuck::Pod>(list: &mut [u32], index: usize, entry: T) {
    let words = size_of::<T>() / size_of::<u32>();
    list[index * words..][..words].copy_from_slice(bytemuck::cast_slice(&[entry]));
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::core::MAX_STEP_TOKENS;

    #[test]
    fn filler_rows_have_no_page_and_no_tile() {
        let chunk = |start, pages| SequenceChunk {
            tokens: vec![9],
            start,
            pages,
            ..SequenceChunk::default()
        };
        let chunks = vec![chunk(3, vec![5]), chunk(64, vec![0, 2]), chunk(0, vec![1])];
        let step = Step {
            chunks,
            ..Step::default()
        };
        let shape = Shape::of(&step, 1, false, &[]);
        let (at, mut words) = (shape.layout(), [7; 100]);
        let end = shape.describe(&step, 0, 0, 0, &mut words);
        assert_eq!(
            words[..at.chunks],
            [1, 1, 64, 1, 0, 1, 3, 0, 2, 1, 0, 3, 0, 0, 0, 0]
        );
        assert_eq!(words[at.chunks..at.ids][8..], [2, 1, 0, 0, 0, 0, 0, 0]);
        assert_eq!(words[at.token_pages..at.logit_rows], [5, 2, 1, NO_PAGE]);
        assert_eq!(words[at.page_lists..end], [5, 0, 2, 1]);
    }

    #[test]
    fn prompts_and_mixed_batches_are_padded_to_the_next_graph() {
        let tokens = |lengths: &[usize], logits, groups| {
            let chunk = |&length| SequenceChunk {
                tokens: vec![0; length],
                logits,
                ..SequenceChunk::default()
            };
            let step = Step {
                chunks: lengths.iter().map(chunk).collect(),
                ..Step::default()
            };
            Shape::of(&step, groups, false, &[1536, 64, 512])
                .bucket
                .tokens
        };
        assert_eq!(tokens(&[9], false, 1), 64);
        assert_eq!(tokens(&[1, 1, 63], false, 1), 512);
        assert_eq!(tokens(&[600], false, 1), 1536);
        // Few tokens, decoding, no graph as large, too many rows of logits, and too many for a group.
        assert_eq!(tokens(&[3], false, 1), 4);
        assert_eq!(tokens(&[1; 20], false, 1), 24);
        assert_eq!(tokens(&[1600], false, 1), 1664);
        assert_eq!(tokens(&[600], true, 1), 640);
        assert_eq!(tokens(&[600], false, 2), 640);
    }

    #[test]
    fn no_bucket_exceeds_the_largest() {
        assert!(
            (0..=MAX_STEP_TOKENS).all(|count| (count..=MAX_STEP_TOKENS).contains(&padded(count)))
        );
        assert_eq!(padded(MAX_LOGIT_ROWS), MAX_LOGIT_ROWS);
    }
}

//! How a step is described to the kernels: one array of words, whose layout depends only on the
//! step's [`Shape`]. So one graph serves every step of that shape.

use std::cmp::Reverse;

use super::driver::Address;
use crate::core::{LogitEdits, MAX_WANTED_ROWS, PAGE_TOKENS, padded, step_tokens};
use crate::cuda::lower::MOST_TOKENS as STREAMED_TOKENS;
use crate::exec::{Span, Step, wanted_rows};
use crate::graph::Bucket;

/// The most queries in a tile.
pub(crate) const TILE_ROWS: usize = 128;
/// The sizes of `Tile` and `Span` in `step.cuh`, of `Draw` in `sample.cuh`, and of
/// `RowEdits` in `edit_logits.cu`.
const TILE_WORDS: usize = 4;
const DRAW_WORDS: usize = 6;
const EDITS_WORDS: usize = 4;
/// Bounds the memory for expanded keys and values. Beyond it, latent attention stays absorbed.
pub(crate) const MAX_RECALLED_PAGES: usize = 256;
/// Expanding a position pays once about this many queries see it.
const LEAST_QUERIES: usize = 16;
const NO_PAGE: u32 = u32::MAX;

/// As in `edit_logits.cu`.
pub(crate) type Edit = [u32; 2];

/// Logits that are reported must stay as they are, so the host edits a copy of those.
pub(crate) fn device_edits(span: &Span) -> &[LogitEdits] {
    if span.logits { &[] } else { &span.edits }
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
    pub spans: usize,
    pub ids: usize,
    pub positions: usize,
    pub token_pages: usize,
    pub wanted: usize,
    pub draws: usize,
    pub edits: usize,
    /// For each token, where its sequence's list of pages starts.
    pub first_pages: usize,
    pub state_rows: usize,
    /// For each token, the number of its span.
    pub token_spans: usize,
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
                wanted: Some(MAX_WANTED_ROWS.min(tokens)),
                gathers: true,
                recalled_pages: MAX_RECALLED_PAGES,
                ..Bucket::default()
            },
            groups,
            tiles: tokens,
            decodes: false,
            edits_logits: true,
            profiled: false,
        }
    }

    /// `recalls` is whether the model has attention that could use recalled pages. `counts` are
    /// the tokens that graphs for prompts and mixed batches should have.
    pub fn of(step: &Step, groups: usize, recalls: bool, counts: &[usize]) -> Self {
        let exact = step.bucket();
        let decodes = step.sample.is_none() && step.spans.iter().all(|span| span.tokens.len() == 1);
        let largest = Self::largest(groups);
        let most = exact
            .wanted
            .map_or(largest.rows(), |_| largest.bucket.tokens);
        let fitting = counts
            .iter()
            .copied()
            .filter(|count| (exact.tokens..=most).contains(count));
        // Few tokens, as in verifying drafts, stream their weights, and padding would slow them.
        let asked = fitting
            .min()
            .filter(|_| !decodes && exact.tokens > STREAMED_TOKENS);
        let pages = step.most(|span| span.pages.len());
        let pairs = step.most(|span| span.tokens.len() * span.pages.len());
        let expands = recalls && pages <= MAX_RECALLED_PAGES && pairs >= LEAST_QUERIES * pages;
        let bucket = Bucket {
            tokens: asked.unwrap_or(padded(exact.tokens)),
            wanted: exact.wanted.map(padded),
            recalled_pages: if expands {
                pages.next_power_of_two()
            } else {
                0
            },
            ..exact
        };
        let tiles = step.most(|span| span.tokens.len().div_ceil(TILE_ROWS));
        Self {
            bucket,
            groups,
            tiles: if decodes {
                bucket.tokens
            } else {
                tiles.next_power_of_two()
            },
            decodes,
            edits_logits: step.spans.iter().any(|span| !device_edits(span).is_empty()),
            profiled: step.profiled,
        }
    }

    /// Rows of logits.
    pub fn rows(self) -> usize {
        self.bucket.wanted.unwrap_or(self.bucket.tokens)
    }

    pub fn layout(self) -> Layout {
        let mut end = self.tiles * TILE_WORDS;
        let mut list = |words| {
            end += words;
            end - words
        };
        Layout {
            spans: list(self.tiles * TILE_WORDS),
            ids: list(self.bucket.tokens),
            positions: list(self.bucket.tokens),
            token_pages: list(self.bucket.tokens),
            wanted: list(self.rows()),
            draws: list(self.rows() * DRAW_WORDS),
            edits: list(usize::from(self.edits_logits) * self.rows() * EDITS_WORDS),
            first_pages: list(self.bucket.tokens),
            state_rows: list(self.bucket.tokens),
            token_spans: list(self.bucket.tokens),
            live: list(self.groups),
            page_lists: end,
        }
    }

    /// Writes a group's description, and returns its length. What only fills the bucket has no tile, no span
    /// and no page, so it touches no sequence's state. The lists of [`device_edits`] follow each other
    /// from `edits` on.
    pub fn describe(
        self,
        step: &Step,
        group: usize,
        first_winner: usize,
        mut edits: Address,
        words: &mut [u32],
    ) -> usize {
        let (at, spans) = (self.layout(), step.spans_of(group));
        let recalled = at.page_lists + self.bucket.recalled_pages;
        words[..recalled].fill(0);
        words[at.first_pages..at.state_rows].fill(NO_PAGE);
        for Span { group, tokens, .. } in &step.spans {
            words[at.live + group] += tokens.len() as u32;
        }
        words[at.token_pages..at.wanted].fill(NO_PAGE);
        for (word, row) in words[at.wanted..].iter_mut().zip(wanted_rows(spans)) {
            *word = row as u32;
        }

        let (mut row, mut tiles, mut wanted, mut pages) = (0, 0, 0, 0);
        for (number, span) in spans.iter().enumerate() {
            let whole = [row, span.tokens.len(), span.start, span.slot];
            words[at.spans..].as_chunks_mut().0[number] = whole.map(|field| field as u32);
            for (index, &id) in span.tokens.iter().enumerate() {
                let position = span.start + index;
                if index % TILE_ROWS == 0 {
                    let tile = [
                        row,
                        TILE_ROWS.min(span.tokens.len() - index),
                        position,
                        pages,
                    ];
                    words.as_chunks_mut().0[tiles] = tile.map(|field| field as u32);
                    tiles += 1;
                }
                words[at.ids + row] = id;
                words[at.positions + row] = position as u32;
                let page = span.pages.get(position / PAGE_TOKENS);
                words[at.token_pages + row] = page.copied().unwrap_or(NO_PAGE);
                words[at.token_spans + row] = number as u32;
                words[at.first_pages + row] = pages as u32;
                words[at.state_rows + row] = (span.state_row + index) as u32;
                row += 1;
            }
            wanted += span.wanted();
            for (draw, row) in span.draws().zip(wanted - span.drawn.len()..) {
                let (low, high) = (draw.seed as u32, (draw.seed >> 32) as u32);
                words[at.draws..].as_chunks_mut::<DRAW_WORDS>().0[row] = [
                    (1 + first_winner + row) as u32,
                    low,
                    high,
                    draw.top_k,
                    draw.temperature.to_bits(),
                    draw.top_p.to_bits(),
                ];
            }
            for (list, row) in device_edits(span).iter().zip(wanted - span.drawn.len()..) {
                words[at.edits..].as_chunks_mut::<EDITS_WORDS>().0[row] = [
                    edits as u32,
                    (edits >> 32) as u32,
                    list.edits.len() as u32,
                    list.repetition_penalty.to_bits(),
                ];
                edits += (list.edits.len() * size_of::<Edit>()) as u64;
            }
            words[at.page_lists + pages..][..span.pages.len()].copy_from_slice(&span.pages);
            pages += span.pages.len();
        }
        // The longest tiles start first, so that the short ones fill the gaps at the end.
        let tiles = &mut words.as_chunks_mut::<TILE_WORDS>().0[..tiles];
        tiles.sort_unstable_by_key(|&[_, _, position, _]| Reverse(position));
        recalled.max(at.page_lists + pages)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::core::MAX_STEP_TOKENS;

    #[test]
    fn filler_rows_have_no_page_and_no_tile() {
        let span = |start, pages| Span {
            tokens: vec![9],
            start,
            pages,
            ..Span::default()
        };
        let spans = vec![span(3, vec![5]), span(64, vec![0, 2]), span(0, vec![1])];
        let step = Step {
            spans,
            ..Step::default()
        };
        let shape = Shape::of(&step, 1, false, &[]);
        let (at, mut words) = (shape.layout(), [7; 100]);
        let end = shape.describe(&step, 0, 0, 0, &mut words);
        assert_eq!(
            words[..at.spans],
            [1, 1, 64, 1, 0, 1, 3, 0, 2, 1, 0, 3, 0, 0, 0, 0]
        );
        assert_eq!(words[at.spans..at.ids][8..], [2, 1, 0, 0, 0, 0, 0, 0]);
        assert_eq!(words[at.token_pages..at.wanted], [5, 2, 1, NO_PAGE]);
        assert_eq!(words[at.page_lists..end], [5, 0, 2, 1]);
    }

    #[test]
    fn prompts_and_mixed_batches_are_padded_to_the_next_graph() {
        let tokens = |lengths: &[usize], logits, groups| {
            let span = |&length| Span {
                tokens: vec![0; length],
                logits,
                ..Span::default()
            };
            let step = Step {
                spans: lengths.iter().map(span).collect(),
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
        assert_eq!(padded(MAX_WANTED_ROWS), MAX_WANTED_ROWS);
    }
}

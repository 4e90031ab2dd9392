//! The shapes that steps are padded to. There are few enough that warm-up can capture a graph for each.

use std::collections::HashSet;

use super::GEMV_TOKENS;
use super::step::TILE_ROWS;
use crate::core::{MAX_LOGIT_ROWS, MAX_STEP_TOKENS, PAGE_TOKENS, StepLimits, padded, step_tokens};
use crate::exec::Step;
use crate::graph::{Bucket, Entry, Program};

/// Bounds the memory for expanded keys and values. Beyond it, latent attention stays absorbed.
pub(crate) const MAX_GATHERED_PAGES: usize = 256;
/// Expanding a position pays once about this many queries see it.
const LEAST_QUERIES: usize = 16;
/// For the sequences and logit rows of a step that has a prompt. Up to 256 rows, the head takes about as
/// long as reading its weights.
const SEQUENCE_COUNTS: [usize; 7] = [1, 8, 64, 256, 512, 768, MAX_LOGIT_ROWS];

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Shape {
    pub bucket: Bucket,
    /// Of ranks, in a stage.
    pub groups: usize,
    pub cache_groups: usize,
    /// The most sequences.
    pub sequences: usize,
    /// Whether each sequence has exactly one token.
    pub decodes: bool,
    pub profiled: bool,
}

impl Shape {
    /// Rows of logits.
    pub fn rows(self) -> usize {
        self.bucket.logit_rows.unwrap_or(self.bucket.tokens)
    }

    /// The most tiles.
    pub fn tiles(self) -> usize {
        let tokens = self.bucket.tokens;
        self.sequences + tokens.saturating_sub(self.sequences) / TILE_ROWS
    }
}

/// What decides the shapes of one rank.
#[derive(Clone)]
pub(crate) struct Shapes {
    pub groups: usize,
    pub cache_groups: usize,
    pub limits: StepLimits,
    /// The token counts that graphs for prompts and mixed batches should have.
    pub graph_tokens: Vec<usize>,
    /// Whether the model has latent attention that can be expanded.
    pub gathers_kv: bool,
    pub splits_vocabulary: bool,
}

impl Shapes {
    /// For the longest steps that any options allow.
    pub fn widest(program: &Program) -> Self {
        let mapping = &program.rank.mapping;
        let tokens = step_tokens(MAX_STEP_TOKENS, mapping.attention_dp);
        Self {
            groups: mapping.attention_dp,
            cache_groups: 1,
            limits: StepLimits {
                tokens,
                sequences: tokens.min(MAX_LOGIT_ROWS),
            },
            graph_tokens: Vec::new(),
            gathers_kv: true,
            splits_vocabulary: mapping.tp > 1,
        }
    }

    /// One token of each sequence.
    pub fn decode(&self, tokens: usize) -> Shape {
        Shape {
            bucket: Bucket {
                tokens,
                ..Bucket::default()
            },
            groups: self.groups,
            cache_groups: self.cache_groups,
            sequences: tokens,
            decodes: true,
            profiled: false,
        }
    }

    /// Without `logit_rows`, every token has logits.
    fn mixed(&self, tokens: usize, logit_rows: Option<usize>, gathered_pages: usize) -> Shape {
        Shape {
            bucket: Bucket {
                tokens,
                logit_rows,
                gathered_pages,
                ..Bucket::default()
            },
            sequences: logit_rows.unwrap_or(tokens),
            decodes: false,
            ..self.decode(tokens)
        }
    }

    pub fn largest(&self) -> Shape {
        let tokens = padded(self.limits.tokens);
        let mut shape = self.mixed(tokens, Some(tokens.min(MAX_LOGIT_ROWS)), MAX_GATHERED_PAGES);
        shape.bucket.gathers = true;
        shape
    }

    pub fn of(&self, step: &Step) -> Shape {
        let exact = step.bucket();
        let is_single = step.chunks.iter().all(|chunk| chunk.tokens.len() == 1);
        let shape = if step.sample.is_some() {
            self.mixed(exact.tokens, None, 0)
        } else if is_single && exact.logit_rows.is_none() {
            self.decode(padded(exact.tokens))
        } else {
            let tokens = self.padded_tokens(exact.tokens);
            let needed = step.most(|chunk| chunk.logit_rows().max(1));
            let mut rows = Self::row_counts(tokens).filter(|&rows| rows >= needed);
            let rows = rows
                .next()
                .filter(|_| exact.logit_rows.is_some() || tokens > MAX_LOGIT_ROWS);
            let pages = step.most(|chunk| {
                chunk
                    .block_tables
                    .first()
                    .map_or(0, |table| table.pages.len())
            });
            let pairs = step.most(|chunk| {
                chunk.tokens.len()
                    * chunk
                        .block_tables
                        .first()
                        .map_or(0, |table| table.pages.len())
            });
            let mut gathered = self
                .gathered_counts(tokens, rows)
                .filter(|&count| count >= pages);
            let gathered = gathered.next().filter(|_| pairs >= LEAST_QUERIES * pages);
            self.mixed(tokens, rows, gathered.unwrap_or(0))
        };
        Shape {
            bucket: Bucket {
                tokens: shape.bucket.tokens,
                logit_rows: shape.bucket.logit_rows,
                gathered_pages: shape.bucket.gathered_pages,
                gathers: exact.gathers && self.splits_vocabulary,
                ..exact
            },
            profiled: step.profiled,
            ..shape
        }
    }

    /// Pads prompts further while there are more than `most` shapes, though at worst by a half. Counts that
    /// were asked for stay.
    pub fn thin_out(&mut self, most: usize) {
        if !self.graph_tokens.is_empty() {
            return;
        }
        let largest = padded(self.limits.tokens);
        for per_octave in [4, 2] {
            if self.all(Entry::default()).len() > most {
                let is_kept =
                    |count: &usize| count.is_multiple_of((1 << count.ilog2()) / per_octave);
                let counts = (GEMV_TOKENS..largest).step_by(GEMV_TOKENS).filter(is_kept);
                self.graph_tokens = counts.chain([largest]).collect();
            }
        }
    }

    /// Every shape that a scheduled step of this entry can have.
    pub fn all(&self, entry: Entry) -> Vec<Shape> {
        let mut counts =
            Vec::from_iter((1..=self.limits.tokens).map(|tokens| self.padded_tokens(tokens)));
        counts.sort_unstable();
        counts.dedup();
        let mut batches = Vec::from_iter((1..=self.limits.sequences).map(padded));
        batches.dedup();
        let mut shapes = Vec::from_iter(batches.into_iter().map(|batch| self.decode(batch)));
        for tokens in counts {
            let all_rows = (tokens <= MAX_LOGIT_ROWS).then_some(None);
            for rows in Self::row_counts(tokens).map(Some).chain(all_rows) {
                let gathered = self.gathered_counts(tokens, rows).chain([0]);
                shapes.extend(gathered.map(|pages| self.mixed(tokens, rows, pages)));
            }
        }
        let variants = |shape: Shape| {
            let gathers = [false]
                .into_iter()
                .chain(self.splits_vocabulary.then_some(true));
            gathers.map(move |gathers| Shape {
                bucket: Bucket {
                    entry,
                    gathers,
                    ..shape.bucket
                },
                ..shape
            })
        };
        let mut seen = HashSet::new();
        shapes.retain(|&shape| seen.insert(shape));
        shapes.into_iter().flat_map(variants).collect()
    }

    /// Few tokens, as in verifying drafts, stream their weights, and padding would slow them.
    fn padded_tokens(&self, tokens: usize) -> usize {
        let fitting = tokens..=padded(self.limits.tokens);
        let asked = self
            .graph_tokens
            .iter()
            .copied()
            .filter(|count| fitting.contains(count));
        asked
            .min()
            .filter(|_| tokens > GEMV_TOKENS)
            .unwrap_or(padded(tokens))
    }

    fn row_counts(tokens: usize) -> impl Iterator<Item = usize> {
        SEQUENCE_COUNTS
            .into_iter()
            .map(move |rows| rows.min(tokens))
    }

    /// Room for a new prompt, for one that goes on, and for as much as can be expanded.
    fn gathered_counts(&self, tokens: usize, rows: Option<usize>) -> impl Iterator<Item = usize> {
        // Each sequence has at least a page.
        let may_expand =
            self.gathers_kv && tokens >= LEAST_QUERIES && rows <= Some(MAX_GATHERED_PAGES);
        let own = tokens.div_ceil(PAGE_TOKENS).next_power_of_two();
        let counts = [own, 4 * own, MAX_GATHERED_PAGES].map(|pages| pages.min(MAX_GATHERED_PAGES));
        counts.into_iter().filter(move |_| may_expand)
    }
}

#[cfg(test)]
pub(super) mod tests {
    use super::*;
    use crate::core::{Sampling, uniform};
    use crate::exec::{BlockTable, SequenceChunk};

    pub fn shapes(tokens: usize, graph_tokens: &[usize]) -> Shapes {
        Shapes {
            groups: 1,
            cache_groups: 1,
            limits: StepLimits {
                tokens,
                sequences: MAX_LOGIT_ROWS.min(tokens),
            },
            graph_tokens: graph_tokens.into(),
            gathers_kv: false,
            splits_vocabulary: false,
        }
    }

    #[test]
    fn prompts_and_mixed_batches_are_padded_to_the_next_graph() {
        let tokens = |lengths: &[usize], budget| {
            let chunk = |&length| SequenceChunk {
                tokens: vec![0; length],
                sampled: length..length + 1,
                ..SequenceChunk::default()
            };
            let step = Step {
                chunks: lengths.iter().map(chunk).collect(),
                ..Step::default()
            };
            shapes(budget, &[1536, 64, 512]).of(&step).bucket.tokens
        };
        assert_eq!(tokens(&[9], 2048), 64);
        assert_eq!(tokens(&[1, 1, 63], 2048), 512);
        assert_eq!(tokens(&[600], 2048), 1536);
        // Few tokens, decoding, no graph as large, and one past the budget.
        assert_eq!(tokens(&[3], 2048), 4);
        assert_eq!(tokens(&[1; 20], 2048), 24);
        assert_eq!(tokens(&[1600], 2048), 1664);
        assert_eq!(tokens(&[600], 1024), 640);
    }

    #[test]
    fn no_bucket_exceeds_the_largest() {
        assert!(
            (0..=MAX_STEP_TOKENS).all(|count| (count..=MAX_STEP_TOKENS).contains(&padded(count)))
        );
        assert_eq!(padded(MAX_LOGIT_ROWS), MAX_LOGIT_ROWS);
    }

    #[test]
    fn warm_up_has_the_shape_of_any_step() {
        let plain = shapes(MAX_STEP_TOKENS, &[]);
        assert!(plain.all(Entry::default()).len() < 450);
        let rich = Shapes {
            gathers_kv: true,
            splits_vocabulary: true,
            ..shapes(3000, &[64, 1536])
        };
        let mut thin = plain.clone();
        thin.thin_out(450);
        assert!(thin.graph_tokens.is_empty());
        thin.thin_out(100);
        assert!(thin.all(Entry::default()).len() < 180);
        assert!((17..=MAX_STEP_TOKENS).all(|tokens| 2 * thin.padded_tokens(tokens) < 3 * tokens));
        for shapes in [plain, rich, thin] {
            let warm = HashSet::<Shape>::from_iter(shapes.all(Entry::default()));
            for seed in 0..400 {
                let mut index = 0;
                let mut up_to = |most: usize| {
                    index += 1;
                    (most as f32 + 1.0).powf(uniform(seed, index)) as usize
                };
                let (mut tokens, mut rows, mut step) =
                    (shapes.limits.tokens, MAX_LOGIT_ROWS, Step::default());
                let (longest, reports) = (up_to(tokens), up_to(3) == 3);
                for _ in 0..up_to(MAX_LOGIT_ROWS) {
                    let length =
                        up_to(longest)
                            .min(tokens)
                            .min(if reports { rows } else { tokens });
                    if length == 0 || rows == 0 {
                        break;
                    }
                    let chunk = SequenceChunk {
                        tokens: vec![0; length],
                        block_tables: vec![BlockTable::lowest(length + up_to(500))],
                        logits: reports,
                        sampled: 0..usize::from(up_to(9) < 9),
                        sampling: Sampling {
                            temperature: 1.0,
                            top_k: (seed % 2) as u32,
                            ..Sampling::default()
                        },
                        ..SequenceChunk::default()
                    };
                    (tokens, rows) = (tokens - length, rows - chunk.logit_rows().max(1));
                    step.chunks.push(chunk);
                }
                let shape = shapes.of(&step);
                assert!(warm.contains(&shape), "{shape:?}");
                assert!(step.chunks.len() <= shape.sequences);
                assert!(step.most(SequenceChunk::logit_rows) <= shape.rows());
                assert!(step.most(|chunk| chunk.tokens.len().div_ceil(TILE_ROWS)) <= shape.tiles());
            }
        }
    }
}

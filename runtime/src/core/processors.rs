//! What changes a row of logits before a token is sampled from it, as transformers' logits processors
//! do. The engine lists the changes, and the rank that has a logit makes them.

use std::collections::{BTreeMap, HashSet};

use serde::{Deserialize, Serialize};

use super::error::{Error, Result};

/// Penalties, biases and bans, named as in `generation_config.json` and applied in this order. The
/// default changes nothing.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct LogitsProcessors {
    /// Each number is added to the logit of its list's last token, wherever the others precede it.
    pub sequence_bias: Vec<(Vec<u32>, f32)>,
    /// Divides the positive logit of each token that has occurred, in the prompt too, and multiplies
    /// the negative one.
    pub repetition_penalty: f32,
    /// No run of this many tokens occurs twice, unless it is 0.
    pub no_repeat_ngram_size: usize,
    /// Runs of tokens that are never completed, but for a stop token by itself.
    pub bad_words_ids: Vec<Vec<u32>>,
    /// No stop token comes before there are this many new tokens.
    pub min_tokens: usize,
    /// The same, counting the prompt.
    pub min_length: usize,
    /// These never come.
    pub suppress_tokens: Vec<u32>,
    /// These never come first.
    pub begin_suppress_tokens: Vec<u32>,
}

impl Default for LogitsProcessors {
    fn default() -> Self {
        Self {
            sequence_bias: Vec::new(),
            repetition_penalty: 1.0,
            no_repeat_ngram_size: 0,
            bad_words_ids: Vec::new(),
            min_tokens: 0,
            min_length: 0,
            suppress_tokens: Vec::new(),
            begin_suppress_tokens: Vec::new(),
        }
    }
}

impl LogitsProcessors {
    pub(crate) fn check(&self) -> Result<()> {
        let penalty = self.repetition_penalty;
        let refusal = if !(penalty > 0.0 && penalty.is_normal()) {
            format!("`repetition_penalty` must be above 0, not {penalty}")
        } else if self.biases().any(|(tokens, _)| tokens.is_empty()) {
            "each list in `sequence_bias` and `bad_words_ids` needs a token".into()
        } else if self
            .biases()
            .any(|(_, bias)| bias.is_nan() || bias == f32::INFINITY)
        {
            "a bias in `sequence_bias` is infinite, or no number".into()
        } else {
            return Ok(());
        };
        Err(Error::Request(refusal))
    }

    /// Whether the host must have seen a token to list the changes after it. The repetition penalty
    /// needs no such wait, since a rank adds the token that it was given.
    pub(crate) fn read_last_token(&self) -> bool {
        self.no_repeat_ngram_size > 0 || self.biases().any(|(tokens, _)| tokens.len() > 1)
    }

    fn biases(&self) -> impl Iterator<Item = (&[u32], f32)> {
        let biased = self
            .sequence_bias
            .iter()
            .map(|(tokens, bias)| (&tokens[..], *bias));
        biased.chain(
            self.bad_words_ids
                .iter()
                .map(|tokens| (&tokens[..], f32::NEG_INFINITY)),
        )
    }
}

/// The changes to one row of logits.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct LogitEdits {
    pub repetition_penalty: f32,
    /// At most one for each token.
    pub edits: Vec<LogitEdit>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct LogitEdit {
    pub id: u32,
    pub bias: f32,
    pub has_occurred: bool,
}

impl LogitEdits {
    /// The logits are those of the ids from `first_id` on. `edit_logits.cu` does the same.
    pub fn apply(&self, logits: &mut [f32], first_id: usize) {
        for edit in &self.edits {
            if let Some(logit) = logits.get_mut((edit.id as usize).wrapping_sub(first_id)) {
                *logit = match (*logit + edit.bias, edit.has_occurred) {
                    (biased, false) => biased,
                    (biased, true) if biased < 0.0 => biased * self.repetition_penalty,
                    (biased, true) => biased / self.repetition_penalty,
                };
            }
        }
    }
}

/// One sequence's processors, and what they remember of it.
pub(crate) struct ProcessorState {
    pub processors: LogitsProcessors,
    prompt: usize,
    /// The distinct ones among the first `read` tokens, if there is a repetition penalty.
    occurred: HashSet<u32>,
    read: usize,
}

impl ProcessorState {
    /// `None` if they change nothing.
    pub fn new(processors: LogitsProcessors, prompt: usize) -> Option<Self> {
        (processors != LogitsProcessors::default()).then(|| Self {
            processors,
            prompt,
            occurred: HashSet::new(),
            read: 0,
        })
    }

    /// After the sequence has lost tokens.
    pub fn forget(&mut self) {
        self.occurred.clear();
        self.read = 0;
    }

    /// For the token at `position`, which follows `tokens` and `drafts`, and perhaps one more that is
    /// still being sampled.
    pub fn edits(
        &mut self,
        tokens: &[u32],
        drafts: &[u32],
        position: usize,
        stop: &[u32],
    ) -> LogitEdits {
        let penalty = self.processors.repetition_penalty;
        let history = match drafts {
            [_, ..] if self.processors.read_last_token() => &[tokens, drafts].concat(),
            _ => tokens,
        };
        let mut biases = self.biases(history, position, stop);
        let mut edits = Vec::new();
        if penalty != 1.0 {
            self.occurred.extend(&tokens[self.read..]);
            self.read = tokens.len();
            let drafted = HashSet::from_iter(drafts.iter().copied());
            edits.extend(
                self.occurred
                    .iter()
                    .chain(drafted.difference(&self.occurred))
                    .map(|&id| LogitEdit {
                        id,
                        bias: biases.remove(&id).unwrap_or(0.0),
                        has_occurred: true,
                    }),
            );
        }
        edits.extend(biases.into_iter().map(|(id, bias)| LogitEdit {
            id,
            bias,
            has_occurred: false,
        }));
        LogitEdits {
            repetition_penalty: penalty,
            edits,
        }
    }

    fn biases(&self, history: &[u32], position: usize, stop: &[u32]) -> BTreeMap<u32, f32> {
        let processors = &self.processors;
        let completed = |tokens: &[u32]| {
            let (&last, start) = tokens.split_last()?;
            history.ends_with(start).then_some(last)
        };
        let mut biases = BTreeMap::new();
        for (tokens, bias) in &processors.sequence_bias {
            if let Some(id) = completed(tokens) {
                *biases.entry(id).or_default() += bias;
            }
        }
        let mut banned = processors.suppress_tokens.clone();
        let words = processors.bad_words_ids.iter();
        banned.extend(
            words
                .filter(|it| !matches!(it[..], [id] if stop.contains(&id)))
                .filter_map(|it| completed(it)),
        );
        if processors.no_repeat_ngram_size > 0 {
            banned.extend(
                history
                    .windows(processors.no_repeat_ngram_size)
                    .filter_map(completed),
            );
        }
        if position
            < self
                .prompt
                .saturating_add(processors.min_tokens)
                .max(processors.min_length)
        {
            banned.extend(stop);
        }
        if position == self.prompt {
            banned.extend(&processors.begin_suppress_tokens);
        }
        biases.extend(banned.into_iter().map(|id| (id, f32::NEG_INFINITY)));
        biases
    }
}

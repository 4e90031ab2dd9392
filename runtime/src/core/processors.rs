//! What changes a row of logits before a token is sampled from it, as transformers' logits processors
//! do. The engine lists the changes, and the rank that has a logit makes them.

use std::collections::{BTreeMap, HashMap};
use std::fmt;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::error::{Error, Result};

/// Far past any useful penalty, and far from overflowing a logit.
const MAX_PENALTY: f32 = 100.0;

/// Penalties, biases and bans, named as in `generation_config.json` or OpenAI's API, and applied in this
/// order. The default changes nothing.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct LogitsProcessors {
    /// Each number is added to the logit of its list's last token, wherever the others precede it.
    /// A list of one token is a logit bias.
    pub sequence_bias: Vec<(Vec<u32>, f32)>,
    /// Divides the positive logit of each token that has occurred, in the prompt too, and multiplies
    /// the negative one.
    pub repetition_penalty: f32,
    /// Is taken from the logit of each token that has been generated.
    pub presence_penalty: f32,
    /// The same, for each time that it was generated.
    pub frequency_penalty: f32,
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
            presence_penalty: 0.0,
            frequency_penalty: 0.0,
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
        } else if [self.presence_penalty, self.frequency_penalty]
            .iter()
            .any(|it| !(-MAX_PENALTY..=MAX_PENALTY).contains(it))
        {
            format!(
                "`presence_penalty` and `frequency_penalty` must be from -{MAX_PENALTY} to {MAX_PENALTY}"
            )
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

    fn penalizes(&self) -> bool {
        self.repetition_penalty != 1.0
            || self.presence_penalty != 0.0
            || self.frequency_penalty != 0.0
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

type FillMask = dyn Fn(&[u32], &mut [u32]) + Send + Sync;

/// Says which tokens may come next, as a grammar does.
#[derive(Clone)]
pub struct TokenMask(Arc<FillMask>);

impl TokenMask {
    /// `fill` gets the tokens generated so far, and words that are all zero. It sets bit `id % 32` of
    /// word `id / 32` for each token that it allows.
    ///
    /// It runs on any thread, during the forward pass. With drafts or after a roll-back, the tokens
    /// need not go on from those of the last call, and a draft token may be one that it did not allow.
    pub fn new(fill: impl Fn(&[u32], &mut [u32]) + Send + Sync + 'static) -> Self {
        Self(Arc::new(fill))
    }
}

impl fmt::Debug for TokenMask {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("TokenMask")
    }
}

/// The changes to one row of logits.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct LogitEdits {
    pub repetition_penalty: f32,
    pub presence_penalty: f32,
    pub frequency_penalty: f32,
    /// At most one for each token.
    #[serde(with = "super::as_bytes")]
    pub edits: Vec<LogitEdit>,
    /// A bit for each token that is allowed, or empty.
    #[serde(with = "super::as_bytes")]
    pub mask: Vec<u32>,
}

/// `edit_logits.cu` reads these as they are.
#[derive(Clone, Copy, Debug, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub(crate) struct LogitEdit {
    id: u32,
    bias: f32,
    /// 0 if the token has not occurred, and else one more than the times that it was generated.
    count: u32,
}

impl LogitEdits {
    /// The logits are those of the ids from `first_id` on. `edit_logits.cu` does the same.
    pub fn apply(&self, logits: &mut [f32], first_id: usize) {
        for edit in &self.edits {
            if let Some(logit) = logits.get_mut((edit.id as usize).wrapping_sub(first_id)) {
                *logit = match (*logit + edit.bias, edit.count) {
                    (biased, 0) => biased,
                    (biased, _) if biased < 0.0 => biased * self.repetition_penalty,
                    (biased, _) => biased / self.repetition_penalty,
                };
                if edit.count > 1 {
                    *logit -=
                        self.presence_penalty + (edit.count - 1) as f32 * self.frequency_penalty;
                }
            }
        }
        for (id, logit) in (first_id..).zip(logits) {
            if self
                .mask
                .get(id / 32)
                .is_some_and(|word| word >> (id % 32) & 1 == 0)
            {
                *logit = f32::NEG_INFINITY;
            }
        }
    }
}

/// One sequence's processors, and what they remember of it.
pub(crate) struct ProcessorState {
    processors: LogitsProcessors,
    mask: Option<TokenMask>,
    vocabulary: usize,
    prompt: usize,
    /// The distinct ones among the first `read` tokens, if there is a penalty.
    occurred: Vec<LogitEdit>,
    places: HashMap<u32, usize>,
    read: usize,
}

impl ProcessorState {
    /// `None` if they change nothing.
    pub fn new(
        processors: LogitsProcessors,
        mask: Option<TokenMask>,
        vocabulary: usize,
        prompt: usize,
    ) -> Option<Self> {
        (processors != LogitsProcessors::default() || mask.is_some()).then(|| Self {
            processors,
            mask,
            vocabulary,
            prompt,
            occurred: Vec::new(),
            places: HashMap::new(),
            read: 0,
        })
    }

    pub fn has_mask(&self) -> bool {
        self.mask.is_some()
    }

    /// After the sequence has lost tokens.
    pub fn forget(&mut self) {
        self.occurred.clear();
        self.places.clear();
        self.read = 0;
    }

    /// For the token after `history`, of which all from `settled` on are draft tokens.
    pub fn edits(&mut self, history: &[u32], settled: usize, stop: &[u32]) -> LogitEdits {
        let penalizes = self.processors.penalizes();
        if penalizes {
            for (at, &id) in history.iter().enumerate().take(settled).skip(self.read) {
                let place = *self.places.entry(id).or_insert(self.occurred.len());
                edit_at(&mut self.occurred, place, id).occurs(at >= self.prompt);
            }
            self.read = settled;
        }
        let (mut edits, mut added) = (self.occurred.clone(), HashMap::new());
        let mut place_of = |id, next| {
            *self
                .places
                .get(&id)
                .unwrap_or_else(|| added.entry(id).or_insert(next))
        };
        for &id in history[settled..].iter().filter(|_| penalizes) {
            let place = place_of(id, edits.len());
            edit_at(&mut edits, place, id).occurs(true);
        }
        for (id, bias) in self.biases(history, stop) {
            let place = place_of(id, edits.len());
            edit_at(&mut edits, place, id).bias = bias;
        }
        let mut mask = Vec::new();
        if let Some(TokenMask(fill)) = &self.mask {
            mask.resize(self.vocabulary.div_ceil(32), 0);
            fill(history.get(self.prompt..).unwrap_or_default(), &mut mask);
        }
        let LogitsProcessors {
            repetition_penalty,
            presence_penalty,
            frequency_penalty,
            ..
        } = self.processors;
        LogitEdits {
            repetition_penalty,
            presence_penalty,
            frequency_penalty,
            edits,
            mask,
        }
    }

    fn biases(&self, history: &[u32], stop: &[u32]) -> BTreeMap<u32, f32> {
        let (processors, position) = (&self.processors, history.len());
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

impl LogitEdit {
    fn occurs(&mut self, is_generated: bool) {
        self.count = self.count.max(1) + u32::from(is_generated);
    }
}

/// Adds it if `place` is the end.
fn edit_at(edits: &mut Vec<LogitEdit>, place: usize, id: u32) -> &mut LogitEdit {
    if place == edits.len() {
        edits.push(LogitEdit {
            id,
            bias: 0.0,
            count: 0,
        });
    }
    &mut edits[place]
}

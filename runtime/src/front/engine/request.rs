//! What a caller asks of the engine, and what each step tells it.

use crate::core::{
    Error, LogitsProcessors, Logprobs, MAX_TOP_LOGPROBS, Result, Sampling, TokenMask,
};
use crate::front::summary::Summary;

/// A prompt to continue.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Request {
    pub prompt: Vec<u32>,
    /// The most tokens to add.
    pub max_tokens: usize,
    pub sampling: Sampling,
    /// By default those of [`crate::Checkpoint::generation_config`].
    pub processors: Option<LogitsProcessors>,
    /// Tokens that end the sequence, such as [`crate::Checkpoint::stop_tokens`].
    pub stop: Vec<u32>,
    /// Goes on past those tokens, which then matter only to the `processors`.
    pub ignore_eos: bool,
    /// Whether events carry the logits of the prompt's tokens.
    pub logits: bool,
    /// The first position that they are for.
    pub(crate) logits_from: usize,
    /// Asks for the logprob of each new token, and for those of this many top tokens, at most 20.
    pub logprobs: Option<usize>,
    /// The same for the prompt's tokens, from the second on.
    pub prompt_logprobs: Option<usize>,
    /// Limits which tokens may be sampled.
    pub mask: Option<TokenMask>,
    /// Only requests with the same salt share cached prefixes. Give each tenant its own.
    pub cache_salt: Option<String>,
}

impl Request {
    /// A greedy continuation that only its length ends.
    pub fn new(prompt: Vec<u32>, max_tokens: usize) -> Self {
        Self {
            prompt,
            max_tokens,
            sampling: Sampling::default(),
            processors: None,
            stop: Vec::new(),
            ignore_eos: false,
            logits: false,
            logits_from: 0,
            logprobs: None,
            prompt_logprobs: None,
            mask: None,
            cache_salt: None,
        }
    }

    /// Refuses what [`crate::Engine::add`] would, without the engine.
    pub fn check(&self, summary: &Summary) -> Result<()> {
        self.sampling.check()?;
        self.processors
            .iter()
            .try_for_each(LogitsProcessors::check)?;
        let Summary {
            vocabulary,
            context,
            max_length,
            ..
        } = *summary;
        let (tokens, top) = (self.prompt.len(), self.logprobs.max(self.prompt_logprobs));
        let refusal = if let Some(top) = top.filter(|&top| top > MAX_TOP_LOGPROBS) {
            format!("at most {MAX_TOP_LOGPROBS} top logprobs can be asked for, not {top}")
        } else if tokens == 0 {
            "the prompt has no tokens".into()
        } else if tokens > context {
            format!("the prompt has {tokens} tokens, but the model's context holds {context}")
        } else if tokens > max_length {
            format!("the prompt has {tokens} tokens, but the cache has room for {max_length}")
        } else if let Some(id) = self.prompt.iter().find(|&&id| id as usize >= vocabulary) {
            format!("token {id} is outside the model's vocabulary of {vocabulary}")
        } else {
            return Ok(());
        };
        Err(Error::Request(refusal))
    }
}

/// Names a sequence within its engine.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct SequenceId(pub(super) u64);

/// What one step did for one sequence.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Event {
    pub sequence: SequenceId,
    /// The next rows of `[prompt, vocabulary]`, if the request asked for them.
    pub logits: Vec<f32>,
    /// With those, the draft's rows: each predicts the token after next. The prompt's last token
    /// has none.
    pub draft_logits: Vec<f32>,
    /// The next token, once the whole prompt has been read.
    pub token: Option<u32>,
    /// That token's, if the request asked for them.
    pub logprobs: Option<Logprobs>,
    /// Those of the prompt's next tokens, likewise.
    pub prompt_logprobs: Vec<Logprobs>,
    /// How many of the prompt's tokens came from the prefix cache.
    pub cached_tokens: usize,
    /// Set in a sequence's last event.
    pub finish: Option<Finish>,
}

/// How many drafted tokens were put to the test, and how many were right.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Acceptance {
    pub drafted: usize,
    pub accepted: usize,
}

/// How busy an engine is.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Stats {
    /// Sequences that have pages, and those in the queue.
    pub running: usize,
    pub waiting: usize,
    /// The share of the KV cache that running sequences hold, from 0 to 1.
    pub cache_usage: f64,
    /// How often so far a sequence has lost its pages to an older one.
    pub preemptions: usize,
}

/// Why a sequence ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Finish {
    /// The event's token is a stop token.
    Stop,
    /// It has `max_tokens` new tokens.
    MaxTokens,
    /// It fills the model's context, or the whole cache.
    Full,
    /// The logits were not finite, which in f16 means that an activation overflowed.
    Overflow,
    /// The request's mask and processors allow no token.
    DeadEnd,
}

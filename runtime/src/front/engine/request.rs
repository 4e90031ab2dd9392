//! What a caller asks of the engine, and what each step tells it.

use crate::core::{
    Error, LogitsProcessors, Logprobs, MAX_TOP_LOGPROBS, Result, Sampling, TokenMask,
};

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
            logprobs: None,
            prompt_logprobs: None,
            mask: None,
            cache_salt: None,
        }
    }

    /// Checks what needs no model.
    pub(super) fn check(&self) -> Result<()> {
        self.sampling.check()?;
        self.processors
            .iter()
            .try_for_each(LogitsProcessors::check)?;
        match self.logprobs.max(self.prompt_logprobs) {
            Some(top) if top > MAX_TOP_LOGPROBS => Err(Error::Request(format!(
                "at most {MAX_TOP_LOGPROBS} top logprobs can be asked for, not {top}"
            ))),
            _ => Ok(()),
        }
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

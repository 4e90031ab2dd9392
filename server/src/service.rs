//! What the requests to a language model share.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::Sender;
use std::sync::{Arc, Mutex};

use shardwright_runtime::{Error, Summary};

use crate::Limits;
use crate::driver::Command;
use crate::error::{ApiError, Result};
use crate::metrics::Metrics;
use crate::model::Model;
use crate::served::Queue;

/// A tokenizer may drop white space, or put one token for a whole unknown word.
const LEAST_TOKEN_BYTES: usize = 32;

/// Tokenizing takes some 300 times the memory of a text, so longer ones take turns.
pub const LONG_TEXT_BYTES: usize = 1 << 20;

pub struct Service {
    pub model: Model,
    pub summary: Summary,
    /// Of a prompt and its answer together.
    pub max_length: usize,
    pub metrics: Arc<Metrics>,
    pub queue: Queue,
    commands: Sender<Command>,
    requests: AtomicU64,
    long_text: Mutex<()>,
}

impl Service {
    pub fn new(
        model: Model,
        summary: Summary,
        limits: &Limits,
        commands: Sender<Command>,
    ) -> Result<Self, Error> {
        let (max_length, context) = (
            limits.max_length.unwrap_or(summary.max_length),
            summary.context,
        );
        if max_length > summary.max_length {
            let most = match max_length > context {
                true => format!("the model's context holds {context}"),
                false => format!("the cache has room for {}", summary.max_length),
            };
            return Err(Error::Request(format!(
                "sequences of {max_length} tokens were asked for, but {most}"
            )));
        }
        Ok(Self {
            metrics: Metrics::new(model.name(), max_length).into(),
            queue: Queue::new(limits.max_sequences),
            requests: AtomicU64::new(0),
            long_text: Mutex::default(),
            model,
            summary,
            max_length,
            commands,
        })
    }

    pub fn next_id(&self) -> u64 {
        self.requests.fetch_add(1, Ordering::Relaxed)
    }

    /// If the engine has failed, the command is dropped, which tells whoever waits for it.
    pub fn send(&self, command: Command) {
        self.commands.send(command).ok();
    }

    /// Refuses a prompt that cannot fit, without the time and memory of tokenizing it.
    pub fn encode_prompt(
        &self,
        field: &str,
        text: &str,
        adds_special_tokens: bool,
    ) -> Result<Vec<u32>> {
        if text.len()
            > self
                .max_length
                .saturating_mul(self.model.longest_token.max(LEAST_TOKEN_BYTES))
        {
            return Err(self.too_long(field, &format!("the prompt has {} bytes", text.len())));
        }
        self.encode(text, adds_special_tokens)
    }

    pub fn encode(&self, text: &str, adds_special_tokens: bool) -> Result<Vec<u32>> {
        let _turn = (text.len() > LONG_TEXT_BYTES).then(|| self.long_text.lock());
        Ok(match adds_special_tokens {
            true => self.model.tokenizer.encode(text)?,
            false => self.model.tokenizer.encode_without_special_tokens(text)?,
        })
    }

    pub fn too_long(&self, field: &str, asked: &str) -> ApiError {
        ApiError::too_long(field, self.max_length, asked)
    }
}

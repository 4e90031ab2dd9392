//! One answer to one prompt: from the engine's events to text, and to the reason why it ends.

use serde_json::Value;
use shardwright_runtime::{Event, Finish, Logprobs, TextStream};

use crate::error::{ApiError, Result};
use crate::model::Model;

/// Where an answer ends, and what of it is printed.
#[derive(Clone, Default)]
pub struct Stops {
    pub strings: Vec<String>,
    /// Beside the model's own, and whatever `ignore_eos` says.
    pub tokens: Vec<u32>,
    /// No string counts in this many first tokens.
    pub min_tokens: usize,
    pub are_included: bool,
    /// The special tokens that are printed.
    pub shown: Vec<u32>,
}

/// What an answer has gained.
#[derive(Default)]
pub struct Delta {
    pub index: usize,
    pub text: String,
    pub tokens: Vec<u32>,
    pub logprobs: Vec<Logprobs>,
    /// All of them come with the first token.
    pub prompt_logprobs: Vec<Logprobs>,
    pub finish_reason: Option<&'static str>,
    /// The request's own stop string or stop token, if that has ended it.
    pub stop_reason: Value,
}

impl Delta {
    pub fn append(&mut self, next: Self) {
        self.text += &next.text;
        self.tokens.extend(next.tokens);
        self.logprobs.extend(next.logprobs);
        self.prompt_logprobs.extend(next.prompt_logprobs);
        (self.index, self.finish_reason, self.stop_reason) =
            (next.index, next.finish_reason, next.stop_reason);
    }
}

pub struct Choice {
    index: usize,
    /// `None` once it has ended.
    text: Option<TextStream>,
    prompt_logprobs: Vec<Logprobs>,
    tokens: usize,
}

impl Choice {
    pub fn new(index: usize, prompt: &[u32], stops: &Stops, model: &Model) -> Self {
        let text = model
            .tokenizer
            .stream(prompt)
            .show(stops.shown.iter().copied());
        Self {
            index,
            text: Some(text),
            prompt_logprobs: Vec::new(),
            tokens: 0,
        }
    }

    pub fn has_ended(&self) -> bool {
        self.text.is_none()
    }

    /// `None` while the prompt is read, and for what the engine sends before it hears of a stop string.
    pub fn advance(&mut self, event: Event, stops: &Stops, model: &Model) -> Result<Option<Delta>> {
        self.prompt_logprobs.extend(event.prompt_logprobs);
        let Some(mut text) = self
            .text
            .take_if(|_| event.token.is_some() || event.finish.is_some())
        else {
            return Ok(None);
        };
        if self.tokens == stops.min_tokens {
            text = match stops.strings.is_empty() {
                true => text.stop_after(model.settings.generation.stop_strings.clone()),
                false => text.stop_before(stops.strings.clone()),
            };
        }
        self.tokens += 1;
        let stop_token = event.token.filter(|token| stops.tokens.contains(token));
        let mut delta = Delta {
            index: self.index,
            tokens: Vec::from_iter(event.token),
            logprobs: Vec::from_iter(event.logprobs),
            prompt_logprobs: std::mem::take(&mut self.prompt_logprobs),
            finish_reason: stop_token
                .map_or_else(|| finish_reason(event.finish), |_| Ok(Some("stop")))?,
            stop_reason: stop_token.into(),
            text: String::new(),
        };
        if let Some(token) = event
            .token
            .filter(|_| stops.are_included || delta.finish_reason != Some("stop"))
        {
            delta.text = text.push(token)?;
        }
        if let Some(stop) = text.stop_string() {
            (delta.finish_reason, delta.stop_reason) = (Some("stop"), stop.into());
            // The checkpoint's own stop strings are never cut off.
            if stops.are_included && !stops.strings.is_empty() {
                delta.text += stop;
            }
        }
        match delta.finish_reason {
            Some(_) => delta.text += &text.finish()?,
            None => self.text = Some(text),
        }
        Ok(Some(delta))
    }
}

fn finish_reason(finish: Option<Finish>) -> Result<Option<&'static str>> {
    match finish {
        None => Ok(None),
        Some(Finish::Stop) => Ok(Some("stop")),
        Some(Finish::MaxTokens | Finish::Full) => Ok(Some("length")),
        Some(Finish::DeadEnd) => Err(ApiError::bad(
            "no token may come next: the constraint is too costly to follow, or it conflicts with `min_tokens` or a ban",
        )),
        Some(_) => Err(ApiError::internal(
            "the logits are not finite; in f16 an activation may have overflowed",
        )),
    }
}

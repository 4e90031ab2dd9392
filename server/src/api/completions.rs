//! `/v1/completions`.

use serde_json::{Value, json};
use tokio::sync::OwnedSemaphorePermit;

use super::answer::{Envelope, Streaming, Writer};
use super::logprobs::Spelling;
use super::prompt::Prompt;
use super::sampling::{MAX_TOP_LOGPROBS, SamplingParams, check_vocabulary};
use super::structured::take_constraint;
use super::{Answer, Fields};
use crate::choice::Delta;
use crate::error::Result;
use crate::grammar::Grammar;
use crate::model::Model;
use crate::service::Service;

const USUAL_MAX_TOKENS: usize = 16;
const ENVELOPE: Envelope = Envelope {
    id: "cmpl",
    whole: "text_completion",
    chunk: "text_completion",
};

struct Completions {
    /// The tokens of each prompt, and what is echoed of it.
    prompts: Vec<Vec<u32>>,
    echoes: Option<Vec<String>>,
    choices_per_prompt: usize,
    logprobs: Option<Spelling>,
    returns_ids: bool,
    /// For each choice that has begun, the characters that its logprobs have covered.
    offsets: Vec<Option<usize>>,
}

pub fn completions(
    service: &Service,
    mut fields: Fields,
    mut places: OwnedSemaphorePermit,
) -> Result<Answer> {
    let given = Prompt::take_all(&mut fields, "prompt")?;
    let mut params = SamplingParams::take(&mut fields, service)?;
    let (echo, top) = (
        fields.flag("echo", false)?,
        fields.within("logprobs", 0..=MAX_TOP_LOGPROBS)?,
    );
    (params.request.logprobs, params.request.prompt_logprobs) = (top, top.filter(|_| echo));
    params.usual_max_tokens = Some(USUAL_MAX_TOKENS);
    let (streaming, spelling) = (Streaming::take(&mut fields)?, Spelling::take(&mut fields)?);
    let adds_special_tokens = fields.flag("add_special_tokens", true)?;
    let returns_ids = fields.flag("return_token_ids", false)?;
    let grammar = Grammar {
        content: take_constraint(&mut fields)?,
        ..Grammar::default()
    };
    fields.ignore_if("suffix", "");
    fields.finish()?;

    params.admit(given.len(), &mut places, service)?;
    params.guide = service.model.grammars.compile(&grammar)?;
    let tokens_of = |prompt: &Prompt| match prompt {
        Prompt::Text(text) => service.encode_prompt("prompt", text, adds_special_tokens),
        Prompt::Tokens(tokens) => {
            check_vocabulary("prompt", tokens, service).map(|()| tokens.clone())
        }
    };
    let text_of = |prompt: Prompt| match prompt {
        Prompt::Text(text) => Ok(text),
        Prompt::Tokens(tokens) => service.model.tokenizer.decode(&tokens, false),
    };
    let (prompts, choices_per_prompt) = (
        given.iter().map(tokens_of).collect::<Result<Vec<_>>>()?,
        params.choices,
    );
    let job = params.job("prompt", &prompts, places, service)?;
    let writer = Completions {
        echoes: echo
            .then(|| given.into_iter().map(text_of).collect::<Result<_, _>>())
            .transpose()?,
        offsets: vec![None; prompts.len() * choices_per_prompt],
        logprobs: top.map(|_| spelling),
        prompts,
        choices_per_prompt,
        returns_ids,
    };
    Ok(Answer::Generated {
        job,
        streaming,
        writer: Box::new(writer),
    })
}

impl Writer for Completions {
    fn envelope(&self) -> Envelope {
        ENVELOPE
    }

    fn chunks(&mut self, delta: Delta, model: &Model) -> Vec<Value> {
        vec![self.whole(delta, model)]
    }

    fn whole(&mut self, mut delta: Delta, model: &Model) -> Value {
        let (prompt, offset) = (
            delta.index / self.choices_per_prompt,
            &mut self.offsets[delta.index],
        );
        let is_first = offset.is_none();
        let echo = self
            .echoes
            .as_ref()
            .filter(|_| is_first)
            .map(|echoes| &*echoes[prompt]);
        delta.prompt_logprobs.append(&mut delta.logprobs);
        let (first, offset) = (
            echo.map(|_| self.prompts[prompt][0]),
            offset.get_or_insert(0),
        );
        let mut choice = json!({
            "index": delta.index,
            "text": echo.unwrap_or_default().to_owned() + &delta.text,
            "logprobs": self.logprobs.map(|it| it.of_completion(first, &delta.prompt_logprobs, offset, model)),
            "finish_reason": delta.finish_reason,
            "stop_reason": delta.stop_reason,
        });
        if self.returns_ids {
            choice["token_ids"] = delta.tokens.into();
            choice["prompt_token_ids"] = json!(is_first.then_some(&self.prompts[prompt]));
        }
        choice
    }
}

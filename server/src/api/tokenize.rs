//! `/tokenize` and `/detokenize`, as vLLM has them.

use serde_json::{Value, json};
use tokio::sync::OwnedSemaphorePermit;

use super::messages::Conversation;
use super::sampling::check_vocabulary;
use super::{Answer, Fields};
use crate::error::Result;
use crate::service::{LONG_TEXT_BYTES, Service};

/// Up to 1 MiB, the text may be far longer than the context: finding that out is what this is for.
pub fn tokenize(service: &Service, mut fields: Fields, _: OwnedSemaphorePermit) -> Result<Answer> {
    let (adds_special_tokens, text) = match fields.take::<String>("prompt")? {
        Some(text) => (fields.flag("add_special_tokens", true)?, text),
        None => {
            let conversation = Conversation::take(&mut fields, &service.model)?;
            (
                conversation.adds_special_tokens,
                conversation.render(&service.model)?,
            )
        }
    };
    let spells = fields.flag("return_token_strs", false)?;
    fields.finish()?;
    let tokens = match text.len() > LONG_TEXT_BYTES {
        true => service.encode_prompt("prompt", &text, adds_special_tokens),
        false => service.encode(&text, adds_special_tokens),
    }?;
    let spelled = spells.then(|| {
        Value::from_iter(
            tokens
                .iter()
                .map(|&id| service.model.tokenizer.id_to_token(id)),
        )
    });
    let body = json!({"count": tokens.len(), "max_model_len": service.max_length, "tokens": tokens, "token_strs": spelled});
    Ok(Answer::Ready(body))
}

pub fn detokenize(
    service: &Service,
    mut fields: Fields,
    _: OwnedSemaphorePermit,
) -> Result<Answer> {
    let tokens: Vec<u32> = fields.require("tokens")?;
    fields.finish()?;
    check_vocabulary("tokens", &tokens, service)?;
    Ok(Answer::Ready(
        json!({"prompt": service.model.tokenizer.decode(&tokens, false)?}),
    ))
}

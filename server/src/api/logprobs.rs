//! Logprobs, in the two shapes that the API has for them.

use serde_json::{Map, Value, json};
use shardwright_runtime::Logprobs;

use super::Fields;
use crate::error::Result;
use crate::model::Model;

/// JSON has no infinity.
const LEAST_LOGPROB: f32 = -9999.0;

#[derive(Clone, Copy)]
pub struct Spelling {
    /// As `token_id:5`, since the text of a token that is part of a character tells nothing.
    as_ids: bool,
}

impl Spelling {
    pub fn take(fields: &mut Fields) -> Result<Self> {
        Ok(Self {
            as_ids: fields.flag("return_tokens_as_token_ids", false)?,
        })
    }

    fn token(self, token: u32, model: &Model) -> String {
        match self.as_ids {
            true => format!("token_id:{token}"),
            false => String::from_utf8_lossy(model.bytes_of(token)).into(),
        }
    }

    pub fn of_chat(self, logprobs: &[Logprobs], model: &Model) -> Value {
        let entry = |&(token, logprob): &(u32, f32)| json!({"token": self.token(token, model), "logprob": logprob.max(LEAST_LOGPROB), "bytes": model.bytes_of(token)});
        let with_top = |it: &Logprobs| {
            let mut own = entry(&(it.token, it.logprob));
            own["top_logprobs"] = it.top.iter().map(entry).collect();
            own
        };
        json!({"content": Value::from_iter(logprobs.iter().map(with_top))})
    }

    /// `first` is that of an echoed prompt, which nothing predicts. `offset` counts the characters so far.
    pub fn of_completion(
        self,
        first: Option<u32>,
        logprobs: &[Logprobs],
        offset: &mut usize,
        model: &Model,
    ) -> Value {
        let top = |it: &Logprobs| {
            let mut top = Map::new();
            for &(token, logprob) in it.top.iter().chain([&(it.token, it.logprob)]) {
                top.entry(self.token(token, model))
                    .or_insert(logprob.max(LEAST_LOGPROB).into());
            }
            Value::Object(top)
        };
        let column = |of: &dyn Fn(&Logprobs) -> Value| {
            Value::from_iter(
                first
                    .map(|_| Value::Null)
                    .into_iter()
                    .chain(logprobs.iter().map(of)),
            )
        };
        let tokens = Vec::from_iter(first.into_iter().chain(logprobs.iter().map(|it| it.token)));
        let starts_at = |&token: &u32| {
            let is_first_byte = |byte: &&u8| !(0x80..0xc0).contains(*byte);
            let start = *offset;
            *offset += model.bytes_of(token).iter().filter(is_first_byte).count();
            start
        };
        json!({
            "text_offset": Value::from_iter(tokens.iter().map(starts_at)),
            "token_logprobs": column(&|it| it.logprob.max(LEAST_LOGPROB).into()),
            "tokens": Value::from_iter(tokens.iter().map(|&token| self.token(token, model))),
            "top_logprobs": column(&top),
        })
    }
}

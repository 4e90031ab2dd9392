//! A field with one or more prompts, each a text or its tokens.

use serde_json::Value;

use super::Fields;
use crate::error::Result;

pub(super) enum Prompt {
    Text(String),
    Tokens(Vec<u32>),
}

impl Prompt {
    // serde's untagged enums would copy each token twice, which takes a third as long as embedding it.
    pub fn take_all(fields: &mut Fields, name: &str) -> Result<Vec<Self>> {
        let all = match fields.value(name) {
            None => return Err(fields.error(name, "is missing")),
            Some(Value::Array(several)) if several.first().is_some_and(|it| !it.is_number()) => {
                several
            }
            Some(one) => vec![one],
        };
        let prompts: Option<_> = all.into_iter().map(Self::of).collect();
        prompts.ok_or_else(|| {
            fields.error(
                name,
                "must be a string, a list of token ids, or a list of either",
            )
        })
    }

    fn of(value: Value) -> Option<Self> {
        let token = |id: &Value| u32::try_from(id.as_u64()?).ok();
        match value {
            Value::String(text) => Some(Self::Text(text)),
            Value::Array(ids) => ids
                .iter()
                .map(token)
                .collect::<Option<_>>()
                .map(Self::Tokens),
            _ => None,
        }
    }
}

//! OpenAI's API and vLLM's additions: from the fields of a request to a job, and from its tokens to JSON.

mod answer;
mod chat;
mod completions;
mod embeddings;
mod fields;
mod images;
mod logprobs;
mod messages;
mod pending;
mod prompt;
mod sampling;
mod structured;
mod tokenize;
mod tools;

use axum::http::StatusCode;
use serde_json::{Value, json};

pub use self::answer::Answer;
pub use self::chat::chat;
pub use self::completions::completions;
pub use self::embeddings::{Embeddings, embeddings};
pub use self::fields::Fields;
pub use self::images::{Images, images};
pub use self::pending::Pending;
pub use self::tokenize::{detokenize, tokenize};
use crate::error::{ApiError, Result};
use crate::served::Served;

pub fn models(served: &Served) -> Value {
    let names = served.names.iter();
    json!({"object": "list", "data": Value::from_iter(names.flat_map(|name| model(served, name)))})
}

pub fn model(served: &Served, name: &str) -> Result<Value> {
    if !served.names.iter().any(|it| it == name) {
        let message = format!(
            "this server has the model `{}`, and no `{name}`",
            served.name()
        );
        return Err(ApiError::new(StatusCode::NOT_FOUND, message)
            .param("model")
            .code("model_not_found"));
    }
    Ok(json!({
        "id": name,
        "object": "model",
        "created": served.created,
        "owned_by": "shardwright",
        "root": served.name(),
        "parent": null,
        "max_model_len": served.max_length,
    }))
}

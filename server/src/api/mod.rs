//! OpenAI's API and vLLM's additions: from the fields of a request to a job, and from its tokens to JSON.

mod answer;
mod chat;
mod completions;
mod fields;
mod logprobs;
mod messages;
mod sampling;
mod structured;
mod tokenize;
mod tools;

use axum::http::StatusCode;
use serde_json::{Value, json};

pub use self::answer::Answer;
pub use self::chat::chat;
pub use self::completions::completions;
pub use self::fields::Fields;
pub use self::tokenize::{detokenize, tokenize};
use crate::error::{ApiError, Result};
use crate::service::Service;

pub fn models(service: &Service) -> Value {
    let names = service.model.settings.names.iter();
    json!({"object": "list", "data": Value::from_iter(names.flat_map(|name| model(service, name)))})
}

pub fn model(service: &Service, name: &str) -> Result<Value> {
    let model = &service.model;
    if !model.settings.names.iter().any(|it| it == name) {
        let message = format!(
            "this server has the model `{}`, and no `{name}`",
            model.name()
        );
        return Err(ApiError::new(StatusCode::NOT_FOUND, message)
            .param("model")
            .code("model_not_found"));
    }
    Ok(json!({
        "id": name,
        "object": "model",
        "created": model.created,
        "owned_by": "shardwright",
        "root": model.name(),
        "parent": null,
        "max_model_len": service.max_length,
    }))
}

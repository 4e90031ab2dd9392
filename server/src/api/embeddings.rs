//! `/v1/embeddings`.

use std::sync::mpsc::Sender;

use base64::prelude::{BASE64_STANDARD, Engine as _};
use serde::Deserialize;
use serde_json::{Value, json};
use shardwright_runtime::{Embedder, EmbeddingConfig, Request, Summary, normalize};
use tokio::sync::OwnedSemaphorePermit;

use super::completions::{Prompt, Prompts};
use super::{Fields, Pending};
use crate::error::{ApiError, Result};
use crate::served::{Served, Task};
use crate::worker::{Job, submit};

/// For one request, as OpenAI has them.
const MAX_INPUTS: usize = 2048;
const MAX_TOKENS: usize = 300_000;

pub struct Embeddings {
    pub config: EmbeddingConfig,
    pub summary: Summary,
    pub dimensions: usize,
    pub jobs: Sender<Job<Embedder>>,
}

#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Format {
    Float,
    Base64,
}

pub fn embeddings(
    served: &Served,
    mut fields: Fields,
    mut places: OwnedSemaphorePermit,
) -> Result<Pending<Vec<Vec<f32>>>> {
    let Task::Embeddings(model) = &served.task else {
        return Err(served.wrong_path());
    };
    let inputs = fields.require::<Prompts>("input")?.into_list();
    let format = fields.take("encoding_format")?.unwrap_or(Format::Float);
    let dimensions = fields.within("dimensions", 1..=model.dimensions)?;
    fields.ignore(&["user"]);
    fields.ignore_if("add_special_tokens", true);
    fields.finish()?;
    let most = MAX_INPUTS.min(served.queue.max_sequences);
    if inputs.len() > most {
        return Err(ApiError::at(
            "input",
            format!("has {} texts, but may have {most}", inputs.len()),
        ));
    }
    places.merge(served.queue.admit(inputs.len().saturating_sub(1))?);

    let (mut sequences, mut total) = (Vec::new(), 0);
    for input in inputs {
        let tokens = match input {
            Prompt::Text(text) => model
                .config
                .encode(&text)
                .map_err(|cause| ApiError::from(cause).param("input"))?,
            Prompt::Tokens(tokens) => tokens,
        };
        let (length, most) = (tokens.len(), served.max_length.unwrap_or(usize::MAX));
        total += length;
        if length > most {
            return Err(ApiError::too_long(
                "input",
                most,
                &format!("input {} has {length}", sequences.len()),
            ));
        } else if total > MAX_TOKENS {
            return Err(ApiError::at(
                "input",
                format!("has more than {MAX_TOKENS} tokens in all"),
            ));
        }
        let request = Request::new(tokens, 0);
        request
            .check(&model.summary)
            .map_err(|cause| ApiError::from(cause).param("input"))?;
        sequences.push(request.prompt);
    }

    let (name, normalizes) = (served.name().to_owned(), model.config.normalizes());
    let item = move |(index, mut vector): (usize, Vec<f32>)| {
        if let Some(dimensions) = dimensions {
            vector.truncate(dimensions);
            if normalizes {
                normalize(&mut vector);
            }
        }
        let embedding = match format {
            Format::Float => json!(vector),
            Format::Base64 => json!(BASE64_STANDARD.encode(Vec::from_iter(
                vector.into_iter().flat_map(f32::to_le_bytes)
            ))),
        };
        json!({"object": "embedding", "index": index, "embedding": embedding})
    };
    let write = move |vectors: Vec<_>| {
        let data = Value::from_iter(vectors.into_iter().enumerate().map(item));
        Ok(
            json!({"object": "list", "data": data, "model": name, "usage": {"prompt_tokens": total, "total_tokens": total}}),
        )
    };
    Ok(Pending {
        answer: submit(&model.jobs, sequences),
        write: Box::new(write),
        places,
    })
}

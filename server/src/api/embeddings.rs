//! `/v1/embeddings`.

use std::sync::mpsc::Sender;

use base64::prelude::{BASE64_STANDARD, Engine as _};
use rayon::ThreadPool;
use rayon::prelude::*;
use serde::Deserialize;
use serde_json::json;
use shardwright_runtime::{Embedder, EmbeddingConfig, Request, Summary, normalize};
use tokio::sync::OwnedSemaphorePermit;

use super::prompt::Prompt;
use super::{Fields, Pending};
use crate::error::{ApiError, Result};
use crate::served::{Served, Task};
use crate::worker::{Job, submit};

/// For one request, as OpenAI has them.
const MAX_INPUTS: usize = 2048;
const MAX_TOKENS: usize = 300_000;
/// So many are tokenized in parallel before the limits are checked again.
const TEXTS_AT_ONCE: usize = 64;

pub struct Embeddings {
    pub config: EmbeddingConfig,
    pub summary: Summary,
    pub dimensions: usize,
    /// Threads of its own, so that the model's never wait for a text.
    pub tokenizing: ThreadPool,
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
    let inputs = Prompt::take_all(&mut fields, "input")?;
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
    let encode = |input: &Prompt| match input {
        Prompt::Text(text) => model.config.encode(text),
        Prompt::Tokens(tokens) => Ok(tokens.clone()),
    };
    let encode_all = |batch: &[Prompt]| -> Vec<_> {
        model
            .tokenizing
            .install(|| batch.par_iter().map(encode).collect())
    };
    for tokens in inputs.chunks(TEXTS_AT_ONCE).flat_map(encode_all) {
        let tokens = tokens.map_err(|cause| ApiError::from(cause).param("input"))?;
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
        let mut item = json!({"object": "embedding", "index": index});
        item["embedding"] = match format {
            Format::Float => vector.into(),
            Format::Base64 => {
                let bytes = Vec::from_iter(vector.into_iter().map(f32::to_le_bytes));
                BASE64_STANDARD.encode(bytes.as_flattened()).into()
            }
        };
        item
    };
    // `json!` would copy the vectors.
    let write = move |vectors: Vec<_>| {
        let mut list = json!({"object": "list", "data": [], "model": name, "usage": {"prompt_tokens": total, "total_tokens": total}});
        list["data"] = vectors.into_iter().enumerate().map(item).collect();
        Ok(list)
    };
    Ok(Pending {
        answer: submit(&model.jobs, sequences),
        write: Box::new(write),
        places,
    })
}

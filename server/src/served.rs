//! What a server has once its model has loaded, whatever that model does.

use std::sync::Arc;

use axum::http::StatusCode;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::api::{Embeddings, Images};
use crate::error::{ApiError, Result};
use crate::metrics::Metrics;
use crate::service::Service;

pub struct Served {
    /// What requests may call the model. Answers carry the first.
    pub names: Vec<String>,
    pub created: u64,
    /// In tokens.
    pub max_length: Option<usize>,
    pub metrics: Arc<Metrics>,
    pub queue: Queue,
    pub task: Task,
}

pub enum Task {
    Text(Arc<Service>),
    Embeddings(Embeddings),
    Images(Images),
}

impl Served {
    pub fn name(&self) -> &str {
        self.names.first().map_or("", String::as_str)
    }

    pub fn text(&self) -> Result<&Arc<Service>> {
        match &self.task {
            Task::Text(service) => Ok(service),
            _ => Err(self.wrong_path()),
        }
    }

    pub fn wrong_path(&self) -> ApiError {
        let paths = match self.task {
            Task::Text(_) => "/v1/chat/completions and /v1/completions",
            Task::Embeddings(_) => "/v1/embeddings",
            Task::Images(_) => "/v1/images/generations",
        };
        ApiError::new(
            StatusCode::NOT_FOUND,
            format!("`{}` is served at {paths}", self.name()),
        )
    }
}

/// A place for each sequence or picture that runs or waits.
#[derive(Clone)]
pub struct Queue {
    places: Arc<Semaphore>,
    pub max_sequences: usize,
}

impl Queue {
    pub fn new(max_sequences: usize) -> Self {
        Self {
            places: Semaphore::new(max_sequences.min(Semaphore::MAX_PERMITS)).into(),
            max_sequences,
        }
    }

    pub fn admit(&self, sequences: usize) -> Result<OwnedSemaphorePermit> {
        self.places
            .clone()
            .try_acquire_many_owned(sequences as u32)
            .map_err(|_| {
                let message = format!(
                    "the server is busy with {} sequences; try again shortly",
                    self.max_sequences
                );
                ApiError::new(StatusCode::TOO_MANY_REQUESTS, message).code("rate_limit_exceeded")
            })
    }
}

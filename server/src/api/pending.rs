//! An answer that a worker has yet to give.

use axum::response::Response;
use serde_json::Value;
use tokio::sync::{OwnedSemaphorePermit, oneshot};

use crate::error::{ApiError, Result};
use crate::http::json_response;

pub struct Pending<T> {
    pub answer: oneshot::Receiver<shardwright_runtime::Result<T>>,
    /// It may take its time.
    pub write: Box<dyn FnOnce(T) -> Result<Value> + Send>,
    pub places: OwnedSemaphorePermit,
}

impl<T: Send + 'static> Pending<T> {
    pub async fn respond(self) -> Result<Response> {
        let Self {
            answer,
            write,
            places,
        } = self;
        let output = answer
            .await
            .map_err(|_| ApiError::internal("the model has failed"))??;
        let written = tokio::task::spawn_blocking(move || {
            let body = write(output);
            drop(places);
            body.map(|body| json_response(&body))
        });
        written
            .await
            .map_err(|_| ApiError::internal("the answer could not be written"))?
    }
}

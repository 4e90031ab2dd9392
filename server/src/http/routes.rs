//! The paths, and what every request goes through on its way to one.

use std::sync::Arc;
use std::time::Instant;

use axum::Router;
use axum::body::{Body, HttpBody};
use axum::extract::{Request, State};
use axum::http::header::CONTENT_TYPE;
use axum::http::{HeaderMap, Method, StatusCode, Uri};
use axum::middleware::{Next, from_fn_with_state};
use axum::response::{IntoResponse, Response};
use axum::routing::{MethodRouter, get, post};
use futures_util::StreamExt;
use tokio::sync::OwnedSemaphorePermit;
use tokio::time::timeout;

use super::{PATIENCE, Shared, json_response};
use crate::api::{self, Answer, Fields, Pending};
use crate::error::{ApiError, Result};
use crate::served::Served;
use crate::service::Service;

const MAX_BODY_BYTES: usize = 16 << 20;
const HEALTH: &str = "/health";

/// It gets the request's place in the queue, and may take its time.
type Endpoint = fn(&Service, Fields, OwnedSemaphorePermit) -> Result<Answer>;

pub fn router(shared: Arc<Shared>) -> Router {
    Router::new()
        .route(
            HEALTH,
            get(async |State(shared): State<Arc<Shared>>| shared.ready().map(drop)),
        )
        .route("/metrics", get(metrics))
        .route("/v1/models", get(models))
        .route("/v1/models/{*name}", get(model))
        .route("/v1/chat/completions", endpoint(api::chat))
        .route("/v1/completions", endpoint(api::completions))
        .route("/v1/embeddings", queued(api::embeddings))
        .route("/v1/images/generations", queued(api::images))
        .route("/tokenize", endpoint(api::tokenize))
        .route("/detokenize", endpoint(api::detokenize))
        .fallback(async |uri: Uri| {
            ApiError::new(StatusCode::NOT_FOUND, format!("there is no {}", uri.path()))
        })
        .method_not_allowed_fallback(async |method: Method, uri: Uri| {
            ApiError::new(
                StatusCode::METHOD_NOT_ALLOWED,
                format!("{} takes no {method}", uri.path()),
            )
        })
        .layer(from_fn_with_state(shared.clone(), guard))
        .with_state(shared)
}

impl Shared {
    fn ready(&self) -> Result<&Arc<Served>> {
        match self.served.get() {
            _ if self.stop.is_cancelled() => Err(stopping()),
            Some(served) => Ok(served),
            None => Err(ApiError::new(
                StatusCode::SERVICE_UNAVAILABLE,
                "the model is still loading",
            )),
        }
    }
}

fn stopping() -> ApiError {
    ApiError::new(
        StatusCode::SERVICE_UNAVAILABLE,
        "the server is shutting down",
    )
}

async fn guard(State(shared): State<Arc<Shared>>, request: Request, next: Next) -> Response {
    let (method, uri) = (request.method().clone(), request.uri().clone());
    let response = match shared.guard.check(request.headers()) {
        Err(refusal) if uri.path() != HEALTH => refusal.into_response(),
        _ => next.run(request).await,
    };
    tracing::info!("{method} {} {}", uri.path(), response.status());
    response
}

async fn metrics(State(shared): State<Arc<Shared>>) -> Result<Response> {
    let kind = "application/openmetrics-text; version=1.0.0; charset=utf-8";
    Ok(([(CONTENT_TYPE, kind)], shared.ready()?.metrics.text()).into_response())
}

async fn models(State(shared): State<Arc<Shared>>) -> Result<Response> {
    Ok(json_response(&api::models(shared.ready()?)))
}

async fn model(State(shared): State<Arc<Shared>>, uri: Uri) -> Result<Response> {
    let name = percent_encoding::percent_decode_str(&uri.path()["/v1/models/".len()..]);
    Ok(json_response(&api::model(
        shared.ready()?,
        &name.decode_utf8_lossy(),
    )?))
}

fn endpoint(prepare: Endpoint) -> MethodRouter<Arc<Shared>> {
    post(
        move |State(shared): State<Arc<Shared>>, headers: HeaderMap, body: Body| async move {
            let arrived = Instant::now();
            let prepare = move |served: &Served, fields, place| {
                let service = served.text()?;
                Ok((prepare(service, fields, place)?, service.clone()))
            };
            let (answer, service) = prepared(&shared, &headers, body, prepare).await?;
            answer.respond(service, arrived).await
        },
    )
}

fn queued<T: Send + 'static>(
    prepare: fn(&Served, Fields, OwnedSemaphorePermit) -> Result<Pending<T>>,
) -> MethodRouter<Arc<Shared>> {
    post(
        move |State(shared): State<Arc<Shared>>, headers: HeaderMap, body: Body| async move {
            prepared(&shared, &headers, body, prepare)
                .await?
                .respond()
                .await
        },
    )
}

async fn prepared<T: Send + 'static>(
    shared: &Shared,
    headers: &HeaderMap,
    body: Body,
    prepare: impl FnOnce(&Served, Fields, OwnedSemaphorePermit) -> Result<T> + Send + 'static,
) -> Result<T> {
    // The body comes first, so that a slow client holds no place in the queue.
    let body = shared
        .stop
        .run_until_cancelled(read(body))
        .await
        .ok_or_else(stopping)??;
    check_type(headers)?;
    let served = shared.ready()?.clone();
    let place = served.queue.admit(1)?;
    let api_key = shared.guard.key_of(headers);
    let prepared = tokio::task::spawn_blocking(move || {
        let mut fields = Fields::parse(&body)?;
        fields.api_key = api_key;
        if let Some(name) = fields
            .take::<String>("model")?
            .filter(|name| !name.is_empty())
        {
            api::model(&served, &name)?;
        }
        prepare(&served, fields, place)
    });
    prepared
        .await
        .map_err(|_| ApiError::internal("the request could not be prepared"))?
}

/// A form on a web page cannot send this type.
fn check_type(headers: &HeaderMap) -> Result<()> {
    let kind = headers
        .get(CONTENT_TYPE)
        .and_then(|it| it.to_str().ok()?.split(';').next());
    match kind.is_some_and(|kind| kind.trim().eq_ignore_ascii_case("application/json")) {
        true => Ok(()),
        false => Err(ApiError::new(
            StatusCode::UNSUPPORTED_MEDIA_TYPE,
            "send the header `Content-Type: application/json`",
        )),
    }
}

async fn read(body: Body) -> Result<Vec<u8>> {
    let stalled = |_| ApiError::new(StatusCode::REQUEST_TIMEOUT, "the body has stopped coming");
    let mut size = body.size_hint().lower() as usize;
    let (mut pieces, mut bytes) = (body.into_data_stream(), Vec::new());
    while size <= MAX_BODY_BYTES {
        let Some(piece) = timeout(PATIENCE, pieces.next()).await.map_err(stalled)? else {
            return Ok(bytes);
        };
        bytes.extend_from_slice(
            &piece.map_err(|cause| ApiError::bad(format!("the body is broken: {cause}")))?,
        );
        size = bytes.len();
    }
    // Many clients read no answer before they have sent everything.
    tokio::spawn(timeout(PATIENCE, async move {
        while let Some(Ok(_)) = pieces.next().await {}
    }));
    Err(ApiError::new(
        StatusCode::PAYLOAD_TOO_LARGE,
        format!("a body may have up to {} MiB", MAX_BODY_BYTES >> 20),
    ))
}

//! Sends what a request generates: as one JSON object, or as server-sent events.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Instant;

use axum::body::Body;
use axum::http::header::{CACHE_CONTROL, CONTENT_TYPE};
use axum::response::{IntoResponse, Response};
use futures_util::stream::unfold;
use serde_json::{Value, json};

use super::Fields;
use crate::choice::Delta;
use crate::error::Result;
use crate::generation::{Generation, Job};
use crate::http::json_response;
use crate::model::{Model, unix_time};
use crate::service::Service;

pub enum Answer {
    Ready(Value),
    Generated {
        job: Job,
        streaming: Option<Streaming>,
        writer: Box<dyn Writer>,
    },
}

/// The start of an answer's id, and what its objects are called.
pub struct Envelope {
    pub id: &'static str,
    pub whole: &'static str,
    pub chunk: &'static str,
}

/// Writes the entries of `choices`, as one endpoint has them.
pub trait Writer: Send {
    fn envelope(&self) -> Envelope;

    /// Where they stand beside `choices`.
    fn prompt_token_ids(&self) -> Option<&[u32]> {
        None
    }

    /// Each is an event of its own.
    fn chunks(&mut self, delta: Delta, model: &Model) -> Vec<Value>;

    fn whole(&mut self, delta: Delta, model: &Model) -> Value;
}

#[derive(Default)]
pub struct Streaming {
    includes_usage: bool,
    /// In every chunk, which load generators ask for.
    continuous_usage: bool,
}

impl Streaming {
    pub fn take(fields: &mut Fields) -> Result<Option<Self>> {
        let is_streamed = fields.flag("stream", false)?;
        let Some(mut options) = fields.object("stream_options")? else {
            return Ok(is_streamed.then(Self::default));
        };
        if !is_streamed {
            return Err(fields.error("stream_options", "needs `stream` to be true"));
        }
        let includes_usage = options.flag("include_usage", false)?;
        let continuous_usage = options.flag("continuous_usage_stats", false)? && includes_usage;
        options.ignore(&["include_obfuscation"]);
        options.finish().map(|()| {
            Some(Self {
                includes_usage,
                continuous_usage,
            })
        })
    }
}

impl Answer {
    pub async fn respond(self, service: Arc<Service>, arrived: Instant) -> Result<Response> {
        let (job, streaming, writer) = match self {
            Self::Ready(body) => return Ok(json_response(&body)),
            Self::Generated {
                job,
                streaming,
                writer,
            } => (job, streaming, writer),
        };
        let envelope = writer.envelope();
        let mut head = json!({
            "id": format!("{}-{:032x}", envelope.id, fastrand::u128(..)),
            "object": if streaming.is_some() { envelope.chunk } else { envelope.whole },
            "created": unix_time(),
            "model": service.model.name(),
        });
        if let Some(tokens) = writer.prompt_token_ids() {
            head["prompt_token_ids"] = tokens.into();
        }
        let answering = Answering {
            generation: Generation::start(service.clone(), job, arrived),
            service,
            writer,
            head,
        };
        match streaming {
            Some(streaming) => Ok(answering.stream(streaming)),
            None => answering.whole().await,
        }
    }
}

struct Answering {
    generation: Generation,
    service: Arc<Service>,
    writer: Box<dyn Writer>,
    /// The object that goes out next.
    head: Value,
}

impl Answering {
    async fn whole(mut self) -> Result<Response> {
        let mut choices = Vec::from_iter((0..self.generation.choices()).map(|_| Delta::default()));
        while let Some(delta) = self.generation.next().await? {
            choices[delta.index].append(delta);
        }
        self.head["choices"] = choices
            .into_iter()
            .map(|it| self.writer.whole(it, &self.service.model))
            .collect();
        self.head["usage"] = self.generation.usage();
        Ok(json_response(&self.head))
    }

    fn stream(self, streaming: Streaming) -> Response {
        let events = unfold(Some((self, streaming)), async |state| {
            let (mut answering, streaming) = state?;
            let last = match answering.next_events(&streaming).await {
                Ok(Some(events)) => {
                    return Some((Ok::<_, Infallible>(events), Some((answering, streaming))));
                }
                Ok(None) if streaming.includes_usage => {
                    answering.event(None, answering.generation.usage())
                }
                Ok(None) => String::new(),
                Err(error) => format!("data: {}\n\n", error.body()),
            };
            Some((Ok(last + "data: [DONE]\n\n"), None))
        });
        let headers = [
            (CONTENT_TYPE, "text/event-stream; charset=utf-8"),
            (CACHE_CONTROL, "no-cache"),
        ];
        (headers, Body::from_stream(events)).into_response()
    }

    async fn next_events(&mut self, streaming: &Streaming) -> Result<Option<String>> {
        let mut events = String::new();
        while events.is_empty() {
            let Some(delta) = self.generation.next().await? else {
                return Ok(None);
            };
            for choice in self.writer.chunks(delta, &self.service.model) {
                let usage = streaming.continuous_usage.then(|| self.generation.usage());
                events += &self.event(Some(choice), usage.into());
            }
        }
        Ok(Some(events))
    }

    fn event(&mut self, choice: Option<Value>, usage: Value) -> String {
        (self.head["choices"], self.head["usage"]) = (Value::from_iter(choice), usage);
        let event = format!("data: {}\n\n", self.head);
        // Only the first has them.
        self.head
            .as_object_mut()
            .and_then(|head| head.shift_remove("prompt_token_ids"));
        event
    }
}

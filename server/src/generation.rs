//! The sequences of one request, from the queue to their ends. Dropping it cancels them.

use std::sync::Arc;
use std::time::Instant;

use serde_json::{Value, json};
use shardwright_runtime::Request;
use tokio::sync::OwnedSemaphorePermit;
use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};

use crate::choice::{Choice, Delta, Stops};
use crate::driver::{Command, Key, Submission, Update};
use crate::error::{ApiError, Result};
use crate::metrics::Progress;
use crate::service::Service;

/// From this length on, reading a prompt once for all its choices is worth the wait of a step.
const SHARED_PROMPT_TOKENS: usize = 256;

/// A request that has passed every check.
pub struct Job {
    /// For each prompt, one for each of its choices.
    pub requests: Vec<Vec<Request>>,
    pub stops: Stops,
    /// A place in the queue for each.
    pub places: OwnedSemaphorePermit,
}

pub struct Generation {
    service: Arc<Service>,
    id: u64,
    updates: UnboundedReceiver<Update>,
    choices: Vec<(Choice, Progress)>,
    choices_per_prompt: usize,
    open: usize,
    stops: Stops,
    has_failed: bool,
    _places: OwnedSemaphorePermit,
}

impl Generation {
    pub fn start(
        service: Arc<Service>,
        Job {
            requests,
            stops,
            places,
        }: Job,
        arrived: Instant,
    ) -> Self {
        let (sender, updates) = unbounded_channel();
        let (id, choices_per_prompt, mut choices) =
            (service.next_id(), requests[0].len(), Vec::new());
        for requests in requests {
            let is_shared = requests[0].prompt.len() >= SHARED_PROMPT_TOKENS;
            let mut submissions = Vec::new();
            for request in requests {
                let key = Key {
                    request: id,
                    choice: choices.len(),
                };
                let choice = Choice::new(key.choice, &request.prompt, &stops, &service.model);
                choices.push((choice, Progress::new(request.prompt.len(), arrived)));
                submissions.push(Submission {
                    key,
                    request,
                    updates: sender.clone(),
                    followers: Vec::new(),
                });
            }
            if is_shared {
                submissions[0].followers = submissions.split_off(1);
            }
            for submission in submissions {
                service.send(Command::Add(submission.into()));
            }
        }
        Self {
            service,
            id,
            updates,
            open: choices.len(),
            choices,
            choices_per_prompt,
            stops,
            has_failed: false,
            _places: places,
        }
    }

    pub fn choices(&self) -> usize {
        self.choices.len()
    }

    /// `None` when every choice has ended.
    pub async fn next(&mut self) -> Result<Option<Delta>> {
        while self.open > 0 {
            let update = self
                .updates
                .recv()
                .await
                .ok_or_else(|| ApiError::internal("the engine has failed"));
            let delta = update.and_then(|update| self.advance(update));
            if let Some(delta) = delta.inspect_err(|_| self.has_failed = true)? {
                return Ok(Some(delta));
            }
        }
        Ok(None)
    }

    fn advance(
        &mut self,
        Update {
            choice: index,
            event,
            started,
            at,
        }: Update,
    ) -> Result<Option<Delta>> {
        let (Service { metrics, model, .. }, (choice, progress)) =
            (&*self.service, &mut self.choices[index]);
        let engine_goes_on = event.finish.is_none();
        progress.cached_tokens = event.cached_tokens;
        let delta = choice.advance(event, &self.stops, model);
        if let Ok(Some(delta)) = &delta {
            metrics.observe_step(progress, !delta.tokens.is_empty(), started, at);
        }
        let reason = delta
            .as_ref()
            .map_or(Some("error"), |delta| delta.as_ref()?.finish_reason);
        if let Some(reason) = reason {
            metrics.observe_end(progress, reason);
            self.open -= 1;
            if engine_goes_on {
                self.service.send(Command::Cancel(Key {
                    request: self.id,
                    choice: index,
                }));
            }
        }
        delta
    }

    /// A prompt counts once, however many choices it has.
    pub fn usage(&self) -> Value {
        let all = || self.choices.iter().map(|(_, progress)| progress);
        let prompts = || all().step_by(self.choices_per_prompt);
        let prompt: usize = prompts().map(|it| it.prompt_tokens).sum();
        let cached: usize = prompts().map(|it| it.cached_tokens).sum();
        let completion: usize = all().map(|it| it.tokens).sum();
        json!({
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": cached},
        })
    }
}

impl Drop for Generation {
    fn drop(&mut self) {
        self.updates.close();
        let (metrics, reason) = (
            &self.service.metrics,
            if self.has_failed { "error" } else { "abort" },
        );
        for (index, (_, progress)) in self
            .choices
            .iter()
            .enumerate()
            .filter(|(_, (it, _))| !it.has_ended())
        {
            self.service.send(Command::Cancel(Key {
                request: self.id,
                choice: index,
            }));
            metrics.observe_end(progress, reason);
        }
        metrics.observe_request(
            self.choices
                .iter()
                .map(|(_, it)| it.tokens)
                .max()
                .unwrap_or(0),
        );
    }
}

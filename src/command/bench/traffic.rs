//! Made-up requests.

use std::collections::{HashMap, HashSet};
use std::hash::{DefaultHasher, Hash, Hasher};

use anyhow::{Result, ensure};
use clap::Args;
use itertools::Itertools;
use serde::Serialize;
use shardwright::{Engine, Event, Finish, LogitsProcessors, Request, SequenceId};

use crate::command::overflow::refuse_overflow;

pub const TOO_LARGE: &str = "the batch does not fit in a step, the cache or the model's context";

#[derive(Args)]
#[command(next_help_heading = "Requests")]
pub struct Features {
    /// Start every prompt with the same N tokens, which the prefix cache then has
    #[arg(long, value_name = "N", default_value_t = 0)]
    shared_prefix: usize,
    /// Give each request a repetition, a presence and a frequency penalty
    #[arg(long)]
    penalties: bool,
    /// Ask for each new token's logprob, and for those of the top N
    #[arg(long, value_name = "N", conflicts_with = "rank")]
    logprobs: Option<usize>,
    /// For mixed: also print the tokens and the top logprobs of N sequences of the last step, for checking
    #[arg(long, value_name = "N", requires_all = ["logprobs", "json", "step"])]
    pub samples: Option<usize>,
}

pub struct Traffic<'a> {
    pub engine: &'a mut Engine,
    features: &'a Features,
    prompts: usize,
    /// Kept only for `--samples`.
    texts: HashMap<SequenceId, Vec<u32>>,
    last_events: Vec<Event>,
}

/// What the model made of the token after these.
#[derive(Serialize)]
pub struct Sample {
    tokens: Vec<u32>,
    top_logprobs: Vec<(u32, f32)>,
}

impl<'a> Traffic<'a> {
    pub fn new(engine: &'a mut Engine, features: &'a Features) -> Self {
        Self {
            engine,
            features,
            prompts: 0,
            texts: HashMap::new(),
            last_events: Vec::new(),
        }
    }

    /// Each prompt is new, or the prefix cache would have it.
    pub fn add(&mut self, length: usize, max_tokens: usize) -> Result<SequenceId> {
        let context = self.engine.summary().context;
        ensure!(
            length <= context,
            "a prompt has {length} tokens, but the model's context holds {context}"
        );
        self.prompts += 1;
        let vocabulary = self.engine.summary().vocabulary as u64;
        let token = |at: usize| {
            let mut hasher = DefaultHasher::new();
            (
                at,
                (at >= self.features.shared_prefix).then_some(self.prompts),
            )
                .hash(&mut hasher);
            (hasher.finish() % vocabulary) as u32
        };
        let mut request = Request::new((0..length).map(token).collect(), max_tokens);
        let mut processors = LogitsProcessors::default();
        if self.features.penalties {
            processors.repetition_penalty = 1.1;
            (processors.presence_penalty, processors.frequency_penalty) = (0.5, 0.5);
        }
        (request.processors, request.logprobs) = (Some(processors), self.features.logprobs);
        let text = self.features.samples.map(|_| request.prompt.clone());
        let id = self.engine.add(request)?;
        self.texts.extend(text.map(|text| (id, text)));
        Ok(id)
    }

    pub fn roll_back(&mut self, id: SequenceId, keep: usize) -> Result<()> {
        self.texts.entry(id).and_modify(|text| text.truncate(keep));
        Ok(self.engine.roll_back(id, keep)?)
    }

    /// Spread over the last step's sequences, from its last on.
    pub fn samples(&self) -> Vec<Sample> {
        let count = self.features.samples.unwrap_or(0);
        let events = self
            .last_events
            .iter()
            .rev()
            .unique_by(|event| event.sequence);
        let sample = |event: &Event| {
            let (_, tokens) = self.texts.get(&event.sequence)?.split_last()?;
            Some(Sample {
                tokens: tokens.into(),
                top_logprobs: event.logprobs.clone()?.top,
            })
        };
        let stride = self.last_events.len() / count.max(1);
        events
            .step_by(stride.max(1))
            .filter_map(sample)
            .take(count)
            .collect()
    }

    pub fn add_many(
        &mut self,
        count: usize,
        length: usize,
        max_tokens: usize,
    ) -> Result<Vec<SequenceId>> {
        (0..count).map(|_| self.add(length, max_tokens)).collect()
    }

    pub fn step(&mut self) -> Result<Vec<Event>> {
        let (events, dtype) = (self.engine.step()?, self.engine.summary().dtype);
        events
            .iter()
            .try_for_each(|event| refuse_overflow(event, dtype))?;
        if self.features.samples.is_some() {
            for event in &events {
                self.texts
                    .entry(event.sequence)
                    .or_default()
                    .extend(event.token);
            }
            self.last_events.clone_from(&events);
        }
        Ok(events)
    }

    pub fn step_until_each_has_a_token(
        &mut self,
        ids: impl IntoIterator<Item = SequenceId>,
    ) -> Result<()> {
        let mut waiting = HashSet::<SequenceId>::from_iter(ids);
        while !waiting.is_empty() {
            for event in self.step()?.iter().filter(|event| event.token.is_some()) {
                let was_waiting = waiting.remove(&event.sequence);
                ensure!(was_waiting || event.finish != Some(Finish::Full), TOO_LARGE);
            }
        }
        Ok(())
    }
}

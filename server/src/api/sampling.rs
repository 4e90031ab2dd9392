//! The fields that completions and chat share: how tokens are sampled, and where an answer ends.

use std::collections::BTreeMap;

use serde_json::{Value, json};
use shardwright_runtime::{LogitsProcessors, Request, Sampling};
use tokio::sync::OwnedSemaphorePermit;

use super::Fields;
use crate::choice::Stops;
use crate::error::{ApiError, Result};
use crate::generation::Job;
use crate::grammar::Guide;
use crate::service::Service;

const MAX_CHOICES: usize = 128;
/// Prompts times choices.
const MAX_SEQUENCES: usize = 1024;
/// Of biases, and of stop tokens.
const MAX_LISTED_TOKENS: usize = 1024;
const MAX_STOP_STRINGS: usize = 64;
/// Of a stop string, and of a salt.
const MAX_STRING_BYTES: usize = 1024;
pub const MAX_TOP_LOGPROBS: usize = 20;
/// Below it, vLLM samples greedily.
const LEAST_TEMPERATURE: f32 = 1e-5;

/// These say how OpenAI bills, logs or speeds up a request.
const HARMLESS: &[&str] = &[
    "metadata",
    "prediction",
    "prompt_cache_key",
    "prompt_cache_options",
    "prompt_cache_retention",
    "request_id",
    "safety_identifier",
    "service_tier",
    "store",
    "user",
];

pub struct SamplingParams {
    pub choices: usize,
    /// All but the prompt and its length.
    pub request: Request,
    pub stops: Stops,
    /// The field that has it, and what it says.
    pub max_tokens: Option<(&'static str, usize)>,
    /// If it says nothing.
    pub usual_max_tokens: Option<usize>,
    pub guide: Option<Guide>,
    seed: Option<u64>,
}

impl SamplingParams {
    pub fn take(fields: &mut Fields, service: &Service) -> Result<Self> {
        fields.ignore(HARMLESS);
        for (name, neutral) in [
            ("bad_words", json!([])),
            ("best_of", json!(1)),
            ("length_penalty", json!(1)),
            ("priority", json!(0)),
            ("spaces_between_special_tokens", json!(true)),
            ("use_beam_search", json!(false)),
        ] {
            fields.ignore_if(name, neutral);
        }
        let (model, mut request) = (&service.model, Request::new(Vec::new(), 0));
        let min_tokens = fields.take("min_tokens")?;
        let processors = processors(fields, service, min_tokens)?;
        let stops = stops(fields, service, min_tokens.unwrap_or(0))?;
        request.sampling = sampling(fields, model.settings.sampling)?;
        request.processors = Some(processors);
        request.stop = [&model.end_tokens[..], &stops.tokens].concat();
        request.ignore_eos = fields.flag("ignore_eos", false)?;
        request.cache_salt = fields.take("cache_salt")?;
        if request
            .cache_salt
            .as_ref()
            .is_some_and(|salt| !(1..=MAX_STRING_BYTES).contains(&salt.len()))
        {
            return Err(fields.error(
                "cache_salt",
                format!("must have 1 to {MAX_STRING_BYTES} bytes"),
            ));
        }
        // Otherwise the prefix cache would tell one key's owner what another has sent.
        if let Some(key) = fields.api_key {
            request.cache_salt = Some(format!("{key} {}", request.cache_salt.unwrap_or_default()));
        }
        Ok(Self {
            choices: fields.within("n", 1..=MAX_CHOICES)?.unwrap_or(1),
            seed: fields
                .within("seed", i128::from(i64::MIN)..=u64::MAX.into())?
                .map(|seed| seed as u64),
            max_tokens: fields
                .take("max_tokens")?
                .map(|count| ("max_tokens", count)),
            usual_max_tokens: model.settings.generation.max_new_tokens,
            guide: None,
            request,
            stops,
        })
    }

    /// Takes the other places in the queue, before the work of tokenizing.
    pub fn admit(
        &self,
        prompts: usize,
        place: &mut OwnedSemaphorePermit,
        service: &Service,
    ) -> Result<()> {
        let (sequences, most) = (
            prompts * self.choices,
            MAX_SEQUENCES.min(service.queue.max_sequences),
        );
        if sequences > most {
            return Err(ApiError::bad(format!(
                "a request may have up to {most} sequences, `n` for each prompt, not {sequences}"
            )));
        }
        place.merge(service.queue.admit(sequences - 1)?);
        Ok(())
    }

    /// `field` has the prompts.
    pub fn job(
        mut self,
        field: &str,
        prompts: &[Vec<u32>],
        places: OwnedSemaphorePermit,
        service: &Service,
    ) -> Result<Job> {
        if self.guide.is_some() {
            if self.request.ignore_eos {
                return Err(ApiError::at(
                    "ignore_eos",
                    "cannot go with constrained output, which has an end",
                ));
            }
            // The grammar takes them for text.
            self.stops.shown.extend(&service.model.markers);
        }
        let choices_of = |prompt: &Vec<u32>| {
            let mut request = self.request.clone();
            (request.max_tokens, request.prompt) = (
                self.max_tokens(field, prompt.len(), service)?,
                prompt.clone(),
            );
            request
                .check(&service.summary)
                .map_err(|error| ApiError::from(error).param(field))?;
            let seed = self.seed.unwrap_or_else(|| fastrand::u64(..));
            let choice = |index: usize| {
                let mut request = request.clone();
                request.sampling.seed = seed.wrapping_add(index as u64);
                request.mask = self.guide.as_ref().map(Guide::mask);
                request
            };
            Ok((0..self.choices).map(choice).collect())
        };
        Ok(Job {
            requests: prompts.iter().map(choices_of).collect::<Result<_>>()?,
            stops: self.stops,
            places,
        })
    }

    fn max_tokens(&self, field: &str, prompt: usize, service: &Service) -> Result<usize> {
        let room = service.max_length.checked_sub(prompt);
        let count = match (self.max_tokens, room) {
            (Some((_, count)), Some(room)) if count <= room => count,
            (Some((name, count)), Some(1..)) => {
                return Err(service.too_long(
                    name,
                    &format!("the prompt has {prompt} and `{name}` is {count}"),
                ));
            }
            (None, Some(room @ 1..)) => self.usual_max_tokens.map_or(room, |usual| usual.min(room)),
            _ => return Err(service.too_long(field, &format!("the prompt alone has {prompt}"))),
        };
        match self.stops.min_tokens {
            least if least > count => Err(ApiError::at(
                "min_tokens",
                format!("is {least}, but the answer may have only {count} tokens"),
            )),
            _ => Ok(count),
        }
    }
}

fn sampling(fields: &mut Fields, mut usual: Sampling) -> Result<Sampling> {
    let temperature = fields
        .within("temperature", 0.0..=2.0)?
        .unwrap_or(usual.temperature);
    usual.temperature = if temperature < LEAST_TEMPERATURE {
        0.0
    } else {
        temperature
    };
    // OpenAI takes a `top_p` of 0 to keep one token.
    usual.top_p = fields
        .within("top_p", 0.0..=1.0)?
        .unwrap_or(usual.top_p)
        .max(f32::MIN_POSITIVE);
    usual.min_p = fields.within("min_p", 0.0..=1.0)?.unwrap_or(usual.min_p);
    let top_k = fields.within("top_k", -1..=i64::from(u32::MAX))?;
    usual.top_k = top_k.map_or(usual.top_k, |count| count.max(0) as u32);
    Ok(usual)
}

fn processors(
    fields: &mut Fields,
    service: &Service,
    min_tokens: Option<usize>,
) -> Result<LogitsProcessors> {
    let mut it = service.model.settings.generation.processors.clone();
    it.presence_penalty = fields
        .within("presence_penalty", -2.0..=2.0)?
        .unwrap_or(it.presence_penalty);
    it.frequency_penalty = fields
        .within("frequency_penalty", -2.0..=2.0)?
        .unwrap_or(it.frequency_penalty);
    it.repetition_penalty = fields
        .within("repetition_penalty", 0.01..=100.0)?
        .unwrap_or(it.repetition_penalty);
    if let Some(count) = min_tokens {
        (it.min_tokens, it.min_length) = (count, 0);
    }
    let biases: BTreeMap<u32, f32> = fields.take("logit_bias")?.unwrap_or_default();
    check_tokens(
        "logit_bias",
        &Vec::from_iter(biases.keys().copied()),
        service,
    )?;
    if !biases.values().all(|bias| (-100.0..=100.0).contains(bias)) {
        return Err(fields.error("logit_bias", "must have biases from -100 to 100"));
    }
    it.sequence_bias
        .extend(biases.into_iter().map(|(token, bias)| (vec![token], bias)));
    Ok(it)
}

fn stops(fields: &mut Fields, service: &Service, min_tokens: usize) -> Result<Stops> {
    let strings: Vec<String> = match fields.value("stop") {
        None => Vec::new(),
        Some(Value::String(one)) => vec![one],
        Some(list) => serde_json::from_value(list)
            .map_err(|_| fields.error("stop", "must be a string or a list of strings"))?,
    };
    if strings.len() > MAX_STOP_STRINGS
        || strings
            .iter()
            .any(|it| !(1..=MAX_STRING_BYTES).contains(&it.len()))
    {
        return Err(fields.error(
            "stop",
            format!("may have up to {MAX_STOP_STRINGS} strings of 1 to {MAX_STRING_BYTES} bytes"),
        ));
    }
    let tokens: Vec<u32> = fields.take("stop_token_ids")?.unwrap_or_default();
    check_tokens("stop_token_ids", &tokens, service)?;
    let shown = match fields.flag("skip_special_tokens", true)? {
        true => Vec::new(),
        false => service.model.special_tokens.clone(),
    };
    Ok(Stops {
        strings,
        tokens,
        min_tokens,
        shown,
        are_included: fields.flag("include_stop_str_in_output", false)?,
    })
}

fn check_tokens(field: &str, tokens: &[u32], service: &Service) -> Result<()> {
    match tokens.len() > MAX_LISTED_TOKENS {
        true => Err(ApiError::at(
            field,
            format!("may have up to {MAX_LISTED_TOKENS} tokens"),
        )),
        false => check_vocabulary(field, tokens, service),
    }
}

pub fn check_vocabulary(field: &str, tokens: &[u32], service: &Service) -> Result<()> {
    let vocabulary = service.summary.vocabulary;
    match tokens.iter().find(|&&id| id as usize >= vocabulary) {
        Some(id) => Err(ApiError::at(
            field,
            format!("has token {id}, but the vocabulary has {vocabulary}"),
        )),
        None => Ok(()),
    }
}

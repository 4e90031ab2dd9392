//! `/v1/chat/completions`.

use serde_json::{Value, json};
use tokio::sync::OwnedSemaphorePermit;

use super::answer::{Envelope, Streaming, Writer};
use super::logprobs::Spelling;
use super::messages::Conversation;
use super::sampling::{MAX_TOP_LOGPROBS, SamplingParams};
use super::structured::take_constraint;
use super::tools::{ToolChoice, Tools};
use super::{Answer, Fields};
use crate::choice::Delta;
use crate::error::Result;
use crate::grammar::Grammar;
use crate::model::Model;
use crate::parsers::{Call, Parsed, Parser, ReasoningParser};
use crate::service::Service;

const ENVELOPE: Envelope = Envelope {
    id: "chatcmpl",
    whole: "chat.completion",
    chunk: "chat.completion.chunk",
};

struct Chat {
    replies: Vec<Reply>,
    tools: Option<Tools>,
    earlier_calls: usize,
    includes_reasoning: bool,
    logprobs: Option<Spelling>,
    /// If token ids are returned.
    prompt: Option<Vec<u32>>,
}

#[derive(Clone)]
struct Reply {
    parser: Parser,
    has_begun: bool,
    has_called: bool,
}

pub fn chat(
    service: &Service,
    mut fields: Fields,
    mut places: OwnedSemaphorePermit,
) -> Result<Answer> {
    let model = &service.model;
    let conversation = Conversation::take(&mut fields, model)?;
    let tools = Tools::take(&mut fields, &conversation.tools, model)?;
    let mut params = take_params(&mut fields, service)?;
    let content = take_constraint(&mut fields)?;
    let (streaming, spelling) = (Streaming::take(&mut fields)?, Spelling::take(&mut fields)?);
    let includes_reasoning = fields.flag("include_reasoning", true)?;
    let returns_ids = fields.flag("return_token_ids", false)?;
    fields.ignore_if("echo", false);
    fields.ignore_if("functions", Value::Array(Vec::new()));
    fields.ignore_if("modalities", ["text"]);
    fields.ignore_if("verbosity", "medium");
    fields.finish()?;

    params.admit(1, &mut places, service)?;
    let (earlier_calls, adds_special_tokens) =
        (conversation.calls(), conversation.adds_special_tokens);
    let continued = conversation.continued();
    let text = conversation.render(model)?;
    let prompts = [service.encode_prompt("messages", &text, adds_special_tokens)?];
    let parser = Parser {
        reasoning: model
            .reasoning
            .as_ref()
            .map(|format| ReasoningParser::new(format, &text).continuing(&continued)),
        tool_calls: tools.as_ref().map(Tools::parser),
    };
    if parser.reasoning.is_some() || parser.tool_calls.is_some() {
        params.stops.shown.extend(&model.markers);
    }
    let calls = tools
        .as_ref()
        .and_then(|tools| tools.grammar(content.is_some()));
    params.guide = model.grammars.compile(&Grammar {
        reasoning: parser.reasoning.as_ref(),
        content,
        calls,
    })?;
    let writer = Chat {
        replies: vec![
            Reply {
                parser,
                has_begun: false,
                has_called: false
            };
            params.choices
        ],
        logprobs: params.request.logprobs.map(|_| spelling),
        prompt: returns_ids.then(|| prompts[0].clone()),
        tools,
        earlier_calls,
        includes_reasoning,
    };
    Ok(Answer::Generated {
        job: params.job("messages", &prompts, places, service)?,
        streaming,
        writer: Box::new(writer),
    })
}

fn take_params(fields: &mut Fields, service: &Service) -> Result<SamplingParams> {
    let (mut params, name) = (
        SamplingParams::take(fields, service)?,
        "max_completion_tokens",
    );
    params.max_tokens = fields
        .take(name)?
        .map(|count| (name, count))
        .or(params.max_tokens);
    if let Some((name, 0)) = params.max_tokens {
        return Err(fields.error(name, "must be at least 1"));
    }
    let top = fields
        .within("top_logprobs", 0..=MAX_TOP_LOGPROBS)?
        .unwrap_or(0);
    params.request.logprobs = fields.flag("logprobs", false)?.then_some(top);
    if top > 0 && params.request.logprobs.is_none() {
        return Err(fields.error("top_logprobs", "needs `logprobs` to be true"));
    }
    Ok(params)
}

impl Chat {
    /// A choice with what `delta` adds to the message, under `key`. That holds only what is not empty.
    fn choice(&mut self, key: &str, delta: Delta, model: &Model) -> Value {
        let (reply, mut parsed) = (&mut self.replies[delta.index], Parsed::default());
        reply
            .parser
            .push(&delta.text, delta.finish_reason.is_some(), &mut parsed);
        reply.has_called |= !parsed.calls.is_empty();
        // OpenAI says `stop` for a function that the request has named.
        let has_chosen = reply.has_called
            && self
                .tools
                .as_ref()
                .is_some_and(|it| it.choice != ToolChoice::Named);

        let mut message = json!({});
        if self.includes_reasoning && !parsed.reasoning.is_empty() {
            message["reasoning"] = parsed.reasoning.into();
        }
        if !parsed.content.is_empty() {
            message["content"] = parsed.content.into();
        }
        if !parsed.calls.is_empty() {
            message["tool_calls"] = parsed
                .calls
                .into_iter()
                .map(|call| self.call(call, key == "delta"))
                .collect();
        }
        let mut choice = json!({
            "index": delta.index,
            key: message,
            "logprobs": self.logprobs.map(|it| it.of_chat(&delta.logprobs, model)),
            "finish_reason": delta.finish_reason.map(|it| if it == "stop" && has_chosen { "tool_calls" } else { it }),
            "stop_reason": delta.stop_reason,
        });
        if self.prompt.is_some() {
            choice["token_ids"] = delta.tokens.into();
        }
        choice
    }

    fn call(
        &self,
        Call {
            index,
            name,
            arguments,
        }: Call,
        is_streamed: bool,
    ) -> Value {
        let mut call = match name.zip(self.tools.as_ref()) {
            Some((name, tools)) => json!({
                "id": tools.format.id(&name, self.earlier_calls + index),
                "type": "function",
                "function": {"name": name, "arguments": arguments},
            }),
            None => json!({"function": {"arguments": arguments}}),
        };
        if is_streamed {
            call["index"] = index.into();
        }
        call
    }
}

impl Writer for Chat {
    fn envelope(&self) -> Envelope {
        ENVELOPE
    }

    fn prompt_token_ids(&self) -> Option<&[u32]> {
        self.prompt.as_deref()
    }

    fn chunks(&mut self, delta: Delta, model: &Model) -> Vec<Value> {
        let has_begun = std::mem::replace(&mut self.replies[delta.index].has_begun, true);
        let role = (!has_begun).then(|| {
            json!({"index": delta.index, "delta": {"role": "assistant", "content": ""}, "logprobs": null, "finish_reason": null})
        });
        let has_news =
            delta.finish_reason.is_some() || self.logprobs.is_some() || self.prompt.is_some();
        let choice = Some(self.choice("delta", delta, model));
        role.into_iter()
            .chain(choice.filter(|choice| has_news || choice["delta"] != json!({})))
            .collect()
    }

    fn whole(&mut self, delta: Delta, model: &Model) -> Value {
        let mut choice = self.choice("message", delta, model);
        let message = &mut choice["message"];
        message["role"] = "assistant".into();
        if message.get("content").is_none() {
            let has_more = ["reasoning", "tool_calls"]
                .iter()
                .any(|key| message.get(key).is_some());
            message["content"] = (!has_more).then_some("").into();
        }
        choice
    }
}

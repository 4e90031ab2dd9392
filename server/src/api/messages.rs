//! From the messages of a request to the text of its prompt. Templates get what vLLM gives them.

use serde_json::{Value, json};
use shardwright_runtime::TemplateVariables;

use super::Fields;
use crate::error::{ApiError, Result};
use crate::model::Model;

const ROLES: [&str; 4] = ["system", "user", "assistant", "tool"];
/// Clients send back what they were given, and add notes of their own.
const HARMLESS: &[&str] = &[
    "annotations",
    "cache_control",
    "parsed",
    "provider_specific_fields",
    "refusal",
];
/// Shows where the last message ends. Whether its space survives tells if the template trims.
const END_MARK: &str = "\u{e000}end\u{e000} ";

pub struct Conversation {
    messages: Vec<Value>,
    pub tools: Vec<Value>,
    variables: TemplateVariables,
    continues: bool,
    pub adds_special_tokens: bool,
}

impl Conversation {
    pub fn take(fields: &mut Fields, model: &Model) -> Result<Self> {
        let tools: Vec<Value> = fields.take("tools")?.unwrap_or_default();
        let template = model.tokenizer.chat_template(!tools.is_empty());
        let template = template.ok_or_else(|| ApiError::bad("the model has no chat template; use /v1/completions, or serve it with --chat-template"))?;
        let messages = fields
            .objects("messages")?
            .into_iter()
            .map(|it| message(it, template, model));
        let messages = messages.collect::<Result<Vec<_>>>()?;
        if messages.is_empty() {
            return Err(fields.error("messages", "needs at least one message"));
        }
        let continues = fields.flag("continue_final_message", false)?;
        let opens_turn = fields.flag("add_generation_prompt", !continues)?;
        if continues && opens_turn {
            return Err(fields.error(
                "continue_final_message",
                "cannot go with `add_generation_prompt`",
            ));
        }

        let mut variables = model.settings.chat_template_kwargs.clone();
        if let Some(effort) = fields.take::<String>("reasoning_effort")? {
            variables.insert("enable_thinking".into(), (effort != "none").into());
            variables.insert("reasoning_effort".into(), effort.into());
        }
        variables.extend(
            fields
                .take::<TemplateVariables>("chat_template_kwargs")?
                .unwrap_or_default(),
        );
        variables.extend(
            fields
                .value("documents")
                .map(|documents| ("documents".into(), documents)),
        );
        variables.insert("add_generation_prompt".into(), opens_turn.into());
        if !tools.is_empty() {
            variables.insert("tools".into(), tools.clone().into());
        }
        let adds_special_tokens = fields.flag("add_special_tokens", false)?;
        Ok(Self {
            messages,
            tools,
            variables,
            continues,
            adds_special_tokens,
        })
    }

    pub fn calls(&self) -> usize {
        self.messages
            .iter()
            .filter_map(|it| it["tool_calls"].as_array())
            .map(Vec::len)
            .sum()
    }

    /// The text that the answer goes on from.
    pub fn continued(&self) -> String {
        let last = self.messages.last().filter(|_| self.continues);
        last.and_then(|it| it["content"].as_str())
            .unwrap_or_default()
            .into()
    }

    pub fn render(mut self, model: &Model) -> Result<String> {
        if let Some(Value::String(text)) = self
            .messages
            .last_mut()
            .filter(|_| self.continues)
            .map(|it| &mut it["content"])
        {
            *text += END_MARK;
        }
        let render = |messages: &[Value]| model.tokenizer.render_chat(messages, &self.variables);
        let mut text = render(&self.messages).or_else(|error| {
            // Most templates take a call's arguments as an object, and some only as text.
            let calls = self
                .messages
                .iter_mut()
                .filter_map(|it| it.get_mut("tool_calls")?.as_array_mut());
            for call in calls.flatten() {
                call["function"]["arguments"] = call["function"]["arguments"].to_string().into();
            }
            render(&self.messages).map_err(|_| ApiError::from(error).param("messages"))
        })?;
        if self.continues {
            let lost = || {
                ApiError::at(
                    "continue_final_message",
                    "needs a last message that the template shows",
                )
            };
            let end = text.rfind(END_MARK.trim_end()).ok_or_else(lost)?;
            let keeps_spaces = text[end..].starts_with(END_MARK);
            text.truncate(if keeps_spaces {
                end
            } else {
                text[..end].trim_end().len()
            });
        }
        Ok(text)
    }
}

fn message(mut fields: Fields, template: &str, model: &Model) -> Result<Value> {
    let role: String = fields.require("role")?;
    let knows = |role: &str| {
        ['"', '\'']
            .iter()
            .any(|quote| template.contains(&format!("{quote}{role}{quote}")))
    };
    let role = match &*role {
        role if ROLES.contains(&role) || !role.is_empty() && knows(role) => role,
        "developer" => "system",
        _ => return Err(fields.error("role", "must be system, developer, user, assistant or tool")),
    };
    let content = content(&mut fields)?;
    if content.is_none() && role != "assistant" {
        return Err(fields.error("content", "is missing"));
    }
    let mut message = json!({"role": role, "content": content.unwrap_or_default()});
    for name in ["name", "tool_call_id"] {
        if let Some(text) = fields.take::<String>(name)? {
            message[name] = text.into();
        }
    }
    if let Some(text) = fields
        .take::<String>("reasoning")?
        .or(fields.take("reasoning_content")?)
    {
        (message["reasoning"], message["reasoning_content"]) = (text.clone().into(), text.into());
    }
    let calls = fields.objects("tool_calls")?;
    if !calls.is_empty() {
        message["tool_calls"] = calls.into_iter().map(tool_call).collect::<Result<_>>()?;
    }
    // gpt-oss's template refuses a call that has both content and reasoning.
    let has_room = message["content"] == "" || message.get("tool_calls").is_none();
    if let Some(key) = model
        .reasoning
        .as_ref()
        .and_then(|format| format.key.as_ref())
        && let Some(text) = message.get("reasoning").filter(|_| has_room)
    {
        message[key] = text.clone();
    }
    fields.ignore(HARMLESS);
    fields.finish().map(|()| message)
}

fn content(fields: &mut Fields) -> Result<Option<String>> {
    let parts = match fields.value("content") {
        None => return Ok(None),
        Some(Value::String(text)) => return Ok(Some(text)),
        Some(Value::Array(parts)) => parts,
        Some(_) => return Err(fields.error("content", "must be a string or a list of parts")),
    };
    let text_of = |(index, part): (usize, &Value)| {
        let text = match part["type"].as_str() {
            Some("text" | "input_text" | "output_text") => &part["text"],
            Some("refusal") => &part["refusal"],
            _ => part,
        };
        let refuse = || {
            fields.error(
                &format!("content[{index}]"),
                r#"must be {"type": "text", "text": ..}; the model takes only text"#,
            )
        };
        text.as_str().map(String::from).ok_or_else(refuse)
    };
    Ok(Some(
        parts
            .iter()
            .enumerate()
            .map(text_of)
            .collect::<Result<Vec<_>>>()?
            .join("\n"),
    ))
}

fn tool_call(mut fields: Fields) -> Result<Value> {
    let mut function = fields
        .object("function")?
        .ok_or_else(|| fields.error("function", "is missing"))?;
    let arguments = match function.value("arguments") {
        Some(Value::String(text)) if !text.trim().is_empty() => serde_json::from_str(&text)
            .map_err(|cause| function.error("arguments", format!("is no JSON: {cause}")))?,
        Some(Value::String(_)) | None => json!({}),
        Some(arguments) => arguments,
    };
    let function = json!({"name": function.require::<String>("name")?, "arguments": arguments});
    Ok(
        json!({"id": fields.take::<String>("id")?.unwrap_or_default(), "type": "function", "function": function}),
    )
}

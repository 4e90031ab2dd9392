//! The tools of a chat request, and which of them may or must be called.

use serde_json::{Value, json};

use super::Fields;
use crate::error::{ApiError, Result};
use crate::grammar::Calls;
use crate::model::Model;
use crate::parsers::{MAX_NAME_BYTES, Schemas, ToolCallFormat, ToolCallParser, is_name_char};

const MAX_TOOLS: usize = 1024;

#[derive(Clone, Copy, PartialEq)]
pub enum ToolChoice {
    Auto,
    Required,
    Named,
}

struct Tool {
    name: String,
    schema: Value,
    is_strict: bool,
}

/// Those that the model can call.
pub struct Tools {
    pub choice: ToolChoice,
    pub format: ToolCallFormat,
    tools: Vec<Tool>,
    may_be_several: bool,
}

impl Tools {
    /// `None` if no call is wanted.
    pub fn take(fields: &mut Fields, listed: &[Value], model: &Model) -> Result<Option<Self>> {
        let mut tools = read_tools(listed)?;
        let may_be_several = fields.flag("parallel_tool_calls", true)?;
        let asked = fields.value("tool_choice").unwrap_or("auto".into());
        let choice = match (asked.as_str(), asked["function"]["name"].as_str()) {
            (Some("none"), _) => return Ok(None),
            (Some("auto"), _) if tools.is_empty() => return Ok(None),
            (Some("auto"), _) => ToolChoice::Auto,
            (Some("required"), _) => ToolChoice::Required,
            (_, Some(name)) => {
                tools.retain(|tool| tool.name == name);
                ToolChoice::Named
            }
            _ => return Err(fields.error(
                "tool_choice",
                r#"must be none, auto, required or {"type": "function", "function": {"name": ..}}"#,
            )),
        };
        if tools.is_empty() {
            return Err(fields.error("tool_choice", "asks for a tool that `tools` does not have"));
        }
        let format = match &model.tool_calls {
            _ if choice == ToolChoice::Auto => own_format(model, &tools)?,
            Some(format) if format.has_json_arguments() => format.clone(),
            _ => ToolCallFormat::plain(),
        };
        Ok(Some(Self {
            choice,
            format,
            tools,
            may_be_several: may_be_several && choice != ToolChoice::Named,
        }))
    }

    pub fn parser(&self) -> ToolCallParser {
        let schemas = self
            .tools
            .iter()
            .map(|tool| (tool.name.clone(), tool.schema.clone()));
        ToolCallParser::new(
            &self.format,
            schemas.collect(),
            if self.may_be_several { usize::MAX } else { 1 },
        )
    }

    /// `None` where the model may call as it likes. Beside constrained content, a call needs a rule too.
    pub fn grammar(&self, has_constraint: bool) -> Option<Calls<'_>> {
        let are_required = self.choice != ToolChoice::Auto;
        let schema = |tool: &Tool| match are_required || tool.is_strict {
            true => tool.schema.clone(),
            false => json!({"type": "object"}),
        };
        (are_required || has_constraint || self.tools.iter().any(|tool| tool.is_strict)).then(
            || Calls {
                format: &self.format,
                schemas: Schemas::from_iter(
                    self.tools
                        .iter()
                        .map(|tool| (tool.name.clone(), schema(tool))),
                ),
                are_required,
                may_be_several: self.may_be_several,
            },
        )
    }
}

/// A model that chooses by itself must see the tools, and we must know how it calls them.
fn own_format(model: &Model, tools: &[Tool]) -> Result<ToolCallFormat> {
    let shows_tools = model
        .tokenizer
        .chat_template(true)
        .is_some_and(|template| template.contains("tools"));
    let obstacle = match &model.tool_calls {
        _ if !shows_tools => "a chat template that shows tools (--chat-template)",
        None => "the format of this model's calls (--tool-call-parser)",
        Some(format) if !format.has_json_arguments() && tools.iter().any(|tool| tool.is_strict) => {
            "tools that are not `strict`, since this model's arguments are no JSON"
        }
        Some(format) => return Ok(format.clone()),
    };
    Err(ApiError::at(
        "tool_choice",
        format!("is auto, which needs {obstacle}; `required` and a named function work without"),
    ))
}

fn read_tools(listed: &[Value]) -> Result<Vec<Tool>> {
    if listed.len() > MAX_TOOLS {
        return Err(ApiError::at(
            "tools",
            format!("may have up to {MAX_TOOLS} tools"),
        ));
    }
    let mut tools = Vec::<Tool>::new();
    for (index, tool) in listed.iter().enumerate() {
        let mut tool = Fields::of(tool.clone(), format!("tools[{index}]"))?;
        if tool.value("type").is_some_and(|kind| kind != "function") {
            return Err(tool.error("type", "must be function"));
        }
        let mut function = tool
            .object("function")?
            .ok_or_else(|| tool.error("function", "is missing"))?;
        let name: String = function.require("name")?;
        if !(1..=MAX_NAME_BYTES).contains(&name.len()) || !name.chars().all(is_name_char) {
            return Err(function.error(
                "name",
                format!("must have 1 to {MAX_NAME_BYTES} letters, digits and `_-./`"),
            ));
        }
        if tools.iter().any(|other| other.name == name) {
            return Err(function.error("name", "is that of an earlier tool"));
        }
        let mut schema: Schemas = function.take("parameters")?.unwrap_or_default();
        if schema.is_empty() {
            schema.insert("additionalProperties".into(), false.into());
        }
        if *schema.entry("type").or_insert("object".into()) != "object" {
            return Err(function.error("parameters", "must be the schema of an object"));
        }
        tools.push(Tool {
            name,
            schema: schema.into(),
            is_strict: function.flag("strict", false)?,
        });
    }
    Ok(tools)
}

//! The fields that constrain an answer's content.

use serde_json::{Value, json};

use super::Fields;
use crate::error::{ApiError, Result};
use crate::grammar::Constraint;

pub fn take_constraint(fields: &mut Fields) -> Result<Option<Constraint>> {
    let mut all = Vec::new();
    if let Some(mut format) = fields.object("response_format")? {
        all.extend(response_format(&mut format)?);
        format.finish()?;
    }
    if let Some(mut outputs) = fields.object("structured_outputs")? {
        let schema = outputs.value("json").map(|schema| match schema {
            Value::String(text) => serde_json::from_str(&text)
                .map_err(|cause| outputs.error("json", format!("is no JSON: {cause}"))),
            schema => Ok(schema),
        });
        all.extend(schema.transpose()?.map(Constraint::Json));
        all.extend(outputs.flag("json_object", false)?.then(any_object));
        all.extend(outputs.take("regex")?.map(Constraint::Regex));
        all.extend(outputs.take("choice")?.map(Constraint::Choice));
        outputs.ignore_if("disable_additional_properties", false);
        outputs.finish()?;
    }
    match all.len() {
        0 | 1 => Ok(all.pop()),
        _ => Err(ApiError::at(
            "structured_outputs",
            "and `response_format` may have only one constraint between them",
        )),
    }
}

fn response_format(format: &mut Fields) -> Result<Option<Constraint>> {
    match &*format.require::<String>("type")? {
        "text" => Ok(None),
        "json_object" => Ok(Some(any_object())),
        "json_schema" => {
            let mut named = format
                .object("json_schema")?
                .ok_or_else(|| format.error("json_schema", "is missing"))?;
            // Every schema is strict.
            named.ignore(&["name", "description", "strict"]);
            let schema = named.require("schema")?;
            named.finish().map(|()| Some(Constraint::Json(schema)))
        }
        _ => Err(format.error("type", "must be text, json_object or json_schema")),
    }
}

fn any_object() -> Constraint {
    Constraint::Json(json!({"type": "object"}))
}

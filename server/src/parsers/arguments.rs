//! Finds the end of a call's arguments, and turns them into JSON where a model writes them otherwise.

use std::cell::Cell;
use std::mem;
use std::sync::Arc;

use serde_json::{Map, Value};

use super::formats::ToolCallFormat;
use super::literal::Literal;

const MOST_REFERENCES: usize = 32;

/// The JSON schema of each tool's arguments, by the tool's name.
pub type Schemas = Map<String, Value>;

pub enum Scan {
    Going,
    Failed,
    /// `rest` has been read, and belongs to what follows.
    Done {
        rest: String,
    },
}

#[derive(Clone)]
pub enum Arguments {
    Json(Json),
    Tagged(Tagged),
    Literal(Literal),
}

#[derive(Clone, Default)]
pub struct Json {
    depth: usize,
    in_string: bool,
    is_escaped: bool,
}

/// As in `<parameter=city>Paris</parameter>`, where only the schema tells a number from a string.
#[derive(Clone)]
pub struct Tagged {
    markers: Arc<[String; 3]>,
    format: Arc<ToolCallFormat>,
    schemas: Arc<Schemas>,
    /// Which of the markers comes next.
    awaited: usize,
    key: String,
    text: String,
}

impl Arguments {
    pub fn new(format: &ToolCallFormat, schemas: Schemas) -> Self {
        if let Some(literal) = &format.literal {
            return Self::Literal(Literal::new(literal.clone()));
        }
        format
            .parameter
            .clone()
            .map_or(Self::Json(Json::default()), |markers| {
                Self::Tagged(Tagged {
                    markers: markers.into(),
                    format: format.clone().into(),
                    schemas: schemas.into(),
                    awaited: 0,
                    key: String::new(),
                    text: String::new(),
                })
            })
    }

    pub fn push(&mut self, letter: char, tool: Option<&str>, json: &mut String) -> Scan {
        match self {
            Self::Json(scanner) => scanner.push(letter, json),
            Self::Literal(scanner) => scanner.push(letter, json),
            Self::Tagged(scanner) => scanner.push(letter, tool.unwrap_or_default(), json),
        }
    }
}

impl Json {
    fn push(&mut self, letter: char, json: &mut String) -> Scan {
        match letter {
            _ if self.is_escaped => self.is_escaped = false,
            '{' if !self.in_string => self.depth += 1,
            _ if self.depth == 0 && letter.is_whitespace() => return Scan::Going,
            _ if self.depth == 0 => return Scan::Failed,
            '}' if !self.in_string => self.depth -= 1,
            '\\' => self.is_escaped = self.in_string,
            '"' => self.in_string = !self.in_string,
            _ => {}
        }
        json.push(letter);
        match self.depth {
            0 => Scan::Done {
                rest: String::new(),
            },
            _ => Scan::Going,
        }
    }
}

impl Tagged {
    fn push(&mut self, letter: char, tool: &str, json: &mut String) -> Scan {
        if json.is_empty() {
            json.push('{');
        }
        self.text.push(letter);
        let marker = &self.markers[self.awaited];
        if self.awaited == 0 && !marker.starts_with(self.text.trim_start()) {
            json.push('}');
            return Scan::Done {
                rest: mem::take(&mut self.text),
            };
        }
        let Some(text) = self.text.strip_suffix(marker) else {
            return Scan::Going;
        };
        match self.awaited {
            0 => {}
            1 => self.key = text.trim().into(),
            _ => {
                let mut openings = self.format.before_value.iter();
                let mut text = openings
                    .find_map(|it| text.trim_start().strip_prefix(it))
                    .unwrap_or(text);
                if self.format.value_on_own_lines {
                    text = text.strip_prefix('\n').unwrap_or(text);
                    text = text.strip_suffix('\n').unwrap_or(text);
                }
                let schema = self
                    .schemas
                    .get(tool)
                    .and_then(|root| Some((property(root, &self.key)?, root)));
                let comma = if json.len() > 1 { ", " } else { "" };
                *json += &format!(
                    "{comma}{}: {}",
                    Value::from(&*self.key),
                    typed(text, schema)
                );
            }
        }
        self.text.clear();
        self.awaited = (self.awaited + 1) % self.markers.len();
        Scan::Going
    }
}

fn property<'a>(root: &'a Value, key: &str) -> Option<&'a Value> {
    let others = root.get("additionalProperties").filter(|it| it.is_object());
    root["properties"].get(key).or(others)
}

/// `schema` comes with the root that its references start from.
fn typed(text: &str, schema: Option<(&Value, &Value)>) -> Value {
    let value = match text.trim() {
        // Templates print these as Python does.
        "True" => Some(true.into()),
        "False" => Some(false.into()),
        "None" => Some(Value::Null),
        json => serde_json::from_str(json).ok(),
    };
    let fits = |value: &Value| {
        !value.is_string()
            && schema.is_some_and(|(schema, root)| {
                allows(schema, root, value, &Cell::new(MOST_REFERENCES))
            })
    };
    value.filter(fits).unwrap_or_else(|| text.into())
}

/// Goes by the type alone. `references` counts down, since they may form circles.
fn allows(schema: &Value, root: &Value, value: &Value, references: &Cell<usize>) -> bool {
    let is_allowed = |schema| allows(schema, root, value, references);
    if let Some(pointer) = schema["$ref"].as_str().and_then(|it| it.strip_prefix('#')) {
        let has_more = references.replace(references.get().saturating_sub(1)) > 0;
        return has_more && root.pointer(pointer).is_some_and(is_allowed);
    } else if let Some(all) = schema["allOf"].as_array() {
        return all.iter().all(is_allowed);
    } else if let Some(only) = schema.get("const") {
        return only == value;
    }
    let is_type = |name: &Value| match name.as_str() {
        Some("null") => value.is_null(),
        Some("boolean") => value.is_boolean(),
        Some("integer" | "number") => value.is_number(),
        Some("array") => value.is_array(),
        Some("object") => value.is_object(),
        _ => false,
    };
    let alternatives = schema["anyOf"].as_array().or(schema["oneOf"].as_array());
    match (&schema["type"], alternatives, schema["enum"].as_array()) {
        (Value::Array(names), ..) => names.iter().any(is_type),
        (Value::Null, Some(schemas), _) => schemas.iter().any(is_allowed),
        (Value::Null, None, values) => values.is_none_or(|values| values.contains(value)),
        (name, ..) => is_type(name),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_value_has_the_type_that_its_schema_leads_to() {
        let root = json!({
            "$defs": {"year": {"type": "string"}, "count": {"type": "integer"}, "circle": {"$ref": "#/$defs/circle"}},
            "properties": {
                "a": {"$ref": "#/$defs/year"}, "b": {"const": "7"}, "c": {"allOf": [{"type": "string"}]},
                "d": {"$ref": "#/$defs/circle"}, "e": {"$ref": "#/$defs/count"},
            },
            "additionalProperties": {"type": "integer"},
        });
        let found = ["a", "b", "c", "d", "e", "f"]
            .map(|key| typed("7", property(&root, key).zip(Some(&root))));
        assert_eq!(json!(found), json!(["7", "7", "7", "7", 7, 7]));
    }
}

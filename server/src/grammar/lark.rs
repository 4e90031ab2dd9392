//! Writes what a request asks of its answer as one grammar in llguidance's Lark.

use serde_json::{Value, json};

use crate::error::{ApiError, Result};
use crate::parsers::{Part, Reasoning, ReasoningParser, Schemas, ToolCallFormat, parts};

const MAX_GRAMMAR_BYTES: usize = 256 << 10;
/// Without a bound, a model that has nothing to say fills its answer with white space.
const JSON_SPACE: &str = r"[ \t\n]{1,40}";

/// What the content must be.
pub enum Constraint {
    Json(Value),
    Regex(String),
    Choice(Vec<String>),
}

/// What the tool calls must be.
pub struct Calls<'a> {
    pub format: &'a ToolCallFormat,
    pub schemas: Schemas,
    pub are_required: bool,
    pub may_be_several: bool,
}

#[derive(Default)]
pub struct Grammar<'a> {
    pub reasoning: Option<&'a ReasoningParser>,
    pub content: Option<Constraint>,
    pub calls: Option<Calls<'a>>,
}

impl Grammar<'_> {
    /// `None` if any text will do.
    pub fn lark(&self) -> Result<Option<String>> {
        let answer = match (&self.calls, &self.content) {
            (None, None) => return Ok(None),
            (None, Some(_)) => "content",
            (Some(calls), _) if calls.are_required => "calls",
            (Some(_), Some(_)) => "content | calls",
            (Some(_), None) => "TEXT | calls",
        };
        let mut rules = vec![format!("answer: {answer}"), "TEXT: /(?s:.*)/".into()];
        match self.reasoning.filter(|it| it.state != Reasoning::Ended) {
            None => rules.push("start: answer".into()),
            Some(ReasoningParser { format, state, .. }) => {
                let (start, count) = match state {
                    Reasoning::Started => (String::new(), ""),
                    _ => (literal(&format.start), "?"),
                };
                let after = match &*format.after {
                    "" => r"/\n{1,2}/?".into(),
                    text => literal(text),
                };
                rules.push(format!("start: (reasoning {after}){count} answer"));
                rules.push(format!(
                    "reasoning[lazy]: {start} TEXT {}",
                    literal(&format.end)
                ));
            }
        }
        if let Some(content) = &self.content {
            let header = self.reasoning.map_or("", |it| &it.format.before_content);
            rules.push(format!(
                "content: {} ({})",
                literal(header),
                content.rule()?
            ));
        }
        if let Some(calls) = &self.calls {
            let may_follow_text =
                !calls.are_required && self.content.is_none() && !calls.format.leads;
            rules.extend(calls.rules(may_follow_text)?);
        }
        let lark = rules.join("\n");
        if lark.len() > MAX_GRAMMAR_BYTES {
            return Err(ApiError::bad(format!(
                "schemas, patterns and choices may take up to {} KiB",
                MAX_GRAMMAR_BYTES >> 10
            )));
        }
        Ok(Some(lark))
    }
}

impl Constraint {
    fn rule(&self) -> Result<String> {
        match self {
            Self::Json(schema) => json_rule(schema),
            // Lark would drop it, or take it as escaping the closing slash.
            Self::Regex(regex)
                if regex.bytes().rev().take_while(|&it| it == b'\\').count() % 2 == 1 =>
            {
                Err(ApiError::bad(
                    "the regular expression ends in a lone backslash",
                ))
            }
            Self::Regex(regex) => Ok(format!("/(?:{})/", llguidance::regex_to_lark(regex, ""))),
            Self::Choice(choices) if choices.is_empty() => {
                Err(ApiError::bad("a choice needs at least one text"))
            }
            Self::Choice(choices) => {
                Ok(Vec::from_iter(choices.iter().map(|it| literal(it))).join(" | "))
            }
        }
    }
}

impl Calls<'_> {
    fn rules(&self, may_follow_text: bool) -> Result<Vec<String>> {
        let (format, opening) = (self.format, self.format.opening());
        let text = if may_follow_text { "TEXT" } else { "" };
        let mut rules = vec![format!("opening[lazy]: {text} {}", literal(opening))];
        if !format.has_json_arguments() {
            rules.push("calls: opening TEXT".into());
            return Ok(rules);
        }
        let any_call = |pattern: &str| {
            let calls = self
                .schemas
                .keys()
                .enumerate()
                .map(|(index, name)| call(pattern, name, index));
            format!("({})", Vec::from_iter(calls).join(" | "))
        };
        let first = any_call(&(format.start.clone() + &format.calls[0])[opening.len()..]);
        let others = match self.may_be_several {
            true => any_call(&(format.separator.clone() + &format.calls[0])) + "*",
            false => String::new(),
        };
        rules.push(format!(
            "calls: opening {first} {others} {}",
            literal(&format.end)
        ));
        for (index, schema) in self.schemas.values().enumerate() {
            rules.push(format!("arguments_{index}: {}", json_rule(schema)?));
        }
        Ok(rules)
    }
}

/// A name is one literal with the text around it, since the lexer would not go back from `get_all` to `get`.
fn call(pattern: &str, name: &str, index: usize) -> String {
    let (mut rule, mut text) = (String::new(), String::new());
    for part in parts(pattern) {
        let symbol = match part {
            Part::Char(letter) => {
                text.push(letter);
                continue;
            }
            Part::Name => {
                text += name;
                continue;
            }
            Part::Id => "/[0-9A-Za-z]{1,9}/".into(),
            Part::Arguments => format!("arguments_{index}"),
        };
        rule += &format!("{} {symbol} ", literal(&std::mem::take(&mut text)));
    }
    rule + &literal(&text)
}

fn json_rule(schema: &Value) -> Result<String> {
    let mut schema = schema
        .as_object()
        .ok_or_else(|| ApiError::bad("a JSON schema is an object"))?
        .clone();
    schema.insert(
        "x-guidance".into(),
        json!({"whitespace_pattern": JSON_SPACE}),
    );
    Ok(format!("%json {}", Value::Object(schema)))
}

/// Lark's strings are JSON's, but for DEL.
fn literal(text: &str) -> String {
    Value::from(text).to_string().replace('\x7f', r"\u007f")
}

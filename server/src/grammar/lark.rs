//! Writes what a request asks of its answer as one grammar in llguidance's Lark.

use serde_json::{Value, json};

use crate::error::{ApiError, Result};
use crate::parsers::{Part, Reasoning, ReasoningParser, Schemas, ToolCallFormat, parts};

const MAX_GRAMMAR_BYTES: usize = 256 << 10;
/// A regular expression can take memory by the square of its length, so the squares of all add up to this one's.
const MAX_REGEX_BYTES: usize = 8 << 10;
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
            (Some(_), None) => "FREE | calls",
        };
        self.check_regexes()?;
        let mut rules = vec![format!("answer: {answer}"), "TEXT: /(?s:.*)/".into()];
        match self.reasoning.filter(|it| it.state != Reasoning::Ended) {
            None => rules.extend(["start: answer".into(), "FREE: TEXT".into()]),
            Some(ReasoningParser { format, state, .. }) => {
                let (start, count) = match state {
                    Reasoning::Started => (String::new(), ""),
                    _ => (literal(&format.start), "?"),
                };
                let after = match &*format.after {
                    "" => r"/\n{1,2}/?".into(),
                    text => literal(text),
                };
                // Or else the reasoning would count as text before a call.
                rules.push(format!("FREE: TEXT & ~({} TEXT)", literal(&format.start)));
                rules.push(format!("start: (reasoning {after}){count} answer"));
                rules.push(format!(
                    "reasoning[lazy]: {start} TEXT {}",
                    literal(&format.end)
                ));
            }
        }
        if let Some(content) = &self.content {
            let header = self.reasoning.map_or("", |it| &it.format.before_content);
            // As one terminal, any number of choices is one item for the parser.
            let name = match content {
                Constraint::Choice(_) => "CHOICE",
                _ => "constrained",
            };
            rules.push(format!("content: {} {name}", literal(header)));
            rules.push(format!("{name}: {}", content.rule()?));
        }
        if let Some(calls) = &self.calls {
            rules.extend(calls.rules(self.content.is_some())?);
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

    fn check_regexes(&self) -> Result<()> {
        let of_content = match &self.content {
            Some(Constraint::Regex(regex)) => regex.len().pow(2),
            Some(Constraint::Json(schema)) => squared_patterns(schema),
            _ => 0,
        };
        let schemas = self.calls.iter().flat_map(|calls| calls.schemas.values());
        if of_content + schemas.map(squared_patterns).sum::<usize>() > MAX_REGEX_BYTES.pow(2) {
            return Err(ApiError::bad(format!(
                "a regular expression may take up to {} KiB, or less beside other long ones",
                MAX_REGEX_BYTES >> 10
            )));
        }
        Ok(())
    }
}

fn squared_patterns(schema: &Value) -> usize {
    let of_keyword = |(keyword, value): (&String, &Value)| {
        let own = match (&**keyword, value) {
            ("pattern", Value::String(regex)) => regex.len().pow(2),
            ("patternProperties", Value::Object(all)) => all.keys().map(|it| it.len().pow(2)).sum(),
            _ => 0,
        };
        own + squared_patterns(value)
    };
    match schema {
        Value::Object(keywords) => keywords.iter().map(of_keyword).sum(),
        Value::Array(items) => items.iter().map(squared_patterns).sum(),
        _ => 0,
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
    fn rules(&self, is_beside_content: bool) -> Result<Vec<String>> {
        let format = self.format;
        if format.leads && is_beside_content && !self.are_required {
            return Err(ApiError::at(
                "tool_choice",
                "is auto, but no marker would tell this model's calls from constrained content",
            ));
        }
        let mut openings = format.openings();
        openings.truncate(if self.are_required { 1 } else { usize::MAX });
        let lexeme = |opening: &str| match (self.are_required || is_beside_content, format.leads) {
            (true, _) => literal(opening),
            (false, false) => format!("FREE {}", literal(opening)),
            // The parser takes any white space in a call.
            (false, true) => {
                let letters = opening
                    .chars()
                    .filter(|it| !it.is_whitespace())
                    .map(|it| format!(r"\s*\x{{{:x}}}", u32::from(it)));
                format!("/{}/", String::from_iter(letters))
            }
        };
        let mut rules =
            Vec::from_iter((0..).zip(&openings).map(|(index, (opening, _))| {
                format!("opening_{index}[lazy]: {}", lexeme(opening))
            }));
        if !format.has_json_arguments() {
            rules.push("calls: opening_0 TEXT".into());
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
        let firsts = (0..)
            .zip(&openings)
            .map(|(index, (_, rest))| format!("opening_{index} {}", any_call(rest)));
        let first = Vec::from_iter(firsts).join(" | ");
        let others = match self.may_be_several {
            true => any_call(&(format.separator.clone() + &format.calls[0])) + "*",
            false => String::new(),
        };
        rules.push(format!(
            "calls: ({first}) {others} {}",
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

//! How each family of models marks its reasoning and its tool calls. docs/serving.md describes the data.

use std::fs::File;
use std::io::{BufReader, Read};
use std::path::Path;
use std::sync::LazyLock;

use serde::Deserialize;
use serde::de::DeserializeOwned;
use shardwright_runtime::{Error, Result};

use super::literal::LiteralFormat;
use super::pattern::{Part, parts};

const MAX_FILE_BYTES: u64 = 1 << 16;

pub static BUILT_IN: LazyLock<BuiltIn> = LazyLock::new(|| {
    serde_json::from_str(include_str!("formats.json")).expect("the tests read it")
});

#[derive(Deserialize)]
pub struct BuiltIn {
    pub reasoning: Vec<Entry<ReasoningFormat>>,
    pub tool_calls: Vec<Entry<ToolCallFormat>>,
}

#[derive(Deserialize)]
pub struct Entry<F> {
    /// As vLLM calls it.
    names: Vec<String>,
    /// A chat template of this family has each of these.
    when: Vec<String>,
    #[serde(flatten)]
    pub format: F,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ReasoningFormat {
    pub start: String,
    pub end: String,
    /// For a model that writes channels: what comes between the reasoning and anything else, and before content.
    #[serde(default)]
    pub after: String,
    #[serde(default)]
    pub before_content: String,
    /// Further markers that are no part of an answer.
    #[serde(default)]
    pub dropped: Vec<String>,
    /// The key under which the template wants an earlier message's reasoning, if it is an unusual one.
    pub key: Option<String>,
}

impl ReasoningFormat {
    /// What is left out of an answer.
    pub fn headers(&self) -> impl Iterator<Item = &String> + Clone {
        [&self.after, &self.before_content]
            .into_iter()
            .chain(&self.dropped)
            .filter(|it| !it.is_empty())
    }
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct ToolCallFormat {
    pub start: String,
    /// The ways to write one call. A grammar asks for the first.
    pub calls: Vec<String>,
    /// What commits a model to a call, if that is not just the first word.
    openings: Vec<String>,
    pub separator: String,
    pub end: String,
    /// Whether calls count only at the start of an answer, since no marker tells them from other JSON.
    pub leads: bool,
    /// For arguments that are no JSON: what comes before a key, between it and its value, and after that.
    pub parameter: Option<[String; 3]>,
    /// One of these may stand before such a value.
    pub before_value: Vec<String>,
    pub value_on_own_lines: bool,
    pub literal: Option<LiteralFormat>,
    id: Option<String>,
}

pub trait Format: Clone + DeserializeOwned {
    const KIND: &str;

    fn check(&self) -> Result<(), &'static str>;
}

impl Format for ReasoningFormat {
    const KIND: &str = "reasoning parser";

    fn check(&self) -> Result<(), &'static str> {
        match [&self.start, &self.end]
            .into_iter()
            .chain(self.headers())
            .all(|it| is_marker(it))
        {
            true => Ok(()),
            false => {
                Err("`start`, `end` and any other marker need text, with no white space around it")
            }
        }
    }
}

impl Format for ToolCallFormat {
    const KIND: &str = "tool call parser";

    fn check(&self) -> Result<(), &'static str> {
        let count = |text: &str, part| parts(text).into_iter().filter(|it| *it == part).count();
        let ends_words = |call: &String| {
            let parts = parts(call);
            let is_ended =
                |at: usize| matches!(parts.get(at + 1), Some(Part::Char(_) | Part::Arguments));
            (0..parts.len()).all(|at| !matches!(parts[at], Part::Name | Part::Id) || is_ended(at))
        };
        if self
            .calls
            .first()
            .is_none_or(|call| count(call, Part::Arguments) != 1)
        {
            Err("the first of `calls` needs `$arguments`")
        } else if self
            .calls
            .iter()
            .any(|call| count(call, Part::Name) != 1 || count(call, Part::Arguments) > 1)
        {
            Err("each of `calls` needs one `$name`, and at most one `$arguments`")
        } else if !self.calls.iter().all(ends_words) {
            Err("text must follow `$name` and `$id`")
        } else if [&self.start, &self.separator, &self.end]
            .iter()
            .any(|it| it.contains('$'))
        {
            Err("only `calls` and `id` may hold a `$`")
        } else if self.openings().len() < self.openings.len().max(1) {
            Err(
                "`start`, or else the first of `calls`, must begin with a marker, and each of `openings` must begin a call",
            )
        } else if !self.argument_markers().all(|it| is_marker(it)) {
            Err(
                "each part of `parameter`, `before_value` and `quotes` needs text, with no white space around it",
            )
        } else {
            Ok(())
        }
    }
}

fn is_marker(text: &str) -> bool {
    !text.is_empty() && text.trim() == text
}

impl ToolCallFormat {
    /// What a grammar asks of a model that has no JSON format of its own.
    pub fn plain() -> Self {
        Self {
            start: "[".into(),
            calls: vec![r#"{"name": "$name", "arguments": $arguments}"#.into()],
            separator: ", ".into(),
            end: "]".into(),
            leads: true,
            ..Self::default()
        }
    }

    /// Each text with which a model commits itself to a call, and the rest of the first spelling that starts so.
    pub fn openings(&self) -> Vec<(String, String)> {
        let spellings = Vec::from_iter(self.calls.iter().map(|call| self.start.clone() + call));
        let first = if self.start.is_empty() {
            &self.calls[0]
        } else {
            &self.start
        };
        let word = first
            .split(|it: char| it.is_whitespace() || it == '$')
            .take(1);
        let given = self.openings.iter().map(String::as_str);
        let split = |opening: &str| {
            let rest = spellings.iter().find_map(|it| it.strip_prefix(opening))?;
            let is_whole =
                !opening.is_empty() && !opening.contains('$') && rest.contains("$arguments");
            is_whole.then(|| (opening.to_owned(), rest.to_owned()))
        };
        given
            .chain(word.filter(|_| self.openings.is_empty()))
            .filter_map(split)
            .collect()
    }

    pub fn texts(&self) -> impl Iterator<Item = &String> {
        let around = [&self.start, &self.separator, &self.end];
        self.calls
            .iter()
            .chain(around)
            .chain(self.argument_markers())
    }

    fn argument_markers(&self) -> impl Iterator<Item = &String> {
        let quotes = self.literal.iter().flat_map(|literal| &literal.quotes);
        self.parameter
            .iter()
            .flatten()
            .chain(&self.before_value)
            .chain(quotes)
    }

    /// Only then can a grammar hold the arguments to a schema.
    pub fn has_json_arguments(&self) -> bool {
        self.parameter.is_none() && self.literal.is_none()
    }

    /// Some templates take only ids of their own form. `index` counts the calls of the whole conversation.
    pub fn id(&self, name: &str, index: usize) -> String {
        let random = || String::from_iter((0..9).map(|_| fastrand::alphanumeric()));
        match &self.id {
            Some(form) => form
                .replace("$random", &random())
                .replace("$index", &index.to_string())
                .replace("$name", name),
            None => format!("call_{}{}", random(), random()),
        }
    }
}

/// The format that was asked for by its name or its file, or else the one that the template shows.
pub fn choose<F: Format>(
    entries: &[Entry<F>],
    asked: Option<&str>,
    template: &str,
) -> Result<Option<F>> {
    let fits = |entry: &&Entry<F>| entry.when.iter().all(|text| template.contains(text));
    let entry = match asked {
        None => entries.iter().find(fits),
        Some("none") => None,
        Some(file) if file.ends_with(".json") => return read(Path::new(file)).map(Some),
        Some(name) => {
            let mut named = entries
                .iter()
                .filter(|entry| entry.names.iter().any(|it| it == name));
            Some(
                named
                    .clone()
                    .find(fits)
                    .or(named.next())
                    .ok_or_else(|| unknown(entries, name))?,
            )
        }
    };
    Ok(entry.map(|entry| entry.format.clone()))
}

fn unknown<F: Format>(entries: &[Entry<F>], name: &str) -> Error {
    let mut names = Vec::from_iter(entries.iter().flat_map(|entry| entry.names.clone()));
    names.dedup();
    Error::Request(format!(
        "there is no {} {name:?}; give a .json file, none, or one of {}",
        F::KIND,
        names.join(", ")
    ))
}

fn read<F: Format>(path: &Path) -> Result<F> {
    let refuse = |cause: String| Error::File {
        path: path.into(),
        cause,
    };
    let mut text = String::new();
    let file = File::open(path).map(|file| BufReader::new(file).take(MAX_FILE_BYTES));
    file.and_then(|mut file| file.read_to_string(&mut text))
        .map_err(|cause| refuse(cause.to_string()))?;
    let format: F = serde_json::from_str(text.trim_start_matches('\u{feff}'))
        .map_err(|cause| refuse(cause.to_string()))?;
    format.check().map_err(|cause| refuse(cause.into()))?;
    Ok(format)
}

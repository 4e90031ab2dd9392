//! Finds a checkpoint's chat template, and what the template may refer to.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use minijinja::{Value, context};

use crate::checkpoint::{is_present, read_text};
use crate::{ConfigFile, Error, Result};

pub(super) const TOKENIZER_CONFIG: &str = "tokenizer_config.json";

const SPECIAL_TOKENS: [&str; 7] = [
    "bos_token",
    "eos_token",
    "unk_token",
    "sep_token",
    "pad_token",
    "cls_token",
    "mask_token",
];

/// One turn of a conversation.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Message {
    /// Usually `system`, `user` or `assistant`.
    pub role: String,
    pub content: String,
}

impl Message {
    /// A turn of the user's.
    pub fn user(text: impl Into<String>) -> Self {
        Self {
            role: "user".into(),
            content: text.into(),
        }
    }
}

pub(super) struct ChatTemplate {
    path: PathBuf,
    /// Compiled on use, so that a faulty template does not stop plain prompts.
    source: String,
    special_tokens: BTreeMap<&'static str, String>,
}

impl ChatTemplate {
    pub fn find(folder: &Path) -> Result<Option<Self>> {
        let open = |name| ConfigFile::open_if_present(&folder.join(name));
        let config = open(TOKENIZER_CONFIG)?;
        let Some((path, source)) = find_source(folder, config.as_ref())? else {
            return Ok(None);
        };
        let mut special_tokens = BTreeMap::new();
        for file in open("special_tokens_map.json")?.iter().chain(&config) {
            for key in SPECIAL_TOKENS {
                special_tokens.extend(special_token(file, key)?.map(|token| (key, token)));
            }
        }
        Ok(Some(Self {
            path,
            source,
            special_tokens,
        }))
    }

    /// The conversation, followed by the opening of the assistant's turn.
    pub fn render(&self, messages: &[Message]) -> Result<String> {
        if messages.is_empty() {
            return Err(Error::Request("a chat needs at least one message".into()));
        }
        let messages = messages.iter().map(|Message { role, content }| {
            Value::from_pairs([("role", role.as_str()), ("content", content.as_str())])
        });
        let variables = context! {
            messages => Vec::from_iter(messages),
            add_generation_prompt => true,
            tools => (),
            documents => (),
            ..Value::from_pairs(self.special_tokens.clone())
        };
        match super::jinja::render(&self.source, variables) {
            Ok(text) if text.is_empty() => {
                Err(Error::file(&self.path, "the template gives no text"))
            }
            rendered => rendered.map_err(|cause| Error::file(&self.path, cause)),
        }
    }
}

/// Looks where transformers does, in its order.
fn find_source(folder: &Path, config: Option<&ConfigFile>) -> Result<Option<(PathBuf, String)>> {
    let path = folder.join("chat_template.jinja");
    if is_present(&path) {
        return read_text(&path).map(|source| Some((path, source)));
    }
    let separate = ConfigFile::open_if_present(&folder.join("chat_template.json"))?;
    let key = "chat_template";
    for file in config.into_iter().chain(&separate) {
        let Some(entry) = file.json(key) else {
            continue;
        };
        let mut named = entry.as_array().into_iter().flatten();
        let default = named.find(|template| template["name"] == "default");
        let source = default.map_or(entry, |template| &template["template"]);
        let wanted = "a string, or a list with a template named \"default\"";
        let source = source.as_str().ok_or_else(|| file.mismatch(key, wanted))?;
        return Ok(Some((file.path().to_owned(), source.to_owned())));
    }
    Ok(None)
}

fn special_token(file: &ConfigFile, key: &str) -> Result<Option<String>> {
    let Some(entry) = file.json(key) else {
        return Ok(None);
    };
    match entry.get("content").unwrap_or(entry).as_str() {
        Some(token) => Ok(Some(token.to_owned())),
        None => Err(file.mismatch(key, "a string, or an object with a `content`")),
    }
}

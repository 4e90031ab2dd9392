//! Finds a checkpoint's chat template, and what the template may refer to.

use std::path::{Path, PathBuf};

use minijinja::Value;
use minijinja::value::Serde;
use serde_json::json;

use super::special::SpecialTokens;
use crate::checkpoint::{ConfigFile, JINJA_TEMPLATE, JSON_TEMPLATE, is_present, read_text};
use crate::core::{Error, Result};

/// What a chat template sees beside the messages and the special tokens, by name.
pub type TemplateVariables = serde_json::Map<String, serde_json::Value>;

/// One turn of a conversation.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Message {
    /// Usually `system`, `user` or `assistant`.
    pub role: String,
    pub content: String,
}

impl Message {
    /// The instructions that open a conversation.
    pub fn system(text: impl Into<String>) -> Self {
        Self {
            role: "system".into(),
            content: text.into(),
        }
    }

    /// A turn of the user's.
    pub fn user(text: impl Into<String>) -> Self {
        Self {
            role: "user".into(),
            content: text.into(),
        }
    }

    /// An earlier reply of the model's.
    pub fn assistant(text: impl Into<String>) -> Self {
        Self {
            role: "assistant".into(),
            content: text.into(),
        }
    }
}

pub(super) struct ChatTemplate {
    path: PathBuf,
    /// Compiled on use, so that a faulty template does not stop plain prompts.
    source: String,
}

impl ChatTemplate {
    pub fn find(folder: &Path, settings: &ConfigFile) -> Result<Option<Self>> {
        Ok(find_source(folder, settings)?.map(|(path, source)| Self { path, source }))
    }

    /// The conversation, followed by the opening of the assistant's turn.
    pub fn render(
        &self,
        messages: &[Message],
        special: &SpecialTokens,
        given: &TemplateVariables,
    ) -> Result<String> {
        if messages.is_empty() {
            return Err(Error::Request("a chat needs at least one message".into()));
        }
        if given.contains_key("messages") {
            return Err(Error::Request(
                "a template's variables cannot replace `messages`".into(),
            ));
        }
        let messages = (messages.iter())
            .map(|Message { role, content }| json!({"role": role, "content": content}));
        let usual = [
            ("messages", messages.collect()),
            ("add_generation_prompt", json!(true)),
            ("tools", json!(null)),
            ("documents", json!(null)),
        ];
        let tokens = special.named().map(|(name, token)| (name, json!(token)));
        let own = tokens
            .chain(usual)
            .map(|(name, value)| (name.to_owned(), value));
        let variables = Value::from(Serde(TemplateVariables::from_iter(
            own.chain(given.clone()),
        )));
        match super::jinja::render(&self.source, variables) {
            Ok(text) if text.is_empty() => {
                Err(Error::file(&self.path, "the template gives no text"))
            }
            rendered => rendered.map_err(|cause| Error::file(&self.path, cause)),
        }
    }
}

/// Looks where transformers does, in its order.
fn find_source(folder: &Path, settings: &ConfigFile) -> Result<Option<(PathBuf, String)>> {
    let path = folder.join(JINJA_TEMPLATE);
    if is_present(&path) {
        return read_text(&path).map(|source| Some((path, source)));
    }
    let separate = ConfigFile::open_if_present(&folder.join(JSON_TEMPLATE))?;
    let key = "chat_template";
    for file in [settings].into_iter().chain(&separate) {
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

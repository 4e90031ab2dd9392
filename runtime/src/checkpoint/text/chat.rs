//! Finds a checkpoint's chat template, and what the template may refer to.

use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use minijinja::Value;
use minijinja::value::Serde;
use serde_json::json;

use super::jinja::Template;
use super::special::SpecialTokens;
use crate::checkpoint::{
    ConfigFile, JINJA_TEMPLATE, JSON_TEMPLATE, TOOL_TEMPLATE, is_present, read_text,
};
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

    pub(crate) fn to_json(&self) -> serde_json::Value {
        json!({"role": self.role, "content": self.content})
    }

    /// An earlier reply of the model's.
    pub fn assistant(text: impl Into<String>) -> Self {
        Self {
            role: "assistant".into(),
            content: text.into(),
        }
    }
}

pub(super) struct ChatTemplates {
    default: ChatTemplate,
    tool_use: Option<ChatTemplate>,
}

pub(super) struct ChatTemplate {
    path: PathBuf,
    pub source: String,
    /// On first use, so that a faulty template does not stop plain prompts.
    compiled: OnceLock<Result<Template, String>>,
}

impl ChatTemplates {
    /// Looks where transformers does, in its order.
    pub fn find(folder: &Path, settings: &ConfigFile) -> Result<Option<Self>> {
        let [path, for_tools] = [JINJA_TEMPLATE, TOOL_TEMPLATE].map(|name| folder.join(name));
        if is_present(&path) {
            let tool_use = is_present(&for_tools)
                .then(|| Self::read(&for_tools))
                .transpose()?;
            return Ok(Some(Self {
                tool_use: tool_use.map(|it| it.default),
                ..Self::read(&path)?
            }));
        }
        let separate = ConfigFile::open_if_present(&folder.join(JSON_TEMPLATE))?;
        let key = "chat_template";
        for file in [settings].into_iter().chain(&separate) {
            let Some(entry) = file.json(key) else {
                continue;
            };
            let named = |name: &str| {
                entry.as_array()?.iter().find(|it| it["name"] == name)?["template"].as_str()
            };
            let wanted = "a string, or a list with a template named \"default\"";
            let default = named("default")
                .or(entry.as_str())
                .ok_or_else(|| file.mismatch(key, wanted))?;
            let template = |source: &str| ChatTemplate::new(file.path(), source.into());
            return Ok(Some(Self {
                default: template(default),
                tool_use: named("tool_use").map(template),
            }));
        }
        Ok(None)
    }

    pub fn read(path: &Path) -> Result<Self> {
        Ok(Self {
            default: ChatTemplate::new(path, read_text(path)?),
            tool_use: None,
        })
    }

    pub fn get(&self, has_tools: bool) -> &ChatTemplate {
        self.tool_use
            .as_ref()
            .filter(|_| has_tools)
            .unwrap_or(&self.default)
    }
}

impl ChatTemplate {
    fn new(path: &Path, source: String) -> Self {
        Self {
            path: path.to_owned(),
            source,
            compiled: OnceLock::new(),
        }
    }

    /// The conversation, followed by the opening of the assistant's turn.
    pub fn render(
        &self,
        messages: &[serde_json::Value],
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
        let usual = [
            ("messages", json!(messages)),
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
        let compile = || Template::new(&self.source).map_err(|cause| cause.to_string());
        let template = self.compiled.get_or_init(compile).as_ref();
        match template
            .map_err(|cause| Error::file(&self.path, cause))?
            .render(variables)
        {
            Ok(text) if text.is_empty() => {
                Err(Error::file(&self.path, "the template gives no text"))
            }
            rendered => rendered.map_err(|cause| Error::file(&self.path, cause)),
        }
    }
}

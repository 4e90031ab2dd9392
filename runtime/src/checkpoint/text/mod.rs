//! Text to tokens and back, as transformers' `AutoTokenizer` has it.

mod bytes;
mod chat;
mod class;
mod jinja;
mod special;
mod stream;
#[cfg(test)]
mod tests;

use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde_json::{Value, json};
use tokenizers::ModelWrapper;

use self::chat::ChatTemplates;
use self::class::Class;
use self::special::SpecialTokens;
use crate::checkpoint::{
    Checkpoint, ConfigFile, TOKENIZER, TOKENIZER_CONFIG, is_present, read_text,
};
use crate::core::{Error, Result};

pub use self::chat::{Message, TemplateVariables};
pub use self::stream::TextStream;

/// A checkpoint's tokenizer and chat template. Clones share them.
#[derive(Clone)]
pub struct Tokenizer(Arc<Parts>, Option<Arc<ChatTemplates>>);

struct Parts {
    path: PathBuf,
    settings: ConfigFile,
    class: Class,
    codec: tokenizers::Tokenizer,
    special: SpecialTokens,
}

impl fmt::Debug for Tokenizer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Tokenizer").field(&self.0.path).finish()
    }
}

impl Tokenizer {
    /// Reads the tokenizer that lies in the checkpoint's folder.
    pub fn open(checkpoint: &Checkpoint) -> Result<Self> {
        checkpoint.tokenizer()
    }

    /// `config` is the model's.
    pub(crate) fn read(folder: &Path, config: &ConfigFile) -> Result<Self> {
        let (path, settings) = (folder.join(TOKENIZER), folder.join(TOKENIZER_CONFIG));
        if !is_present(&path) {
            let cause = "missing; text needs this file, and tokenizer.model is not read";
            return Err(Error::file(&path, cause));
        }
        let settings =
            ConfigFile::open_if_present(&settings)?.unwrap_or(ConfigFile::empty(&settings));
        if settings.is_set("fast_tokenizer_files") {
            return Err(settings.error_at("fast_tokenizer_files", "is not implemented"));
        }
        let mut text = read_text(&path)?;
        let class = Class::of(&settings, config, &text)?;
        let special = SpecialTokens::read(&path, &text, &settings, class)?;
        if class != Class::Plain {
            text = class.rebuild(&path, &text, &settings, special.get("unk_token"))?;
        }
        let invalid = |cause| Error::file(&path, cause);
        let mut codec: tokenizers::Tokenizer = text.parse().map_err(invalid)?;
        // These are left over from training, and would silently change a prompt.
        codec.with_padding(None);
        codec.with_truncation(None).map_err(invalid)?;
        codec.set_encode_special_tokens(settings.is_set("split_special_tokens"));
        special.add_to(&mut codec, class).map_err(invalid)?;
        class::mend_splitting(&mut codec, &settings, config)?;
        let chat = ChatTemplates::find(folder, &settings)?;
        let parts = Parts {
            path,
            settings,
            class,
            codec,
            special,
        };
        Ok(Self(Arc::new(parts), chat.map(Arc::new)))
    }

    /// The same tokenizer, with the chat template in this file.
    pub fn with_chat_template(self, path: &Path) -> Result<Self> {
        Ok(Self(self.0, Some(Arc::new(ChatTemplates::read(path)?))))
    }

    /// The source of the chat template. A checkpoint may have another for conversations with tools.
    pub fn chat_template(&self, has_tools: bool) -> Option<&str> {
        Some(&self.1.as_ref()?.get(has_tools).source)
    }

    /// The tokens of plain text, with those that the tokenizer adds, such as BOS.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        let bos = self
            .named("bos_token")
            .filter(|_| self.0.class == Class::CodeLlama);
        Ok(bos.into_iter().chain(self.tokens(text, true)?).collect())
    }

    /// The tokens of text that spells out its own special tokens, as that of a chat template does.
    pub fn encode_without_special_tokens(&self, text: &str) -> Result<Vec<u32>> {
        self.tokens(text, false)
    }

    /// The tokens of a conversation in the model's chat template, up to the assistant's reply.
    pub fn encode_chat(&self, messages: &[Message]) -> Result<Vec<u32>> {
        self.encode_chat_with(messages, &TemplateVariables::new())
    }

    /// Like [`Self::encode_chat`], with further variables for the template, such as `enable_thinking`.
    pub fn encode_chat_with(
        &self,
        messages: &[Message],
        variables: &TemplateVariables,
    ) -> Result<Vec<u32>> {
        let as_json =
            |Message { role, content }: &Message| json!({"role": role, "content": content});
        let messages = Vec::from_iter(messages.iter().map(as_json));
        self.encode_without_special_tokens(&self.render_chat(&messages, variables)?)
    }

    /// The text of a conversation, as transformers' `apply_chat_template` gives it. Messages may hold tool calls
    /// and tool results, and `variables` may set `tools` and `add_generation_prompt`.
    pub fn render_chat(&self, messages: &[Value], variables: &TemplateVariables) -> Result<String> {
        let Parts {
            settings,
            special,
            codec,
            ..
        } = &*self.0;
        let Some(templates) = &self.1 else {
            let cause = "the model has no chat template, so give it a plain prompt";
            return Err(Error::file(settings.path(), cause));
        };
        let key = "sanitize_control_tokens";
        let mut added = codec.get_added_vocabulary().get_vocab().keys();
        let contents = messages
            .iter()
            .filter_map(|message| message["content"].as_str());
        if settings.is_set(key)
            && let Some(token) = added.find(|token| contents.clone().any(|it| it.contains(*token)))
        {
            let complaint = format!("is not implemented, so a message cannot hold {token:?}");
            return Err(settings.error_at(key, &complaint));
        }
        let has_tools = variables.get("tools").is_some_and(|tools| !tools.is_null());
        templates
            .get(has_tools)
            .render(messages, special, variables)
    }

    /// Starts to decode what follows `prompt`.
    pub fn stream(&self, prompt: &[u32]) -> TextStream {
        TextStream::new(self.clone(), prompt)
    }

    pub(crate) fn eos_token(&self) -> Option<u32> {
        self.named("eos_token")
    }

    fn named(&self, name: &str) -> Option<u32> {
        self.0.codec.token_to_id(self.0.special.get(name)?)
    }

    fn tokens(&self, text: &str, add_special_tokens: bool) -> Result<Vec<u32>> {
        let gap = self
            .0
            .special
            .get("fill_token")
            .filter(|_| self.0.class == Class::CodeLlama);
        if let Some(gap) = gap.filter(|gap| text.contains(gap)) {
            return Err(Error::Request(format!(
                "infilling at {gap} is not implemented"
            )));
        }
        match self.0.codec.encode_fast(text, add_special_tokens) {
            Ok(encoding) => Ok(encoding.get_ids().to_vec()),
            Err(cause) => Err(Error::file(&self.0.path, cause)),
        }
    }

    /// The text of tokens, all at once. An id that the tokenizer lacks has none.
    pub fn decode(&self, tokens: &[u32], skip_special_tokens: bool) -> Result<String> {
        let text = self.0.codec.decode(tokens, skip_special_tokens);
        text.map_err(|cause| Error::file(&self.0.path, cause))
    }

    /// Whether spaces before punctuation are dropped, which transformers refrains from for BPE.
    fn cleans_up_spaces(&self) -> bool {
        let Parts {
            settings, codec, ..
        } = &*self.0;
        settings.is_set("clean_up_tokenization_spaces")
            && (!matches!(codec.get_model(), ModelWrapper::BPE(_))
                || settings.is_set(
                    "clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output",
                ))
    }

    /// False for special tokens, and for the filler ids that round a model's vocabulary up.
    pub fn is_text(&self, token: u32) -> bool {
        let added = self.0.codec.get_added_vocabulary();
        let piece = self.0.codec.id_to_token(token);
        piece.is_some_and(|piece| !added.is_special_token(&piece))
    }
}

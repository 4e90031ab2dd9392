//! Text to tokens and back, as transformers' `AutoTokenizer` has it.

mod bytes;
mod chat;
mod class;
mod jinja;
mod special;
mod steps;
mod stream;
#[cfg(test)]
mod tests;
mod vocabulary;

use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde_json::{Value, json};
use tokenizers::normalizers::{Lowercase, Sequence};
use tokenizers::{ModelWrapper, PostProcessor, TruncationDirection};

use self::chat::ChatTemplates;
use self::class::Class;
use self::special::SpecialTokens;
use crate::checkpoint::{
    Checkpoint, ConfigFile, SETTINGS, TOKENIZER, TOKENIZER_CONFIG, VOCABULARIES,
};
use crate::core::{Error, Result};

pub use self::chat::{Message, TemplateVariables};
pub use self::stream::TextStream;

const MOST_ENCODED_BYTES: usize = 1 << 20;

/// For a text that an encoder cuts to its length, which takes tokenizing all of it.
pub(crate) fn check_text(text: &str) -> Result<()> {
    match text.len() {
        ..=MOST_ENCODED_BYTES => Ok(()),
        bytes => Err(Error::Request(format!(
            "the text has {bytes} bytes, but may have at most {} MiB",
            MOST_ENCODED_BYTES >> 20
        ))),
    }
}

/// A checkpoint's tokenizer and chat template. Clones share them.
#[derive(Clone)]
pub struct Tokenizer(Arc<Parts>, Option<Arc<ChatTemplates>>);

#[derive(Clone)]
struct Parts {
    path: PathBuf,
    settings: ConfigFile,
    class: Class,
    codec: tokenizers::Tokenizer,
    special: SpecialTokens,
    /// The tokens before and after a text that the codec does not add.
    ends: [Option<u32>; 2],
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
        Self::read_as(folder, config, None)
    }

    /// A pipeline names the class itself.
    pub(crate) fn read_as(folder: &Path, config: &ConfigFile, class: Option<&str>) -> Result<Self> {
        let (path, mut text) = vocabulary::read(folder)?;
        let file = folder.join(TOKENIZER_CONFIG);
        let mut settings = ConfigFile::open_if_present(&file)?.unwrap_or(ConfigFile::empty(&file));
        if let Some(class) = class {
            settings = settings.updated(ConfigFile::parse(
                &file,
                &json!({class::KEY: class}).to_string(),
            )?);
        }
        if settings.is_set("fast_tokenizer_files") {
            return Err(settings.error_at("fast_tokenizer_files", "is not implemented"));
        }
        let class = Class::of(&settings, config, &text)?;
        let special = SpecialTokens::read(&path, &text, &settings, class)?;
        let is_whole = path.ends_with(TOKENIZER);
        if class != Class::Plain {
            text = class.rebuild(&path, &text, &settings, special.get("unk_token"))?;
        } else if !is_whole {
            let cause =
                format!("missing, and {TOKENIZER_CONFIG} names no class that does without it");
            return Err(Error::file(&folder.join(TOKENIZER), cause));
        }
        let invalid = |cause| Error::file(&path, cause);
        let mut codec: tokenizers::Tokenizer = text.parse().map_err(invalid)?;
        // These are left over from training, and would silently change a prompt.
        codec.with_padding(None);
        codec.with_truncation(None).map_err(invalid)?;
        codec.set_encode_special_tokens(settings.is_set("split_special_tokens"));
        special.add_to(&mut codec, class).map_err(invalid)?;
        steps::mend_splitting(&mut codec, &settings, config)?;
        let asked = [
            ("add_bos_token", "bos_token"),
            ("add_eos_token", "eos_token"),
        ];
        let asked = asked.map(|(key, name)| (!is_whole && settings.is_set(key)).then_some(name));
        let ends = class
            .ends()
            .filter(|ends| is_whole || ends[1].is_some())
            .unwrap_or(asked);
        let ends = ends.map(|name| codec.token_to_id(special.get(name?)?));
        let chat = ChatTemplates::find(folder, &settings)?;
        let parts = Parts {
            path,
            settings,
            class,
            codec,
            special,
            ends,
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
        self.encode_within(text, usize::MAX)
    }

    /// Like [`Self::encode`], but the text is cut so that there are at most `most` tokens in all.
    pub(crate) fn encode_within(&self, text: &str, most: usize) -> Result<Vec<u32>> {
        let Parts {
            codec,
            ends,
            settings,
            ..
        } = &*self.0;
        let by_codec = codec
            .get_post_processor()
            .map_or(0, |it| it.added_tokens(false));
        let room = most.saturating_sub(by_codec + ends.iter().flatten().count());
        let side = match settings
            .json("truncation_side")
            .is_some_and(|side| side == "left")
        {
            true => TruncationDirection::Left,
            false => TruncationDirection::Right,
        };
        let mut encoding = self.encoding(text)?;
        encoding.truncate(room, 0, side);
        encoding.take_overflowing();
        let encoding = codec
            .post_process(encoding, None, true)
            .map_err(|cause| Error::file(&self.0.path, cause))?;
        Ok(ends[0]
            .iter()
            .chain(encoding.get_ids())
            .chain(&ends[1])
            .copied()
            .collect())
    }

    /// The same, with each text in lower case first.
    pub(crate) fn lower_cased(&self) -> Result<Self> {
        let mut parts = Parts::clone(&self.0);
        let steps = [Lowercase.into()]
            .into_iter()
            .chain(parts.codec.get_normalizer().cloned());
        let normalizer = Some(Sequence::new(steps.collect()));
        parts
            .codec
            .with_normalizer(normalizer)
            .map_err(|cause| Error::file(&self.0.path, cause))?;
        Ok(Self(Arc::new(parts), self.1.clone()))
    }

    /// Each file that it has read, or would have if it were there.
    pub(crate) fn files(&self) -> impl Iterator<Item = PathBuf> {
        SETTINGS
            .into_iter()
            .chain(VOCABULARIES)
            .map(|name| self.0.path.with_file_name(name))
    }

    /// Its `tokenizer_config.json`.
    pub(crate) fn settings(&self) -> &ConfigFile {
        &self.0.settings
    }

    /// The tokens of text that spells out its own special tokens, as that of a chat template does.
    pub fn encode_without_special_tokens(&self, text: &str) -> Result<Vec<u32>> {
        Ok(self.encoding(text)?.get_ids().to_vec())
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
        let messages = Vec::from_iter(messages.iter().map(Message::to_json));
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

    /// By a name such as `eos_token`.
    pub(crate) fn named(&self, name: &str) -> Option<u32> {
        self.0.codec.token_to_id(self.0.special.get(name)?)
    }

    fn encoding(&self, text: &str) -> Result<tokenizers::Encoding> {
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
        self.0
            .codec
            .encode_fast(text, false)
            .map_err(|cause| Error::file(&self.0.path, cause))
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

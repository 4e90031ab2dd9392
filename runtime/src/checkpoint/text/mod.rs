//! Text to tokens and back, as transformers' `AutoTokenizer` has it.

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

use tokenizers::ModelWrapper;

use self::chat::ChatTemplate;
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
pub struct Tokenizer(Arc<Parts>);

struct Parts {
    path: PathBuf,
    settings: ConfigFile,
    class: Class,
    codec: tokenizers::Tokenizer,
    special: SpecialTokens,
    chat: Option<ChatTemplate>,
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
        Ok(Self(Arc::new(Parts {
            chat: ChatTemplate::find(folder, &settings)?,
            path,
            settings,
            class,
            codec,
            special,
        })))
    }

    /// The tokens of plain text, with those that the tokenizer adds, such as BOS.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        let bos = self
            .named("bos_token")
            .filter(|_| self.0.class == Class::CodeLlama);
        Ok(bos.into_iter().chain(self.tokens(text, true)?).collect())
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
        let Parts {
            settings,
            special,
            codec,
            chat,
            ..
        } = &*self.0;
        let Some(template) = chat else {
            let cause = "the model has no chat template, so give it a plain prompt";
            return Err(Error::file(settings.path(), cause));
        };
        let key = "sanitize_control_tokens";
        let mut added = codec.get_added_vocabulary().get_vocab().keys();
        if settings.is_set(key)
            && let Some(token) =
                added.find(|token| messages.iter().any(|it| it.content.contains(*token)))
        {
            let complaint = format!("is not implemented, so a message cannot hold {token:?}");
            return Err(settings.error_at(key, &complaint));
        }
        // The template writes every special token itself.
        self.tokens(&template.render(messages, special, variables)?, false)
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

    fn decode(&self, tokens: &[u32], skip_special_tokens: bool) -> Result<String> {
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
    fn is_text(&self, token: u32) -> bool {
        let added = self.0.codec.get_added_vocabulary();
        let piece = self.0.codec.id_to_token(token);
        piece.is_some_and(|piece| !added.is_special_token(&piece))
    }
}

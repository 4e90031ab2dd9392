//! Text to tokens and back.

mod chat;
mod jinja;
mod stream;
#[cfg(test)]
mod tests;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use chat::ChatTemplate;
pub use chat::Message;
pub use stream::TextStream;

use crate::checkpoint::{is_present, read_text};
use crate::{Checkpoint, Error, Result};

/// A checkpoint's `tokenizer.json` and chat template. Clones share them.
#[derive(Clone)]
pub struct Tokenizer(Arc<Parts>);

struct Parts {
    path: PathBuf,
    codec: tokenizers::Tokenizer,
    chat: Option<ChatTemplate>,
}

impl Tokenizer {
    /// Reads the tokenizer that lies in the checkpoint's folder.
    pub fn open(checkpoint: &Checkpoint) -> Result<Self> {
        Self::open_folder(checkpoint.folder())
    }

    fn open_folder(folder: &Path) -> Result<Self> {
        let path = folder.join("tokenizer.json");
        if !is_present(&path) {
            let cause = "missing; text needs this file, and tokenizer.model is not read";
            return Err(Error::file(&path, cause));
        }
        let invalid = |cause| Error::file(&path, cause);
        let mut codec: tokenizers::Tokenizer = read_text(&path)?.parse().map_err(invalid)?;
        // These are left over from training, and would silently change a prompt.
        codec.with_padding(None);
        codec.with_truncation(None).map_err(invalid)?;
        let chat = ChatTemplate::find(folder)?;
        Ok(Self(Arc::new(Parts { path, codec, chat })))
    }

    /// The tokens of plain text, with those that the tokenizer adds, such as BOS.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        self.tokens(text, true)
    }

    /// The tokens of a conversation in the model's chat template, up to the assistant's reply.
    pub fn encode_chat(&self, messages: &[Message]) -> Result<Vec<u32>> {
        let Some(template) = &self.0.chat else {
            let cause = "the model has no chat template, so give it a plain prompt";
            let path = self.0.path.with_file_name(chat::TOKENIZER_CONFIG);
            return Err(Error::file(&path, cause));
        };
        // The template writes every special token itself.
        self.tokens(&template.render(messages)?, false)
    }

    /// Starts to decode what follows `prompt`.
    pub fn stream(&self, prompt: &[u32]) -> TextStream {
        TextStream::new(self.clone(), prompt)
    }

    fn tokens(&self, text: &str, add_special_tokens: bool) -> Result<Vec<u32>> {
        match self.0.codec.encode_fast(text, add_special_tokens) {
            Ok(encoding) => Ok(encoding.get_ids().to_vec()),
            Err(cause) => Err(Error::file(&self.0.path, cause)),
        }
    }

    fn decode(&self, tokens: &[u32]) -> Result<String> {
        let text = self.0.codec.decode(tokens, true);
        text.map_err(|cause| Error::file(&self.0.path, cause))
    }

    /// False for special tokens, and for the filler ids that round a model's vocabulary up.
    fn is_text(&self, token: u32) -> bool {
        let added = self.0.codec.get_added_vocabulary();
        let piece = self.0.codec.id_to_token(token);
        piece.is_some_and(|piece| !added.is_special_token(&piece))
    }
}

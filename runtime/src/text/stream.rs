//! Decoding one token at a time.

use super::Tokenizer;
use crate::Result;

/// Turns tokens into text as they come. Special tokens print nothing.
pub struct TextStream {
    tokenizer: Tokenizer,
    /// Tokens already shown, then those held back. A token's text depends on what precedes it:
    /// SentencePiece drops the space before the first word.
    window: Vec<u32>,
    shown: usize,
}

impl TextStream {
    pub(super) fn new(tokenizer: Tokenizer, prompt: &[u32]) -> Self {
        let mut window = prompt.to_vec();
        window.retain(|&token| tokenizer.is_text(token));
        Self {
            tokenizer,
            shown: window.len(),
            window,
        }
    }

    /// The text that `token` completes, which is empty in the middle of a character.
    pub fn push(&mut self, token: u32) -> Result<String> {
        if !self.tokenizer.is_text(token) {
            return Ok(String::new());
        }
        self.window.push(token);
        let text = self.held_back()?;
        if text.ends_with(char::REPLACEMENT_CHARACTER) {
            return Ok(String::new());
        }
        self.window.drain(..self.shown);
        self.shown = self.window.len();
        Ok(text)
    }

    /// The text still held back. A character that was cut short becomes U+FFFD.
    pub fn finish(self) -> Result<String> {
        self.held_back()
    }

    fn held_back(&self) -> Result<String> {
        let (shown, held) = self.window.split_at(self.shown);
        let before = self.tokenizer.decode(shown)?;
        match self.tokenizer.decode(&self.window)?.strip_prefix(&before) {
            Some(text) => Ok(text.to_owned()),
            // One incomplete character spoils a whole run of byte tokens, the shown ones too.
            None => self.tokenizer.decode(held),
        }
    }
}

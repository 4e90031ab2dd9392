//! Decoding one token at a time, up to any stop string.

use super::Tokenizer;
use crate::core::Result;

/// What `clean_up_tokenization_spaces` takes the spaces out of, in this order.
const SPACED: [&str; 10] = [
    " .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're",
];

/// Tokens of a prompt that decoding starts from. A character has at most four.
const MOST_CONTEXT: usize = 8;

/// Turns tokens into text as they come. Special tokens print nothing.
pub struct TextStream {
    tokenizer: Tokenizer,
    /// Tokens already decoded, then those of an unfinished character. A token's text depends on what
    /// precedes it: SentencePiece drops the space before the first word.
    window: Vec<u32>,
    decoded: usize,
    /// Text that may turn out to start a stop string, or to lose a space.
    held: String,
    stops_before: Vec<String>,
    stops_after: Vec<String>,
    /// Since the start of the prompt, special ones too.
    tokens: Vec<u32>,
    /// The special tokens that print their names.
    shown: Vec<u32>,
    stop: Option<String>,
}

impl TextStream {
    pub(super) fn new(tokenizer: Tokenizer, prompt: &[u32]) -> Self {
        // Decoding goes on from the last whole character.
        let mut window = Vec::new();
        for &token in prompt
            .iter()
            .rev()
            .filter(|&&token| tokenizer.is_text(token))
            .take(MOST_CONTEXT)
        {
            window.insert(0, token);
            let is_whole = |text: String| !text.starts_with(char::REPLACEMENT_CHARACTER);
            if tokenizer.decode(&window, true).is_ok_and(is_whole) {
                break;
            }
        }
        Self {
            tokenizer,
            decoded: window.len(),
            window,
            held: String::new(),
            stops_before: Vec::new(),
            stops_after: Vec::new(),
            tokens: prompt.to_vec(),
            shown: Vec::new(),
            stop: None,
        }
    }

    /// Ends the text just before the first of these, or at a special token that is one of them.
    pub fn stop_before(mut self, strings: impl IntoIterator<Item = String>) -> Self {
        self.stops_before
            .extend(strings.into_iter().filter(|it| !it.is_empty()));
        self
    }

    /// Ends the text after the token that completes one of these, as transformers' `stop_strings` do.
    pub fn stop_after(mut self, strings: impl IntoIterator<Item = String>) -> Self {
        self.stops_after
            .extend(strings.into_iter().filter(|it| !it.is_empty()));
        self
    }

    /// Has these special tokens print their names, as a parser of tool calls needs.
    pub fn show(mut self, special_tokens: impl IntoIterator<Item = u32>) -> Self {
        self.shown.extend(special_tokens);
        self
    }

    /// The stop string that has come.
    pub fn stop_string(&self) -> Option<&str> {
        self.stop.as_deref()
    }

    /// Whether a stop string has come. Later tokens print nothing, so cancel the sequence.
    pub fn has_stopped(&self) -> bool {
        self.stop.is_some()
    }

    /// The text that `token` settles. That is none in the middle of a character, or of what may be a
    /// stop string.
    pub fn push(&mut self, token: u32) -> Result<String> {
        if self.has_stopped() {
            return Ok(String::new());
        }
        self.tokens.push(token);
        if self.tokenizer.is_text(token) || self.shown.contains(&token) {
            self.window.push(token);
            let text = self.undecoded()?;
            if !text.ends_with(char::REPLACEMENT_CHARACTER) {
                self.window.drain(..self.decoded);
                self.decoded = self.window.len();
                self.held += &text;
            }
        } else if let Some(piece) = self.tokenizer.0.codec.id_to_token(token) {
            self.stop = self.stops_before.contains(&piece).then_some(piece);
        }
        self.stop = self.stop.take().or(self.completed_stop()?);
        Ok(self.release(false))
    }

    /// The text still held back. A character that was cut short becomes U+FFFD.
    pub fn finish(mut self) -> Result<String> {
        let rest = self.undecoded()?;
        self.held += &rest;
        Ok(self.release(true))
    }

    fn undecoded(&self) -> Result<String> {
        let (decoded, rest) = self.window.split_at(self.decoded);
        let before = self.tokenizer.decode(decoded, false)?;
        match self
            .tokenizer
            .decode(&self.window, false)?
            .strip_prefix(&before)
        {
            Some(text) => Ok(text.to_owned()),
            // One incomplete character spoils a whole run of byte tokens, the decoded ones too.
            None => self.tokenizer.decode(rest, false),
        }
    }

    /// The one of `stops_after` that the last token has completed.
    fn completed_stop(&self) -> Result<Option<String>> {
        let Some(longest) = self.stops_after.iter().map(String::len).max() else {
            return Ok(None);
        };
        // Each token has at least a byte, and the first may lose its space.
        let last = &self.tokens[self.tokens.len().saturating_sub(longest + 1)..];
        let before = self.tokenizer.decode(&last[..last.len() - 1], false)?;
        let now = self.tokenizer.decode(last, false)?;
        let old = before
            .bytes()
            .zip(now.bytes())
            .take_while(|(a, b)| a == b)
            .count();
        let is_new = |stop: &&String| now.rfind(*stop).is_some_and(|at| at + stop.len() > old);
        Ok(self.stops_after.iter().find(is_new).cloned())
    }

    fn release(&mut self, is_last: bool) -> String {
        let spaced = match self.tokenizer.cleans_up_spaces() {
            true => &SPACED[..],
            false => &[],
        };
        for pattern in spaced {
            self.held = self.held.replace(pattern, pattern.trim());
        }
        // The one that is complete first counts, so that it does not matter where tokens end.
        let found = |stop: &String| self.held.find(stop).map(|at| (at + stop.len(), at));
        if let Some((end, at)) = self.stops_before.iter().filter_map(found).min() {
            self.stop = Some(self.held[at..end].into());
            self.held.truncate(at);
            self.window.truncate(self.decoded);
        }
        let patterns = self
            .stops_before
            .iter()
            .map(String::as_str)
            .chain(spaced.iter().copied());
        let may_begin = |&at: &usize| patterns.clone().any(|it| it.starts_with(&self.held[at..]));
        let mut starts = self.held.char_indices().map(|(at, _)| at);
        let kept = starts
            .find(may_begin)
            .filter(|_| !is_last && !self.has_stopped());
        self.held.drain(..kept.unwrap_or(self.held.len())).collect()
    }
}

//! Tells a model's reasoning from the answer that follows. The line breaks around the markers belong to neither.

use std::mem;

use super::formats::ReasoningFormat;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Reasoning {
    MayStart,
    Started,
    Ended,
}

#[derive(Clone)]
pub struct ReasoningParser {
    pub format: ReasoningFormat,
    pub state: Reasoning,
    held: String,
    follows_marker: bool,
}

impl ReasoningParser {
    /// A template may start the reasoning itself, or end it at once.
    pub fn new(format: &ReasoningFormat, prompt: &str) -> Self {
        let state = match prompt.trim_end() {
            prompt if prompt.ends_with(&format.end) => Reasoning::Ended,
            prompt if prompt.ends_with(&format.start) => Reasoning::Started,
            _ => Reasoning::MayStart,
        };
        Self {
            format: format.clone(),
            state,
            held: String::new(),
            follows_marker: state == Reasoning::Started,
        }
    }

    /// For an answer that goes on from a message, which may have left its reasoning open.
    pub fn continuing(mut self, message: &str) -> Self {
        if message.rfind(&self.format.start) > message.rfind(&self.format.end) {
            self.state = Reasoning::Started;
        }
        self
    }

    /// Adds to `reasoning`, and returns what belongs to the answer.
    pub fn push(&mut self, text: &str, is_last: bool, reasoning: &mut String) -> String {
        self.held += text;
        let mut answer = String::new();
        loop {
            let unread = self.held.len();
            answer += &self.advance(is_last, reasoning);
            if self.state != Reasoning::Started || self.held.len() == unread {
                return answer;
            }
        }
    }

    fn advance(&mut self, is_last: bool, reasoning: &mut String) -> String {
        if self.state == Reasoning::MayStart {
            let text = self.held.trim_start();
            match text.strip_prefix(&self.format.start) {
                Some(rest) => self.enter(Reasoning::Started, rest.into()),
                None if self.format.start.starts_with(text) && !is_last => return String::new(),
                None => self.state = Reasoning::Ended,
            }
        }
        self.drop_line_breaks();
        if self.state == Reasoning::Started {
            let Some((before, rest)) = self.held.split_once(&self.format.end) else {
                let settled = if is_last {
                    self.held.len()
                } else {
                    self.settled()
                };
                reasoning.extend(self.held.drain(..settled));
                return String::new();
            };
            *reasoning += before.trim_end_matches('\n');
            self.enter(Reasoning::Ended, rest.into());
            self.drop_line_breaks();
        }
        self.without_headers(is_last)
    }

    /// Takes what is settled of the answer. In a format with channels, the reasoning may start again.
    fn without_headers(&mut self, is_last: bool) -> String {
        if self.format.headers().next().is_none() {
            return mem::take(&mut self.held);
        }
        let (held, format) = (mem::take(&mut self.held), &self.format);
        let (mut answer, mut rest) = (String::new(), &*held);
        while let Some(letter) = rest.chars().next() {
            if let Some(thought) = rest.strip_prefix(&format.start) {
                self.enter(Reasoning::Started, thought.into());
                return answer;
            } else if let Some(after) = format
                .headers()
                .find_map(|header| rest.strip_prefix(header))
            {
                rest = after;
            } else if !is_last
                && format
                    .headers()
                    .chain([&format.start])
                    .any(|marker| marker.starts_with(rest))
            {
                break;
            } else {
                answer.push(letter);
                rest = &rest[letter.len_utf8()..];
            }
        }
        self.held = rest.into();
        answer
    }

    fn enter(&mut self, state: Reasoning, rest: String) {
        (self.state, self.held, self.follows_marker) = (state, rest, true);
    }

    fn drop_line_breaks(&mut self) {
        if self.follows_marker {
            self.held = self.held.trim_start_matches('\n').into();
            self.follows_marker = self.held.is_empty();
        }
    }

    /// The bytes that are reasoning, whatever follows.
    fn settled(&self) -> usize {
        let mut starts = self.held.char_indices().map(|(at, _)| at);
        let marker = starts.find(|&at| self.format.end.starts_with(&self.held[at..]));
        self.held[..marker.unwrap_or(self.held.len())]
            .trim_end_matches('\n')
            .len()
    }
}

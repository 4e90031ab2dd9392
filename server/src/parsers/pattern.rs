//! Matches the pattern of one tool call, a character at a time. White space may stand anywhere in it.

use std::mem;
use std::sync::Arc;

use super::arguments::{Arguments, Scan};

pub const MAX_NAME_BYTES: usize = 256;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Part {
    Char(char),
    Name,
    /// One that the model makes up. It is dropped.
    Id,
    Arguments,
}

pub fn parts(mut pattern: &str) -> Vec<Part> {
    let placeholders = [
        ("$name", Part::Name),
        ("$id", Part::Id),
        ("$arguments", Part::Arguments),
    ];
    let mut parts = Vec::new();
    while let Some(first) = pattern.chars().next() {
        let found = placeholders
            .iter()
            .find(|(text, _)| pattern.starts_with(text));
        parts.push(found.map_or(Part::Char(first), |it| it.1));
        pattern = &pattern[found.map_or(first.len_utf8(), |it| it.0.len())..];
    }
    parts
}

/// Whether a tool's name may have it.
pub fn is_name_char(letter: char) -> bool {
    letter.is_alphanumeric() || "_-./".contains(letter)
}

#[derive(Clone)]
pub struct Match {
    pattern: Arc<[Part]>,
    at: usize,
    /// The name or id that is being read.
    word: String,
    scanner: Arguments,
    pub name: Option<String>,
    /// As JSON, so far.
    pub arguments: String,
}

impl Match {
    pub fn new(pattern: &str, scanner: Arguments) -> Self {
        let is_space = |part: &Part| matches!(part, Part::Char(it) if it.is_whitespace());
        Self {
            pattern: parts(pattern)
                .into_iter()
                .filter(|part| !is_space(part))
                .collect(),
            at: 0,
            word: String::new(),
            scanner,
            name: None,
            arguments: String::new(),
        }
    }

    pub fn is_done(&self) -> bool {
        self.at == self.pattern.len()
    }

    /// Whether the text still matches.
    pub fn push(&mut self, letter: char) -> bool {
        match self.pattern.get(self.at) {
            None => false,
            Some(&Part::Char(wanted)) => {
                self.at += usize::from(letter == wanted);
                letter == wanted || letter.is_whitespace()
            }
            Some(Part::Name | Part::Id) if is_name_char(letter) && !self.ends_word(letter) => {
                self.word.push(letter);
                self.word.len() <= MAX_NAME_BYTES
            }
            Some(Part::Name | Part::Id) if self.word.is_empty() => letter.is_whitespace(),
            Some(&part @ (Part::Name | Part::Id)) => {
                let word = mem::take(&mut self.word);
                if part == Part::Name {
                    self.name = Some(word);
                }
                self.at += 1;
                self.push(letter)
            }
            Some(Part::Arguments) => {
                match self
                    .scanner
                    .push(letter, self.name.as_deref(), &mut self.arguments)
                {
                    Scan::Going => true,
                    Scan::Failed => false,
                    Scan::Done { rest } => {
                        self.at += 1;
                        rest.chars()
                            .all(|letter| self.is_done() || self.push(letter))
                    }
                }
            }
        }
    }

    fn ends_word(&self, letter: char) -> bool {
        self.pattern.get(self.at + 1) == Some(&Part::Char(letter))
    }
}

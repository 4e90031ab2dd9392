//! Tells tool calls from content. It reads each character once, so it does not matter where tokens end.

use std::mem;

use super::Parsed;
use super::arguments::{Arguments, Schemas};
use super::formats::ToolCallFormat;
use super::pattern::Match;

#[derive(Clone)]
pub struct ToolCallParser {
    /// The ways in which calls may start, then those in which they may go on or end.
    patterns: Vec<Match>,
    openings: usize,
    leads: bool,
    /// Later calls are dropped.
    most_calls: usize,
    /// The patterns that `held` still matches.
    matches: Vec<Match>,
    held: String,
    /// The bytes of arguments that have gone out, once it is certain that this is a call.
    sent: Option<usize>,
    calls: usize,
    follows_call: bool,
    has_content: bool,
}

impl ToolCallParser {
    pub fn new(format: &ToolCallFormat, schemas: Schemas, most_calls: usize) -> Self {
        let scanner = Arguments::new(format, schemas);
        let calls_after =
            |text: &String| Vec::from_iter(format.calls.iter().map(|call| text.clone() + call));
        let patterns = [
            calls_after(&format.start),
            calls_after(&format.separator),
            vec![format.end.clone()],
        ];
        Self {
            patterns: patterns
                .iter()
                .flatten()
                .map(|it| Match::new(it, scanner.clone()))
                .collect(),
            openings: format.calls.len(),
            leads: format.leads,
            most_calls,
            matches: Vec::new(),
            held: String::new(),
            sent: None,
            calls: 0,
            follows_call: false,
            has_content: false,
        }
    }

    pub fn push(&mut self, letter: char, parsed: &mut Parsed) {
        let is_first = self.matches.is_empty();
        if is_first && letter.is_whitespace() {
            return self.held.push(letter);
        }
        if is_first && !(self.leads && self.has_content) {
            let count = if self.follows_call {
                self.patterns.len()
            } else {
                self.openings
            };
            self.matches.extend_from_slice(&self.patterns[..count]);
        }
        self.matches.retain_mut(|it| it.push(letter));
        if is_first || !self.matches.is_empty() {
            self.held.push(letter);
        }
        if !self.matches.is_empty() {
            return self.report(parsed);
        }
        self.give_up(parsed);
        if !is_first {
            self.push(letter, parsed);
        }
    }

    pub fn finish(&mut self, parsed: &mut Parsed) {
        if self.calls == 0 || !self.held.trim().is_empty() {
            self.give_up(parsed);
        }
    }

    /// What was held is content after all, unless it was a call that ends badly.
    fn give_up(&mut self, parsed: &mut Parsed) {
        let held = mem::take(&mut self.held);
        if self.sent.take().is_none() {
            parsed.content += &held;
            self.has_content = true;
        }
        self.follows_call = false;
    }

    fn report(&mut self, parsed: &mut Parsed) {
        let done = self.matches.iter().find(|it| it.is_done());
        let best = done.unwrap_or(&self.matches[0]);
        let arguments = match &*best.arguments {
            "" if done.is_some() => "{}",
            arguments => arguments,
        };
        if let Some(name) = best.name.as_ref().filter(|_| !arguments.is_empty()) {
            let is_new = self.sent.is_none();
            self.calls += usize::from(is_new);
            let unsent = arguments.get(self.sent.unwrap_or(0)..).unwrap_or_default();
            if self.calls <= self.most_calls && !unsent.is_empty() {
                parsed.add_to_call(self.calls - 1, is_new.then(|| name.clone()), unsent);
            }
            self.sent = Some(arguments.len());
        }
        if done.is_some() {
            self.follows_call = self.sent.take().is_some();
            self.matches.clear();
            self.held.clear();
        }
    }
}

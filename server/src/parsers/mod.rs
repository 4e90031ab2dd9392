//! Splits a model's output into reasoning, content and tool calls, as it comes.

mod arguments;
mod formats;
mod literal;
mod pattern;
mod reasoning;
#[cfg(test)]
mod tests;
mod tool_calls;

pub use self::arguments::Schemas;
pub use self::formats::{BUILT_IN, ReasoningFormat, ToolCallFormat, choose};
pub use self::pattern::{MAX_NAME_BYTES, Part, is_name_char, parts};
pub use self::reasoning::{Reasoning, ReasoningParser};
pub use self::tool_calls::ToolCallParser;

#[derive(Clone, Default)]
pub struct Parser {
    pub reasoning: Option<ReasoningParser>,
    pub tool_calls: Option<ToolCallParser>,
}

#[derive(Debug, Default, PartialEq)]
pub struct Parsed {
    pub reasoning: String,
    pub content: String,
    pub calls: Vec<Call>,
}

/// A tool call, or the next piece of one.
#[derive(Debug, PartialEq)]
pub struct Call {
    pub index: usize,
    /// Only the first piece has it.
    pub name: Option<String>,
    pub arguments: String,
}

impl Parser {
    /// Adds to `parsed` what this text settles.
    pub fn push(&mut self, text: &str, is_last: bool, parsed: &mut Parsed) {
        let answer = match &mut self.reasoning {
            Some(parser) => &parser.push(text, is_last, &mut parsed.reasoning),
            None => text,
        };
        let Some(parser) = &mut self.tool_calls else {
            return parsed.content.push_str(answer);
        };
        answer
            .chars()
            .for_each(|letter| parser.push(letter, parsed));
        if is_last {
            parser.finish(parsed);
        }
    }
}

impl Parsed {
    fn add_to_call(&mut self, index: usize, name: Option<String>, arguments: &str) {
        match self.calls.last_mut().filter(|call| call.index == index) {
            Some(call) => call.arguments += arguments,
            None => self.calls.push(Call {
                index,
                name,
                arguments: arguments.into(),
            }),
        }
    }
}

/// For the fuzzer: panics unless every built-in format reads these pieces as it reads their whole.
pub fn check_parsers(pieces: &[&str]) {
    let schemas =
        serde_json::json!({"f": {"properties": {"a": {}, "b": {"type": ["string", "null"]}}}});
    let schemas = schemas.as_object().expect("it is one");
    let reasoning = BUILT_IN.reasoning.iter().map(|entry| &entry.format);
    let prompts = reasoning
        .flat_map(|format| [(format, ""), (format, &*format.start)])
        .cycle();
    for (entry, (format, prompt)) in BUILT_IN.tool_calls.iter().zip(prompts) {
        for reasoning in [None, Some(ReasoningParser::new(format, prompt))] {
            let tool_calls = Some(ToolCallParser::new(
                &entry.format,
                schemas.clone(),
                usize::MAX,
            ));
            let mut parser = Parser {
                reasoning,
                tool_calls,
            };
            let (mut whole, mut streamed) = (Parsed::default(), Parsed::default());
            parser.clone().push(&pieces.concat(), true, &mut whole);
            pieces
                .iter()
                .for_each(|piece| parser.push(piece, false, &mut streamed));
            parser.push("", true, &mut streamed);
            assert_eq!(streamed, whole);
            let is_whole =
                |(index, call): (usize, &Call)| call.index == index && call.name.is_some();
            assert!(whole.calls.iter().enumerate().all(is_whole));
        }
    }
}

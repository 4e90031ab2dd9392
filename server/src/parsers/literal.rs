//! Arguments that are written like a programming language's values, as in `(city='Paris', days=[1, 2])`.

use std::mem;
use std::sync::Arc;

use serde::Deserialize;
use serde_json::{Map, Value};

use super::arguments::Scan;

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct LiteralFormat {
    /// The bracket before all the arguments.
    pub opens: char,
    /// Each stands on both sides of a string.
    pub quotes: Vec<String>,
    /// Whether a backslash in a string escapes what follows.
    #[serde(default)]
    escapes: bool,
}

/// Nothing goes out before the end, since only valid arguments tell a call from other text in brackets.
#[derive(Clone)]
pub struct Literal {
    format: Arc<LiteralFormat>,
    json: String,
    depth: usize,
    /// The bare word or the string that is being read.
    text: String,
    /// That of the string.
    quote: Option<usize>,
    is_escaped: bool,
}

impl Literal {
    pub fn new(format: LiteralFormat) -> Self {
        Self {
            format: format.into(),
            json: String::new(),
            depth: 0,
            text: String::new(),
            quote: None,
            is_escaped: false,
        }
    }

    pub fn push(&mut self, letter: char, json: &mut String) -> Scan {
        if let Some(quote) = self.quote {
            self.push_in_string(letter, quote);
            return Scan::Going;
        }
        match letter {
            _ if self.depth == 0 && letter.is_whitespace() => {}
            _ if self.depth == 0 && letter != self.format.opens => return Scan::Failed,
            '{' | '[' | '(' => {
                self.json.push(if letter == '{' || self.depth == 0 {
                    '{'
                } else {
                    '['
                });
                self.depth += 1;
            }
            '}' | ']' | ')' => {
                self.end_value();
                self.depth -= 1;
                self.json.truncate(self.json.trim_end_matches(',').len());
                self.json.push(if letter == '}' || self.depth == 0 {
                    '}'
                } else {
                    ']'
                });
                if self.depth == 0 {
                    let Ok(arguments) = serde_json::from_str::<Map<_, _>>(&self.json) else {
                        return Scan::Failed;
                    };
                    *json = Value::Object(arguments).to_string();
                    return Scan::Done {
                        rest: String::new(),
                    };
                }
            }
            ',' => {
                self.end_value();
                self.json.push(',');
            }
            ':' | '=' => {
                let key = mem::take(&mut self.text);
                if !key.trim().is_empty() {
                    self.json += &Value::from(key.trim()).to_string();
                }
                self.json.push(':');
            }
            _ => {
                self.text.push(letter);
                self.quote = self
                    .format
                    .quotes
                    .iter()
                    .position(|quote| self.text.ends_with(quote));
                if self.quote.is_some() {
                    self.text.clear();
                }
            }
        }
        Scan::Going
    }

    fn push_in_string(&mut self, letter: char, quote: usize) {
        let was_escaped = self.is_escaped;
        self.is_escaped = self.format.escapes && letter == '\\' && !was_escaped;
        self.text.push(letter);
        if let Some(text) = self
            .text
            .strip_suffix(&self.format.quotes[quote])
            .filter(|_| !was_escaped)
        {
            self.json += &if self.format.escapes {
                with_json_escapes(text)
            } else {
                Value::from(text).to_string()
            };
            (self.text, self.quote) = (String::new(), None);
        }
    }

    fn end_value(&mut self) {
        self.json += match mem::take(&mut self.text).trim() {
            "True" => "true",
            "False" => "false",
            "None" => "null",
            word => word,
        };
    }
}

/// As in Python, a backslash that escapes nothing stands for itself.
fn with_json_escapes(text: &str) -> String {
    let (mut json, mut letters) = (String::from('"'), text.chars().peekable());
    while let Some(letter) = letters.next() {
        match letters.next_if(|next| letter == '\\' && "\"'\\bfnrtu".contains(*next)) {
            Some('\'') => json.push('\''),
            Some(escaped) => json.extend(['\\', escaped]),
            None => {
                let quoted = Value::from(letter.to_string()).to_string();
                json += &quoted[1..quoted.len() - 1];
            }
        }
    }
    json + "\""
}

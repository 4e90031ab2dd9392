//! Text as tokens, comments included. Unlike the parser, this accepts any text.

const PAIRS: [&str; 8] = ["->", "..", "==", "!=", "<=", ">=", "&&", "||"];

#[derive(Clone, Copy, Default)]
pub struct Token<'a> {
    pub text: &'a str,
    pub start: usize,
    /// The blanks and line breaks before it.
    pub gap: &'a str,
}

impl Token<'_> {
    pub fn opens(&self) -> bool {
        matches!(self.text, "(" | "[" | "{")
    }

    pub fn closes(&self) -> bool {
        matches!(self.text, ")" | "]" | "}")
    }

    pub fn is_comment(&self) -> bool {
        self.text.starts_with("//")
    }

    /// A name, a keyword or a number.
    pub fn is_word(&self) -> bool {
        self.text.starts_with(is_letter)
    }

    pub fn line_breaks(&self) -> usize {
        self.gap.matches(['\n', '\r']).count()
    }
}

pub fn tokens(text: &str) -> impl Iterator<Item = Token<'_>> {
    let mut end = 0;
    std::iter::from_fn(move || {
        let rest = text[end..].trim_start_matches([' ', '\t', '\n', '\r']);
        let start = text.len() - rest.len();
        let gap = &text[end..start];
        end = start + length(rest)?;
        Some(Token {
            text: &text[start..end],
            start,
            gap,
        })
    })
}

fn is_letter(letter: char) -> bool {
    letter.is_ascii_alphanumeric() || letter == '_'
}

/// Of the token that the text starts with.
fn length(text: &str) -> Option<usize> {
    let first = text.chars().next()?;
    let length = match first {
        '/' if text.starts_with("//") => text.find(['\n', '\r']),
        '"' => string_length(text),
        '0'..='9' => number_length(text),
        _ if is_letter(first) => text.find(|letter| !is_letter(letter)),
        _ if PAIRS.iter().any(|pair| text.starts_with(pair)) => Some(2),
        _ => Some(first.len_utf8()),
    };
    Some(length.unwrap_or(text.len()))
}

/// A string that is not closed ends with its line.
fn string_length(text: &str) -> Option<usize> {
    let mut escaped = true;
    text.bytes().enumerate().find_map(|(n, byte)| match byte {
        b'\n' | b'\r' => Some(n),
        b'"' if !escaped => Some(n + 1),
        _ => {
            escaped = byte == b'\\' && !escaped;
            None
        }
    })
}

fn number_length(text: &str) -> Option<usize> {
    let bytes = text.as_bytes();
    (1..bytes.len()).find(|&n| match bytes[n - 1..] {
        [_, b'.', next, ..] | [b'e' | b'E', b'+' | b'-', next, ..] => !next.is_ascii_digit(),
        _ => !is_letter(bytes[n].into()),
    })
}

//! Syntax errors, in words rather than in the grammar's names.

use pest::Parser as _;
use pest::error::{Error, ErrorVariant, InputLocation};

use super::{Grammar, Parsed, Rule};
use crate::diagnostic::Diagnostic;
use crate::limits;
use crate::source::Span;

/// Refuses brackets that are nested deeply enough to overflow the parser's stack.
pub fn check_nesting(file: usize, text: &str) -> Parsed<()> {
    let mut depth = 0_usize;
    let mut bytes = text.bytes().enumerate().peekable();
    while let Some((start, byte)) = bytes.next() {
        match byte {
            b'(' | b'[' | b'{' if depth == limits::NESTING => {
                let message = format!("brackets are nested more than {} deep", limits::NESTING);
                return Err(Diagnostic::new(
                    Span {
                        file,
                        start,
                        end: start + 1,
                    },
                    message,
                )
                .into());
            }
            b'(' | b'[' | b'{' => depth += 1,
            b')' | b']' | b'}' => depth = depth.saturating_sub(1),
            b'/' if bytes.next_if(|&(_, next)| next == b'/').is_some() => {
                bytes.find(|&(_, next)| matches!(next, b'\n' | b'\r'));
            }
            b'"' => {
                while bytes
                    .find(|(_, next)| b"\"\\".contains(next))
                    .is_some_and(|(_, b)| b == b'\\')
                {
                    bytes.next();
                }
            }
            _ => {}
        }
    }
    Ok(())
}

pub fn explain(file: usize, text: &str, error: Error<Rule>) -> Diagnostic {
    let (InputLocation::Pos(start) | InputLocation::Span((start, _))) = error.location;
    let rest = &text[start..];
    let word = rest
        .find(|c: char| !c.is_alphanumeric() && c != '_')
        .unwrap_or(rest.len());
    let length = word.max(rest.chars().next().map_or(0, char::len_utf8));
    let found = match &rest[..length] {
        "" => "the end of the file".to_owned(),
        "\"" => "a string".to_owned(),
        token => format!("`{}`", token.escape_debug()),
    };
    let message = match &error.variant {
        ErrorVariant::ParsingError { .. } if rest.starts_with('"') && !is_string(rest) => {
            r#"a string ends on its own line, and escapes only `\"` and `\\`"#.to_owned()
        }
        ErrorVariant::ParsingError { positives, .. } => {
            format!("expected {}, found {found}", expectation(positives))
        }
        ErrorVariant::CustomError { message } => message.clone(),
    };
    Diagnostic::new(
        Span {
            file,
            start,
            end: start + length,
        },
        message,
    )
}

fn is_string(text: &str) -> bool {
    Grammar::parse(Rule::string, text).is_ok()
}

fn expectation(rules: &[Rule]) -> String {
    let mut words: Vec<String> = Vec::new();
    for word in rules.iter().filter_map(|&rule| describe(rule)) {
        if !words.contains(&word) {
            words.push(word);
        }
    }
    match words.split_last() {
        None => "something else".to_owned(),
        Some((only, [])) => only.clone(),
        Some((last, others)) => format!("{} or {last}", others.join(", ")),
    }
}

/// `None` for what may follow almost anything, which would only hide the likely token.
fn describe(rule: Rule) -> Option<String> {
    use Rule::*;
    let words = match rule {
        file | item | EOI => "an item (`model`, `import`, `config`, `axis`, `block` or `fn`)",
        statement => "a statement",
        expression | operand | plain | condition | values | argument | range | sign | path
        | list | choice | number | boolean => "a value",
        name | names | label | field | fields | parameter | axis_size | bare_hint
        | hint_argument => "a name",
        axis_list | axis_join | axis_term => "an axis",
        keys | key | requirement => "a config key",
        kind | choices | list_kind => "a type",
        shape | open_bracket => "a shape",
        layer_type | instance => "a layer's type",
        string => "a string",
        operator => "an operator",
        arrow => "`->`",
        open_brace | body | arms => "`{`",
        open_paren | parameters => "`(`",
        close_brace => "`}`",
        close_bracket => "`]`",
        close_paren => "`)`",
        colon => "`:`",
        comma => "`,`",
        dot => "`.`",
        equals => "`=`",
        semicolon => "`;`",
        kw_as | kw_at | kw_tied | kw_if => return None,
        _ => {
            return format!("{rule:?}")
                .strip_prefix("kw_")
                .map(|word| format!("`{word}`"));
        }
    };
    Some(words.to_owned())
}

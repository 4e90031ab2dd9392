//! Syntax errors, in words rather than in the grammar's names.

use pest::Parser as _;
use pest::error::{Error, ErrorVariant, InputLocation};

use super::{Grammar, Parsed, Rule};
use crate::diagnostic::Diagnostic;
use crate::limits;
use crate::source::Span;
use crate::tokens::{Token, tokens};

/// Every so many braces deep, a body is first parsed by itself.
const BODY_STRIDE: usize = 3;

fn code(text: &str) -> impl Iterator<Item = Token<'_>> {
    tokens(text).filter(|token| !token.is_comment())
}

fn span(file: usize, token: Token) -> Span {
    Span {
        file,
        start: token.start,
        end: token.start + token.text.len(),
    }
}

/// Refuses brackets that are nested deeply enough to overflow the parser's stack, and finds the
/// mistakes that are nested deeply enough to make it slow.
///
/// After a mistake in `a - b` or `f(b)`, the parser tries `- b` or `(b)` as the next statement,
/// which doubles its work for each enclosing body. So inner bodies are parsed before outer ones.
pub fn check_nesting(file: usize, text: &str) -> Parsed<()> {
    let (mut depth, mut braces, mut bodies) = (0_usize, Vec::new(), Vec::new());
    for token in code(text) {
        if token.opens() && depth == limits::NESTING {
            let message = format!("brackets are nested more than {} deep", limits::NESTING);
            return Err(Diagnostic::new(span(file, token), message).into());
        }
        depth = (depth + usize::from(token.opens())).saturating_sub(token.closes().into());
        match token.text {
            "{" => braces.push(((braces.len() + 1) % BODY_STRIDE == 0).then_some(token.start)),
            "}" => bodies.extend(braces.pop().flatten()),
            _ => {}
        }
    }
    let unclosed = braces.into_iter().rev().flatten();
    for start in bodies.into_iter().chain(unclosed) {
        let body = &text[start..];
        if let Err(error) = Grammar::parse(Rule::body, body)
            && !holds_instance(body)
        {
            return Err(explain(file, body, error).moved(start).into());
        }
    }
    Ok(())
}

/// Whether these braces are an arm of a choice of layers, which is no body.
fn holds_instance(braces: &str) -> bool {
    let rest = code(braces)
        .nth(1)
        .map_or("", |first| &braces[first.start..]);
    Grammar::parse(Rule::instance, rest).is_ok_and(|instance| {
        let next = code(&rest[instance.as_str().len()..]).next();
        next.is_some_and(|next| next.text == "}")
    })
}

/// Where items seem to start, in a text whose brackets may not match.
pub fn item_starts(text: &str) -> Vec<usize> {
    let (mut starts, mut depth) = (Vec::new(), 0_usize);
    for (token, next) in code(text).zip(code(text).skip(1)) {
        let is_item = match token.text {
            "block" | "extern" | "fn" | "import" => next.is_word(),
            "config" => next.text == "{",
            // These also start statements.
            "axis" | "@" => depth == 0 && token.gap.ends_with('\n'),
            _ => false,
        };
        if is_item && token.line_breaks() > 0 {
            starts.push(token.start);
            depth = 0;
        }
        depth = (depth + usize::from(token.opens())).saturating_sub(token.closes().into());
    }
    starts
}

/// A bracket that is still open where an item starts, before the mistake at `end` came to light,
/// and the start of that item.
fn left_open(text: &str, end: usize) -> Option<[Token<'_>; 2]> {
    let (items, mut open) = (item_starts(text), Vec::new());
    for token in code(text).take_while(|token| token.start <= end) {
        match open.last() {
            Some(&bracket) if items.binary_search(&token.start).is_ok() => {
                return Some([bracket, token]);
            }
            _ if token.opens() => open.push(token),
            _ if token.closes() => _ = open.pop(),
            _ => {}
        }
    }
    None
}

pub fn explain(file: usize, text: &str, error: Error<Rule>) -> Diagnostic {
    let (InputLocation::Pos(start) | InputLocation::Span((start, _))) = error.location;
    if let Some([bracket, item]) = left_open(text, start) {
        let message = format!("this `{}` is never closed", bracket.text);
        let error = Diagnostic::new(span(file, bracket), message);
        return error.related(span(file, item), "the next item starts here");
    }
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

//! The canonical layout. It changes only the gaps between tokens, and never joins two lines.

use std::collections::HashMap;

use crate::parse::roles::Role;
use crate::tokens::{Token, tokens};

const INDENT: &str = "    ";

/// A token, and where it goes.
#[derive(Clone, Copy, Default)]
struct Piece<'a> {
    token: Token<'a>,
    role: Option<Role>,
    starts_line: bool,
}

/// An open bracket, or the file itself.
#[derive(Clone, Copy, Default)]
struct Level {
    /// The indentation of its closing bracket, and that of its contents.
    outer: usize,
    inner: usize,
    /// The indentation of the line on which its latest entry or `if` began.
    anchor: usize,
    /// Whether it holds a list rather than entries.
    is_list: bool,
}

pub fn lay_out(text: &str, roles: &HashMap<usize, Role>) -> String {
    let mut pieces = Vec::from_iter(tokens(text).map(|token| Piece {
        token,
        role: roles.get(&token.start).copied(),
        starts_line: token.line_breaks() > 0,
    }));
    break_lines(&mut pieces);
    write(&pieces)
}

/// Gives each entry a line of its own, unless it is alone in braces that lie on one line.
fn break_lines(pieces: &mut [Piece]) {
    let mut open: Vec<(usize, Vec<usize>)> = Vec::new();
    for n in 0..pieces.len() {
        if pieces[n].role == Some(Role::Entry) {
            match open.last_mut() {
                Some((_, entries)) => entries.push(n),
                None => pieces[n].starts_line = true,
            }
        }
        match pieces[n].token.text {
            "{" => open.push((n, Vec::new())),
            "}" if let Some((brace, entries)) = open.pop() => {
                let is_tall = pieces[brace + 1..=n].iter().any(|piece| piece.starts_line);
                if entries.len() > usize::from(!is_tall) {
                    for start in entries.into_iter().chain([n]) {
                        pieces[start].starts_line = true;
                    }
                }
            }
            _ => {}
        }
    }
}

fn write(pieces: &[Piece]) -> String {
    let mut text = String::new();
    let (mut level, mut enclosing) = (Level::default(), Vec::new());
    let (mut last, mut last_code, mut indent) = (Piece::default(), "", 0);
    for &piece in pieces {
        let Piece { token, role, .. } = piece;
        if text.is_empty() {
            // Nothing goes before the first token.
        } else if piece.starts_line {
            indent = level.indent(piece);
            text += &"\n".repeat(token.line_breaks().clamp(1, 2));
            text += &INDENT.repeat(indent);
        } else if token.is_comment() {
            // The author may have lined it up with its neighbours.
            text += &" ".repeat(token.gap.len().max(1));
        } else if has_space(last, piece, level) {
            text.push(' ');
        }
        text += token.text.trim_end();

        if matches!(role, Some(Role::Entry | Role::Subject)) || token.text == "if" {
            level.anchor = indent;
        }
        if token.opens() {
            let is_list = token.text != "{" || last_code == ".";
            let outer = if is_list { indent } else { level.anchor };
            enclosing.push(level);
            level = Level {
                outer,
                inner: outer + 1,
                anchor: outer + 1,
                is_list,
            };
        } else if token.closes() {
            level = enclosing.pop().expect("the brackets were parsed");
        }
        last = piece;
        if !token.is_comment() {
            last_code = token.text;
        }
    }
    if !text.is_empty() {
        text.push('\n');
    }
    text
}

impl Level {
    /// Of a line that starts with this piece.
    fn indent(self, Piece { token, role, .. }: Piece) -> usize {
        match (token.text, role) {
            _ if token.closes() => self.outer,
            ("else" | "{", _) => self.anchor.max(self.inner),
            (";", _) | (_, Some(Role::Entry | Role::Subject)) => self.inner,
            _ if self.is_list || token.is_comment() => self.inner,
            // It continues the entry above.
            _ => self.inner + 1,
        }
    }
}

/// Whether a space goes between two pieces of a line, where `level` is open.
fn has_space(left: Piece, right: Piece, level: Level) -> bool {
    match (left.token.text, right.token.text) {
        ("{", "}") | (_, "," | ";" | ":" | "?" | ")" | "]" | ".") => false,
        ("{", _) | (_, "}") => !level.is_list,
        ("(" | "[" | "@" | "." | "..", _) | (_, "..") => false,
        ("-" | "!", _) => left.role.is_none(),
        (_, "(" | "[") => right.role.is_some() || !(left.token.is_word() || left.token.closes()),
        _ => true,
    }
}

//! Finds the syntax errors after the first, by starting again at the next item.

use pest::Parser as _;

use super::{Grammar, Pair, Rule, errors, parse};
use crate::ast::File;
use crate::diagnostic::Diagnostic;
use crate::limits;

/// Like [`parse`], but with an error for each item that has any.
pub fn parse_all(file: usize, text: &str) -> Result<File, Vec<Diagnostic>> {
    let mut found = match parse(file, text) {
        Ok(syntax) => return Ok(syntax),
        Err(error) => vec![*error],
    };
    // Each item is parsed with the next, since a mistake at its end shows only there.
    let cuts = [&[0], &errors::item_starts(text)[..], &[text.len()]].concat();
    for (&start, &end) in cuts.iter().zip(cuts.iter().skip(2).chain([&text.len()])) {
        if let Err(error) = parse(file, &text[start..end])
            && let error = error.moved(start)
            && error
                .span
                .is_some_and(|span| span.start < end || end == text.len())
            && !found.contains(&error)
        {
            found.push(error);
        }
        if found.len() == limits::ERRORS {
            break;
        }
    }
    Err(found)
}

/// The grammar's own tree of a file, which has every name in it.
pub fn tree(file: usize, text: &str) -> Option<Pair<'_>> {
    errors::check_nesting(file, text).ok()?;
    Grammar::parse(Rule::file, text).ok()?.next()
}

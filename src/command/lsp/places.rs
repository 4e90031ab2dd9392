//! Files and positions, as the protocol writes them.

use std::ops::Range;
use std::path::{Path, PathBuf};

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC
    .remove(b'/')
    .remove(b'.')
    .remove(b'-')
    .remove(b'_');

/// A buffer that is no file, such as `untitled:1`, goes by its URI.
pub fn path(uri: &str) -> PathBuf {
    let local = ["file://localhost", "file://", "file:"];
    match local.iter().find_map(|start| uri.strip_prefix(start)) {
        Some(path) => percent_decode_str(path).decode_utf8_lossy().as_ref().into(),
        None => uri.into(),
    }
}

pub fn uri(path: &Path) -> String {
    let path = path.to_string_lossy();
    format!("file://{}", utf8_percent_encode(&path, ESCAPED))
}

#[derive(Deserialize, Serialize)]
pub struct Position {
    line: usize,
    /// In UTF-16 code units.
    character: usize,
}

/// A line ends with `\n`, `\r\n` or `\r`.
fn line_starts(text: &str) -> impl Iterator<Item = usize> {
    let ends = text.match_indices(['\n', '\r']).map(|(end, _)| end);
    let ends = ends.filter(|&end| !text[end..].starts_with("\r\n"));
    [0].into_iter().chain(ends.map(|end| end + 1))
}

impl Position {
    fn at(text: &str, offset: usize) -> Self {
        let earlier = line_starts(text).take_while(|&start| start <= offset);
        let (line, start) = earlier.enumerate().last().unwrap_or_default();
        Self {
            line,
            character: text[start..offset].encode_utf16().count(),
        }
    }

    /// A position past the end of its line means that end.
    pub fn offset(&self, text: &str) -> usize {
        let start = line_starts(text).nth(self.line).unwrap_or(text.len());
        let mut units = 0;
        let length = text[start..].find(|letter: char| {
            units += letter.len_utf16();
            units > self.character || matches!(letter, '\n' | '\r')
        });
        length.map_or(text.len(), |length| start + length)
    }
}

pub fn range(text: &str, bytes: Range<usize>) -> Value {
    json!({"start": Position::at(text, bytes.start), "end": Position::at(text, bytes.end)})
}

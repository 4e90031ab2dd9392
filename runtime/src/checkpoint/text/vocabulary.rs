//! The files that came before `tokenizer.json`.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde_json::json;

use crate::checkpoint::{
    BPE_MERGES, BPE_VOCABULARY, TOKENIZER, WORDPIECE_VOCABULARY, is_present, read_text,
};
use crate::core::{Error, Result};

/// The text of `tokenizer.json`, or as much of it as the older files say. The path is that of the vocabulary.
pub(super) fn read(folder: &Path) -> Result<(PathBuf, String)> {
    let [whole, bpe, wordpiece] =
        [TOKENIZER, BPE_VOCABULARY, WORDPIECE_VOCABULARY].map(|name| folder.join(name));
    if is_present(&whole) {
        read_text(&whole).map(|text| (whole, text))
    } else if is_present(&bpe) {
        let vocabulary: BTreeMap<String, u32> =
            serde_json::from_str(&read_text(&bpe)?).map_err(|cause| Error::file(&bpe, cause))?;
        let model = json!({"vocab": vocabulary, "merges": merges(&folder.join(BPE_MERGES))?});
        Ok((bpe, json!({"model": model}).to_string()))
    } else if is_present(&wordpiece) {
        let text = read_lines(&wordpiece)?;
        let vocabulary = BTreeMap::from_iter(text.lines().map(str::trim_end).zip(0..));
        Ok((
            wordpiece,
            json!({"model": {"vocab": vocabulary}}).to_string(),
        ))
    } else {
        let cause = "missing; text needs this file, and tokenizer.model is not read";
        Err(Error::file(&whole, cause))
    }
}

fn merges(path: &Path) -> Result<Vec<[String; 2]>> {
    let pair = |(line, number): (&str, usize)| match Vec::from_iter(line.split_ascii_whitespace())[..]
    {
        [left, right] => Ok([left, right].map(String::from)),
        _ => Err(Error::file(
            path,
            format!("line {number} is not two symbols"),
        )),
    };
    let text = read_lines(path)?;
    let lines = text
        .lines()
        .zip(1..)
        .filter(|(line, _)| !line.trim_ascii().is_empty() && !line.starts_with("#version"));
    lines.map(pair).collect()
}

/// With each line ending in `\n`.
fn read_lines(path: &Path) -> Result<String> {
    match read_text(path)? {
        text if text.is_empty() => Err(Error::file(path, "the file is empty")),
        text => Ok(text.replace("\r\n", "\n").replace('\r', "\n")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn merges_may_be_saved_in_any_way_but_empty() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let read = |text| {
            std::fs::write(&file, text).unwrap();
            merges(file.path()).map_err(|error| error.to_string())
        };
        assert_eq!(
            read("#version: 0.2\r\na b \rab c\n \n").unwrap(),
            [["a", "b"], ["ab", "c"]]
        );
        assert!(read("a b\r\nc").unwrap_err().contains("line 2 is not two"));
        assert!(read("").unwrap_err().contains("is empty"));
    }
}

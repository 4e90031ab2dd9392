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
        let text = read_text(&wordpiece)?;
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
    let pair = |(line, number): (&str, usize)| match line.split(' ').collect::<Vec<_>>()[..] {
        [left, right] => Ok([left, right].map(String::from)),
        _ => Err(Error::file(
            path,
            format!("line {number} is not two symbols"),
        )),
    };
    let text = read_text(path)?;
    let lines = text
        .lines()
        .zip(1..)
        .filter(|(line, _)| !line.is_empty() && !line.starts_with("#version"));
    lines.map(pair).collect()
}

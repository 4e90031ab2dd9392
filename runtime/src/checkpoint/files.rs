//! The names of a checkpoint's files, and reading them whatever has been put in their places.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use crate::core::{Error, Result};

pub(crate) const CONFIG: &str = "config.json";
pub(crate) const GENERATION_CONFIG: &str = "generation_config.json";
pub(crate) const QUANTIZATION_CONFIG: &str = "hf_quant_config.json";
pub(crate) const TOKENIZER: &str = "tokenizer.json";
pub(crate) const TOKENIZER_CONFIG: &str = "tokenizer_config.json";
pub(crate) const BPE_VOCABULARY: &str = "vocab.json";
pub(crate) const BPE_MERGES: &str = "merges.txt";
pub(crate) const WORDPIECE_VOCABULARY: &str = "vocab.txt";
pub(crate) const SPECIAL_TOKENS: &str = "special_tokens_map.json";
pub(crate) const ADDED_TOKENS: &str = "added_tokens.json";
pub(crate) const JINJA_TEMPLATE: &str = "chat_template.jinja";
pub(crate) const TOOL_TEMPLATE: &str = "additional_chat_templates/tool_use.jinja";
pub(crate) const JSON_TEMPLATE: &str = "chat_template.json";
pub(crate) const ADAPTER_CONFIG: &str = "adapter_config.json";
pub(crate) const ADAPTER_WEIGHTS: &str = "adapter_model.safetensors";
/// In a diffusers pipeline: the model's folder, and what the sampling loop reads beside it.
pub(crate) const TRANSFORMER: &str = "transformer";
pub(crate) const SCHEDULER: &str = "scheduler/scheduler_config.json";
pub(crate) const PIPELINE: &str = "model_index.json";
pub(crate) const WIRING: &str = "wiring.json";
/// Of sentence-transformers.
pub(crate) const MODULES: &str = "modules.json";
pub(crate) const SENTENCE_CONFIG: &str = "config_sentence_transformers.json";

/// These are read where there is no `tokenizer.json`.
pub(crate) const VOCABULARIES: [&str; 3] = [BPE_VOCABULARY, BPE_MERGES, WORDPIECE_VOCABULARY];

/// Everything else but weights that is read from a model's folder.
pub(crate) const SETTINGS: [&str; 13] = [
    CONFIG,
    GENERATION_CONFIG,
    QUANTIZATION_CONFIG,
    TOKENIZER,
    TOKENIZER_CONFIG,
    SPECIAL_TOKENS,
    ADDED_TOKENS,
    JINJA_TEMPLATE,
    TOOL_TEMPLATE,
    JSON_TEMPLATE,
    ADAPTER_CONFIG,
    MODULES,
    SENTENCE_CONFIG,
];

/// Several times the largest published tokenizer.
const MOST_TEXT_BYTES: u64 = 256 << 20;

/// A dangling link counts, so that reading it fails and a setting is not silently lost.
pub(crate) fn is_present(path: &Path) -> bool {
    path.symlink_metadata().is_ok()
}

/// Opening a pipe could wait for ever, and a device may have no end.
pub(crate) fn open_regular(path: &Path) -> io::Result<File> {
    match path.metadata()?.is_file() {
        true => File::open(path),
        false => Err(io::Error::other("not a regular file")),
    }
}

pub(crate) fn read_text(path: &Path) -> Result<String> {
    let read = || {
        let (mut file, mut bytes) = (open_regular(path)?, Vec::new());
        if file.metadata()?.len() > MOST_TEXT_BYTES {
            let limit = MOST_TEXT_BYTES >> 20;
            return Err(io::Error::other(format!("larger than {limit} MiB")));
        }
        file.read_to_end(&mut bytes).map(|_| bytes)
    };
    let bytes = read().map_err(|cause| Error::file(path, cause))?;
    refuse_lfs_pointer(path, &bytes)?;
    match encoding_rs::UTF_8.decode(&bytes) {
        (text, _, false) => Ok(text.into_owned()),
        (_, encoding, true) => Err(Error::file(path, format!("not {} text", encoding.name()))),
    }
}

/// A clone made without Git LFS holds a few lines of text in place of each large file.
pub(super) fn refuse_lfs_pointer(path: &Path, contents: &[u8]) -> Result<()> {
    if contents.starts_with(b"version https://git-lfs") {
        let cause = "this is a Git LFS pointer, not the file itself; run `git lfs pull`";
        return Err(Error::file(path, cause));
    }
    Ok(())
}

pub(super) fn list_folder(folder: &Path) -> Result<BTreeSet<String>> {
    let list = || -> io::Result<_> {
        let name = |entry: std::fs::DirEntry| entry.file_name().to_string_lossy().into_owned();
        folder.read_dir()?.map(|entry| entry.map(name)).collect()
    };
    list().map_err(|cause| Error::file(folder, cause))
}

//! Most classes take only the vocabulary and the merges from `tokenizer.json`, and put their own steps around them.

use std::collections::BTreeMap;
use std::path::Path;

use serde_json::value::{RawValue, to_raw_value};
use serde_json::{Value, json};

use super::class::{Class, Registry};
use crate::checkpoint::ConfigFile;
use crate::core::{Error, Result};

const SPACE: &str = "\u{2581}";
const CLIP_WORDS: &str =
    r"<\|startoftext\|>|<\|endoftext\|>|'s|'t|'re|'ve|'m|'ll|'d|\p{L}+|\p{N}|[^\s\p{L}\p{N}]+";
const QWEN2_WORDS: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
const QWEN3_5_WORDS: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
/// What `fix_mistral_regex` splits by.
const TEKKEN_WORDS: &str = r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+";

/// The top level of `tokenizer.json`, or its `model`, with each value still as text.
type Entries<'a> = BTreeMap<&'a str, &'a RawValue>;

impl Class {
    /// The text of `tokenizer.json` with the class's own steps, and with no added token.
    pub fn rebuild(
        self,
        path: &Path,
        text: &str,
        settings: &ConfigFile,
        unknown: Option<&str>,
    ) -> Result<String> {
        let invalid = |cause| Error::file(path, cause);
        let file: Entries = serde_json::from_str(text).map_err(invalid)?;
        let part = |key, absent| file.get(key).map_or(absent, |part| part.get());
        let model: Entries = serde_json::from_str(part("model", "{}")).map_err(invalid)?;
        let is_listed = model
            .get("vocab")
            .is_some_and(|it| it.get().starts_with('['));
        let options = self.model(unknown);
        let (kind, fits) = match options["type"].as_str() {
            Some("Unigram") => ("Unigram", is_listed),
            Some("WordPiece") => ("WordPiece", !is_listed),
            _ => ("BPE", model.contains_key("merges")),
        };
        if !fits {
            return Err(self.refusal(
                settings,
                &format!("needs a {kind} model, which tokenizer.json is not"),
            ));
        }
        let normalizer = serde_json::from_str(part("normalizer", "null")).map_err(invalid)?;
        let model = with(&options, &model, &["vocab", "merges"]).map_err(invalid)?;
        let mut file = file;
        file.insert("model", &model);
        let kept = match self.ends() {
            Some(_) => &["model"][..],
            None => &["model", "post_processor"],
        };
        let rebuilt = with(&self.steps(settings, &normalizer)?, &file, kept).map_err(invalid)?;
        Ok(Box::<str>::from(rebuilt).into())
    }

    /// All of it but the vocabulary and the merges.
    fn model(self, unknown: Option<&str>) -> Value {
        match self {
            Self::Bert | Self::MpNet => {
                json!({"type": "WordPiece", "unk_token": unknown, "continuing_subword_prefix": "##", "max_input_chars_per_word": 100})
            }
            Self::T5 => json!({"type": "Unigram", "unk_id": 2}),
            Self::XlmRoberta => json!({"type": "Unigram", "unk_id": 3}),
            Self::Clip => {
                json!({"type": "BPE", "unk_token": unknown, "end_of_word_suffix": "</w>"})
            }
            Self::Llama | Self::CodeLlama | Self::Gemma => {
                let unknown = unknown.filter(|_| self != Self::Llama);
                json!({"type": "BPE", "fuse_unk": true, "byte_fallback": true, "unk_token": unknown})
            }
            _ => json!({"type": "BPE"}),
        }
    }

    fn steps(self, settings: &ConfigFile, stored_normalizer: &Value) -> Result<Value> {
        let marks_spaces = matches!(self, Self::Llama | Self::CodeLlama | Self::XlmRoberta);
        let adds_space =
            settings.get("add_prefix_space")?.unwrap_or(marks_spaces) && self != Self::Clip;
        let nfc = json!({"type": "NFC"});
        let bytes = |splits: bool| json!({"type": "ByteLevel", "add_prefix_space": adds_space, "trim_offsets": true, "use_regex": splits});
        let then_bytes =
            |first, splits| json!({"type": "Sequence", "pretokenizers": [first, bytes(splits)]});
        let replace =
            |from, to| json!({"type": "Replace", "pattern": {"String": from}, "content": to});
        let unmark = |strips: bool| {
            let strip =
                json!({"type": "Strip", "content": " ", "start": usize::from(strips), "stop": 0});
            let steps = [
                replace(SPACE, " "),
                json!({"type": "ByteFallback"}),
                json!({"type": "Fuse"}),
                strip,
            ];
            json!({"type": "Sequence", "decoders": steps})
        };
        let scheme = match adds_space {
            false => "never",
            true if self == Self::Llama && settings.is_set("legacy") => "always",
            true => "first",
        };
        let mark = json!({"type": "Metaspace", "replacement": SPACE, "prepend_scheme": scheme, "split": false});
        let (normalizer, pre_tokenizer, decoder) = match self {
            Self::Plain => unreachable!("it keeps the file's steps"),
            Self::Llama => (Value::Null, mark, unmark(adds_space)),
            Self::CodeLlama => (Value::Null, mark, unmark(true)),
            Self::Gemma => (replace(" ", SPACE), Value::Null, unmark(false)),
            Self::Bert | Self::MpNet => {
                let normalizer = json!({
                    "type": "BertNormalizer",
                    "clean_text": true,
                    "handle_chinese_chars": settings.get("tokenize_chinese_chars")?.unwrap_or(true),
                    "strip_accents": settings.get::<bool>("strip_accents")?,
                    "lowercase": settings.get("do_lower_case")?.unwrap_or(true),
                });
                (
                    normalizer,
                    json!({"type": "BertPreTokenizer"}),
                    json!({"type": "WordPiece", "prefix": "##", "cleanup": true}),
                )
            }
            Self::Clip => {
                let spaces =
                    json!({"type": "Replace", "pattern": {"Regex": r"\s+"}, "content": " "});
                let words = json!({"type": "Split", "pattern": {"Regex": CLIP_WORDS}, "behavior": "Removed", "invert": true});
                let normalizer = json!({"type": "Sequence", "normalizers": [nfc, spaces, {"type": "Lowercase"}]});
                // `Strip` would panic at an empty text.
                let strip = json!({"type": "Replace", "pattern": {"Regex": r" \z"}, "content": ""});
                let decoder = json!({"type": "Sequence", "decoders": [bytes(true), replace("</w>", " "), strip]});
                (normalizer, then_bytes(words, true), decoder)
            }
            Self::T5 | Self::XlmRoberta => {
                let scheme = if adds_space || self == Self::T5 {
                    "always"
                } else {
                    "never"
                };
                let mark = json!({"type": "Metaspace", "replacement": SPACE, "prepend_scheme": scheme, "split": true});
                let words = json!({"type": "Sequence", "pretokenizers": [{"type": "WhitespaceSplit"}, mark]});
                (precompiled(stored_normalizer), words, mark)
            }
            Self::Gpt2 | Self::Roberta => (Value::Null, bytes(true), bytes(true)),
            Self::GptNeox => (nfc, bytes(true), bytes(true)),
            Self::Qwen2 => (nfc, then_bytes(split(QWEN2_WORDS), false), bytes(true)),
            Self::Qwen3_5 => (nfc, then_bytes(split(QWEN3_5_WORDS), false), bytes(true)),
            Self::Cohere => {
                let digits = json!({"type": "Digits", "individual_digits": true});
                (nfc, then_bytes(digits, true), bytes(true))
            }
        };
        Ok(json!({"normalizer": normalizer, "pre_tokenizer": pre_tokenizer, "decoder": decoder}))
    }
}

/// Some published files split words wrongly, which `tokenizer_config.json` may ask to have mended.
pub(super) fn mend_splitting(
    codec: &mut tokenizers::Tokenizer,
    settings: &ConfigFile,
    config: &ConfigFile,
) -> Result<()> {
    const LEAST_VOCABULARY: usize = 100_001;
    let Some(old) = codec
        .get_pre_tokenizer()
        .filter(|_| settings.is_set("fix_mistral_regex"))
    else {
        return Ok(());
    };
    let release = config
        .get::<String>("transformers_version")?
        .unwrap_or_default();
    let major = release
        .split('.')
        .next()
        .and_then(|major| major.parse().ok());
    let is_fixable = Registry::get()
        .fixable
        .contains(&config.get("model_type")?.unwrap_or_default());
    if !is_fixable || major >= Some(5) || codec.get_vocab_size(true) < LEAST_VOCABULARY {
        return Ok(());
    }
    let mut steps = json!(old);
    if steps["type"] == "Metaspace" {
        steps = json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true, "use_regex": false});
    }
    match steps["pretokenizers"].get_mut(0) {
        Some(first) => *first = split(TEKKEN_WORDS),
        None => steps = json!({"type": "Sequence", "pretokenizers": [split(TEKKEN_WORDS), steps]}),
    }
    let steps = serde_json::from_str::<tokenizers::PreTokenizerWrapper>(&steps.to_string());
    codec.with_pre_tokenizer(Some(
        steps.map_err(|cause| Error::file(settings.path(), cause))?,
    ));
    Ok(())
}

/// SentencePiece's own table among a file's normalisers, or null.
fn precompiled(normalizer: &Value) -> Value {
    let mut all = normalizer["normalizers"]
        .as_array()
        .into_iter()
        .flatten()
        .chain([normalizer]);
    all.find(|it| it["type"] == "Precompiled")
        .cloned()
        .unwrap_or_default()
}

fn split(pattern: &str) -> Value {
    json!({"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": false})
}

/// An object with the entries of `own`, and these `keys` of `other`.
fn with(own: &Value, other: &Entries, keys: &[&str]) -> serde_json::Result<Box<RawValue>> {
    let own = own.to_string();
    let mut entries: Entries = serde_json::from_str(&own)?;
    entries.extend(other.iter().filter(|(key, _)| keys.contains(key)));
    to_raw_value(&entries)
}

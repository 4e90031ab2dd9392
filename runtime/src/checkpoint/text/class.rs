//! The class that transformers picks for a tokenizer. Most classes take only the vocabulary and the
//! merges from `tokenizer.json`, and put their own steps around them.

use std::collections::BTreeMap;
use std::path::Path;

use serde::Deserialize;
use serde_json::value::{RawValue, to_raw_value};
use serde_json::{Value, json};

use crate::checkpoint::ConfigFile;
use crate::core::{Error, Result};

const KEY: &str = "tokenizer_class";
/// transformers' names for `tokenizer.json` as it is.
const PLAIN: [&str; 5] = [
    "TokenizersBackend",
    "PreTrainedTokenizer",
    "PythonBackend",
    "MistralCommonBackend",
    "BloomTokenizer",
];
const SPACE: &str = "\u{2581}";
const END_OF_TEXT: &str = "<|endoftext|>";
const QWEN2_WORDS: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
const QWEN3_5_WORDS: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
/// What `fix_mistral_regex` splits by.
const TEKKEN_WORDS: &str = r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+";

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
pub(super) enum Class {
    #[serde(skip)]
    Plain,
    #[serde(rename = "CodeLlamaTokenizer")]
    CodeLlama,
    #[serde(rename = "CohereTokenizer")]
    Cohere,
    #[serde(rename = "GemmaTokenizer")]
    Gemma,
    #[serde(rename = "GPT2Tokenizer")]
    Gpt2,
    #[serde(rename = "GPTNeoXTokenizer")]
    GptNeox,
    #[serde(rename = "LlamaTokenizer")]
    Llama,
    #[serde(rename = "Qwen2Tokenizer")]
    Qwen2,
    #[serde(rename = "Qwen3_5Tokenizer")]
    Qwen3_5,
}

/// `classes.json`, which has what transformers 5.27 knows of the model types that generate text.
#[derive(Deserialize)]
struct Registry {
    /// The model types of each class.
    registered: BTreeMap<String, Vec<String>>,
    /// The model types whose class counts for more than the one that a checkpoint names.
    overriding: Vec<String>,
    /// The model types that `fix_mistral_regex` applies to.
    fixable: Vec<String>,
}

impl Registry {
    fn get() -> Self {
        serde_json::from_str(include_str!("classes.json")).expect("a test reads the file")
    }
}

/// The top level of `tokenizer.json`, or its `model`, with each value still as text.
type Entries<'a> = BTreeMap<&'a str, &'a RawValue>;

impl Class {
    /// As `AutoTokenizer` chooses. `text` is that of `tokenizer.json`.
    pub fn of(settings: &ConfigFile, config: &ConfigFile, text: &str) -> Result<Self> {
        let registry = Registry::get();
        let model_type = config.get::<String>("model_type")?.unwrap_or_default();
        let registered = registry
            .registered
            .iter()
            .find(|(_, types)| types.contains(&model_type));
        let registered = registered.map(|(class, _)| class.as_str());
        let overrides = registry.overriding.contains(&model_type);
        let source = if settings.is_set(KEY) {
            settings
        } else {
            config
        };
        let stated = source.get::<String>(KEY)?;
        let stated = stated
            .as_deref()
            .map(|name| name.strip_suffix("Fast").unwrap_or(name));
        // With code of its own, a checkpoint is taken at its word.
        let has_code = settings
            .json("auto_map")
            .is_some_and(|map| map.is_array() || map.get("AutoTokenizer").is_some());

        let name = match (stated, registered) {
            (None, registered) => registered,
            (Some(_), _) if has_code => stated,
            (Some("LlamaTokenizer"), _) if !overrides && text.contains(r#""ByteLevel""#) => None,
            (Some(_), Some(registered)) if overrides || PLAIN.contains(&registered) => {
                Some(registered)
            }
            (Some(_), _) => stated,
        };
        let Some(name) = name.filter(|name| !PLAIN.contains(name)) else {
            return Ok(Self::Plain);
        };
        match Self::deserialize(json!(name)) {
            Ok(class) => Ok(class),
            // That code is never run, so the file is all that there is to go by.
            Err(_) if has_code => Ok(Self::Plain),
            Err(_) => Err(refusal(settings, name, "is not implemented")),
        }
    }

    /// Those that it has where the files name none.
    pub fn special_tokens(self) -> Vec<(&'static str, &'static str)> {
        let named = |keys: &[&'static str], tokens: &[&'static str]| {
            Vec::from_iter(keys.iter().copied().zip(tokens.iter().copied()))
        };
        let usual = [
            "unk_token",
            "bos_token",
            "eos_token",
            "pad_token",
            "mask_token",
            "cls_token",
            "sep_token",
        ];
        let infilling = [
            "prefix_token",
            "middle_token",
            "suffix_token",
            "eot_token",
            "fill_token",
        ];
        match self {
            Self::Plain => Vec::new(),
            Self::Llama => named(&usual, &["<unk>", "<s>", "</s>"]),
            Self::CodeLlama => [
                Self::Llama.special_tokens(),
                named(
                    &infilling,
                    &["▁<PRE>", "▁<MID>", "▁<SUF>", "▁<EOT>", "<FILL_ME>"],
                ),
            ]
            .concat(),
            Self::Gemma => named(&usual, &["<unk>", "<bos>", "<eos>", "<pad>", "<mask>"]),
            Self::Cohere => named(
                &usual,
                &[
                    "<UNK>",
                    "<BOS_TOKEN>",
                    "<|END_OF_TURN_TOKEN|>",
                    "<PAD>",
                    "<MASK_TOKEN>",
                    "<CLS>",
                    "<SEP>",
                ],
            ),
            Self::Gpt2 => named(&usual, &[END_OF_TEXT; 3]),
            Self::GptNeox => named(
                &usual,
                &[END_OF_TEXT, END_OF_TEXT, END_OF_TEXT, "<|padding|>"],
            ),
            Self::Qwen2 | Self::Qwen3_5 => {
                named(&["unk_token", "eos_token", "pad_token"], &[END_OF_TEXT; 3])
            }
        }
    }

    /// Whether its special tokens forget how the files say that they are matched.
    pub fn resets_special_tokens(self) -> bool {
        matches!(self, Self::Qwen2 | Self::Qwen3_5)
    }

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
        let model = file.get("model").map_or("{}", |model| model.get());
        let model: Entries = serde_json::from_str(model).map_err(invalid)?;
        if !model.contains_key("merges") {
            let name = format!("{self:?}Tokenizer");
            return Err(refusal(
                settings,
                &name,
                "needs a BPE model, which tokenizer.json is not",
            ));
        }
        let has_bytes = matches!(self, Self::Llama | Self::CodeLlama | Self::Gemma);
        let options = json!({
            "type": "BPE",
            "fuse_unk": has_bytes,
            "byte_fallback": has_bytes,
            "unk_token": unknown.filter(|_| has_bytes && self != Self::Llama),
        });
        let model = with(&options, &model, &["vocab", "merges"]).map_err(invalid)?;
        let mut file = file;
        file.insert("model", &model);
        let kept = match self {
            Self::GptNeox | Self::CodeLlama => &["model"][..],
            _ => &["model", "post_processor"],
        };
        let rebuilt = with(&self.steps(settings)?, &file, kept).map_err(invalid)?;
        Ok(Box::<str>::from(rebuilt).into())
    }

    fn steps(self, settings: &ConfigFile) -> Result<Value> {
        let marks_spaces = matches!(self, Self::Llama | Self::CodeLlama);
        let adds_space = settings.get("add_prefix_space")?.unwrap_or(marks_spaces);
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
            Self::Gpt2 => (Value::Null, bytes(true), bytes(true)),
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

fn refusal(settings: &ConfigFile, class: &str, complaint: &str) -> Error {
    let cause = format!(
        "the tokenizer's class, {class}, {complaint}; with \"{KEY}\": \"{}\", tokenizer.json is taken as it is",
        PLAIN[0]
    );
    Error::file(settings.path(), cause)
}

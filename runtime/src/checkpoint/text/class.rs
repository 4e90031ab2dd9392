//! The class that transformers picks for a tokenizer, and its special tokens.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::checkpoint::ConfigFile;
use crate::core::{Error, Result};

pub(super) const KEY: &str = "tokenizer_class";
/// transformers' names for `tokenizer.json` as it is.
const PLAIN: [&str; 5] = [
    "TokenizersBackend",
    "PreTrainedTokenizer",
    "PythonBackend",
    "MistralCommonBackend",
    "BloomTokenizer",
];
const END_OF_TEXT: &str = "<|endoftext|>";

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(super) enum Class {
    #[serde(skip)]
    Plain,
    #[serde(
        rename = "BertTokenizer",
        alias = "DistilBertTokenizer",
        alias = "ElectraTokenizer"
    )]
    Bert,
    #[serde(rename = "CLIPTokenizer")]
    Clip,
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
    #[serde(rename = "MPNetTokenizer")]
    MpNet,
    #[serde(rename = "Qwen2Tokenizer")]
    Qwen2,
    #[serde(rename = "Qwen3_5Tokenizer")]
    Qwen3_5,
    #[serde(rename = "RobertaTokenizer")]
    Roberta,
    #[serde(rename = "T5Tokenizer")]
    T5,
    #[serde(rename = "XLMRobertaTokenizer")]
    XlmRoberta,
}

/// `classes.json`, which has what transformers 5.27 knows of the model types.
#[derive(Deserialize)]
pub(super) struct Registry {
    /// The model types of each class.
    registered: BTreeMap<String, Vec<String>>,
    /// The model types whose class counts for more than the one that a checkpoint names.
    overriding: Vec<String>,
    /// The model types that `fix_mistral_regex` applies to.
    pub fixable: Vec<String>,
}

impl Registry {
    pub fn get() -> Self {
        serde_json::from_str(include_str!("classes.json")).expect("a test reads the file")
    }
}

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
            Self::Bert => named(
                &[
                    "unk_token",
                    "sep_token",
                    "pad_token",
                    "cls_token",
                    "mask_token",
                ],
                &["[UNK]", "[SEP]", "[PAD]", "[CLS]", "[MASK]"],
            ),
            Self::Clip => named(
                &usual,
                &[END_OF_TEXT, "<|startoftext|>", END_OF_TEXT, END_OF_TEXT],
            ),
            Self::Roberta | Self::XlmRoberta => named(
                &usual,
                &["<unk>", "<s>", "</s>", "<pad>", "<mask>", "<s>", "</s>"],
            ),
            Self::MpNet => named(
                &usual,
                &["[UNK]", "<s>", "</s>", "<pad>", "<mask>", "<s>", "</s>"],
            ),
            Self::T5 => named(
                &["unk_token", "eos_token", "pad_token"],
                &["<unk>", "</s>", "<pad>"],
            ),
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

    /// The names of the tokens that it puts before and after a text, whatever `tokenizer.json` says.
    pub fn ends(self) -> Option<[Option<&'static str>; 2]> {
        match self {
            Self::CodeLlama => Some([Some("bos_token"), None]),
            Self::GptNeox => Some([None, None]),
            Self::Bert | Self::MpNet | Self::Roberta => {
                Some([Some("cls_token"), Some("sep_token")])
            }
            Self::Clip | Self::XlmRoberta => Some([Some("bos_token"), Some("eos_token")]),
            Self::T5 => Some([None, Some("eos_token")]),
            _ => None,
        }
    }

    pub fn refusal(self, settings: &ConfigFile, complaint: &str) -> Error {
        refusal(
            settings,
            json!(self).as_str().unwrap_or_default(),
            complaint,
        )
    }
}

fn refusal(settings: &ConfigFile, class: &str, complaint: &str) -> Error {
    let cause = format!(
        "the tokenizer's class, {class}, {complaint}; with \"{KEY}\": \"{}\", tokenizer.json is taken as it is",
        PLAIN[0]
    );
    Error::file(settings.path(), cause)
}

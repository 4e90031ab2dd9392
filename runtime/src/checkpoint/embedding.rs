//! What a sentence-transformers checkpoint does before its model, and after it.

use std::path::{Component, Path};
use std::sync::Arc;

use serde::Deserialize;
use serde_json::{Value, json};

use super::files::list_folder;
use super::text::{TemplateVariables, Tokenizer, check_text};
use super::{
    CONFIG, Checkpoint, ConfigFile, MODULES, SENTENCE_CONFIG, Tensors, is_present, read_text,
};
use crate::core::{Error, Result};

/// Those of the `Transformer` module that would change its result.
const UNIMPLEMENTED: [&str; 8] = [
    "config_args",
    "config_kwargs",
    "model_args",
    "model_kwargs",
    "processing_kwargs",
    "processor_kwargs",
    "tokenizer_args",
    "tokenizer_name_or_path",
];

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Pooling {
    Cls,
    Max,
    Mean,
    #[serde(rename = "mean_sqrt_len_tokens")]
    MeanSqrtLen,
    WeightedMean,
    LastToken,
}

/// Older checkpoints have a switch for each.
const SWITCHES: [(&str, Pooling); 6] = [
    ("pooling_mode_cls_token", Pooling::Cls),
    ("pooling_mode_max_tokens", Pooling::Max),
    ("pooling_mode_mean_tokens", Pooling::Mean),
    ("pooling_mode_mean_sqrt_len_tokens", Pooling::MeanSqrtLen),
    ("pooling_mode_weightedmean_tokens", Pooling::WeightedMean),
    ("pooling_mode_lasttoken", Pooling::LastToken),
];

/// What follows the pooling.
#[derive(Debug)]
pub(crate) enum Module {
    Normalize,
    Dense {
        weight: Vec<f32>,
        bias: Vec<f32>,
        has_tanh: bool,
    },
}

#[derive(Deserialize)]
struct Listed {
    path: String,
    #[serde(rename = "type")]
    class: String,
}

/// How a checkpoint turns a text into tokens, and their hidden states into one vector.
#[derive(Clone, Debug)]
pub struct EmbeddingConfig {
    tokenizer: Tokenizer,
    max_tokens: usize,
    /// It goes before every text.
    prompt: String,
    /// If the text is a chat's message, whether its content is a list of parts.
    is_structured: Option<bool>,
    /// Their results lie side by side.
    pub(crate) pooling: Vec<Pooling>,
    /// How many of the first tokens are not pooled.
    pub(crate) skipped: usize,
    pub(crate) modules: Arc<[Module]>,
    pub(crate) truncate_dim: Option<usize>,
}

impl Checkpoint {
    /// sentence-transformers saves its files beside an adapter, without the base model.
    fn modules_folder(&self) -> &Path {
        let own = self.own_adapter.as_deref();
        own.filter(|it| is_present(&it.join(MODULES)))
            .unwrap_or(self.folder())
    }
}

impl EmbeddingConfig {
    /// Without a `modules.json`, a causal language model gives its last token, and any other the mean.
    pub fn open(checkpoint: &Checkpoint) -> Result<Self> {
        let (folder, config, tokenizer) = (
            checkpoint.modules_folder(),
            checkpoint.config(),
            checkpoint.tokenizer()?,
        );
        let limits = [
            tokenizer.settings().json("model_max_length"),
            config.json("max_position_embeddings"),
        ];
        let class = config.json("architectures").and_then(|all| all[0].as_str());
        let is_causal = class.is_some_and(|class| class.ends_with("ForCausalLM"));
        let mut own = Self {
            max_tokens: limits
                .into_iter()
                .filter_map(|it| it?.as_u64())
                .min()
                .map_or(usize::MAX, |it| it as usize),
            tokenizer,
            prompt: String::new(),
            is_structured: None,
            pooling: vec![if is_causal {
                Pooling::LastToken
            } else {
                Pooling::Mean
            }],
            skipped: 0,
            modules: Arc::default(),
            truncate_dim: None,
        };
        if Self::is_stated(checkpoint) {
            own.read_modules(folder)?;
        }
        Ok(own)
    }

    /// Whether the checkpoint was saved by sentence-transformers.
    pub fn is_stated(checkpoint: &Checkpoint) -> bool {
        is_present(&checkpoint.modules_folder().join(MODULES))
    }

    /// The most tokens of a text. The rest is cut off.
    pub fn max_tokens(&self) -> usize {
        self.max_tokens
    }

    /// Whether the vectors have a length of 1.
    pub fn normalizes(&self) -> bool {
        matches!(self.modules.last(), Some(Module::Normalize))
    }

    /// The tokens that the model reads for a text of at most 1 MiB.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        check_text(text)?;
        if self.is_structured.is_none() {
            return self
                .tokenizer
                .encode_within(&format!("{}{text}", self.prompt), self.max_tokens);
        }
        let mut tokens = self.encode_message(text)?;
        if tokens.len() > self.max_tokens {
            // The template's end stays, which is what two different messages have in common.
            let (first, second) = (self.encode_message("0")?, self.encode_message("1 2 3 4")?);
            let common = first
                .iter()
                .rev()
                .zip(second.iter().rev())
                .take_while(|(a, b)| a == b)
                .count();
            let end = if common < first.len().min(second.len()) {
                common.min(self.max_tokens)
            } else {
                0
            };
            tokens.truncate(self.max_tokens - end);
            tokens.extend(&first[first.len() - end..]);
        }
        Ok(tokens)
    }

    fn encode_message(&self, text: &str) -> Result<Vec<u32>> {
        let message = |role, text: &str| match self.is_structured {
            Some(true) => json!({"role": role, "content": [{"type": "text", "text": text}]}),
            _ => json!({"role": role, "content": text}),
        };
        let system = (!self.prompt.is_empty()).then(|| message("system", &self.prompt));
        let messages = Vec::from_iter(system.into_iter().chain([message("user", text)]));
        let variables =
            TemplateVariables::from_iter([("add_generation_prompt".into(), false.into())]);
        self.tokenizer
            .encode_without_special_tokens(&self.tokenizer.render_chat(&messages, &variables)?)
    }

    fn read_modules(&mut self, folder: &Path) -> Result<()> {
        let path = folder.join(MODULES);
        let listed: Vec<Listed> =
            serde_json::from_str(&read_text(&path)?).map_err(|cause| Error::file(&path, cause))?;
        if let Some(settings) = ConfigFile::open_if_present(&folder.join(SENTENCE_CONFIG))? {
            self.read_prompt(&settings)?;
        }
        let (mut modules, mut width) = (Vec::new(), None);
        for (
            index,
            Listed {
                path: inside,
                class,
            },
        ) in listed.iter().enumerate()
        {
            if !Path::new(inside)
                .components()
                .all(|part| matches!(part, Component::Normal(_)))
            {
                return Err(Error::file(
                    &path,
                    format!("{inside:?} is no folder inside the checkpoint's"),
                ));
            }
            let (own, name) = (
                folder.join(inside),
                class
                    .strip_prefix("sentence_transformers.")
                    .and_then(|it| it.rsplit('.').next()),
            );
            match (index, name) {
                (0, Some("Transformer")) if inside.is_empty() => self.read_transformer(folder)?,
                (1, Some("Pooling")) => self.read_pooling(&ConfigFile::open(&own.join(CONFIG))?)?,
                (2.., Some("Dense")) => modules.push(dense(&own, &mut width)?),
                (2.., Some("Normalize")) => {
                    ConfigFile::open_if_present(&own.join(CONFIG))?
                        .iter()
                        .try_for_each(check_ports)?;
                    modules.push(Module::Normalize);
                }
                _ => {
                    return Err(Error::file(
                        &path,
                        format!("module {index}, {class} in {inside:?}, is not implemented there"),
                    ));
                }
            }
        }
        self.modules = modules.into();
        match listed.len() {
            2.. => Ok(()),
            _ => Err(Error::file(
                &path,
                "it lists no Pooling after a Transformer",
            )),
        }
    }

    fn read_prompt(&mut self, settings: &ConfigFile) -> Result<()> {
        expect(settings, "model_type", "SentenceTransformer")?;
        self.truncate_dim = settings.decode("truncate_dim", "a count")?;
        if let Some(name) = settings.get::<String>("default_prompt_name")? {
            let prompt = settings
                .json("prompts")
                .and_then(|prompts| prompts[&name].as_str());
            self.prompt = prompt
                .ok_or_else(|| settings.mismatch("default_prompt_name", "one of the `prompts`"))?
                .into();
        }
        Ok(())
    }

    fn read_transformer(&mut self, folder: &Path) -> Result<()> {
        let Some(name) = list_folder(folder)?
            .into_iter()
            .find(|name| is_of_module(name))
        else {
            return Ok(());
        };
        let settings = ConfigFile::open(&folder.join(name))?;
        if let Some(key) = UNIMPLEMENTED.into_iter().find(|key| settings.is_set(key)) {
            return Err(settings.error_at(key, "is not implemented"));
        }
        expect(&settings, "transformer_task", "feature-extraction")?;
        expect(&settings, "module_output_name", "token_embeddings")?;
        let modalities = settings.json("modality_config").unwrap_or(&Value::Null);
        if let Some(used) = modalities.get("message").or(modalities.get("text"))
            && (used["method"] != "forward" || used["method_output_name"] != "last_hidden_state")
        {
            return Err(settings.error_at(
                "modality_config",
                "is implemented only for the `last_hidden_state` of `forward`",
            ));
        }
        self.is_structured = modalities
            .get("message")
            .map(|message| message["format"] == "structured");
        self.max_tokens = settings
            .decode("max_seq_length", "a count")?
            .unwrap_or(self.max_tokens);
        if settings.is_set("do_lower_case") {
            self.tokenizer = self.tokenizer.lower_cased()?;
        }
        Ok(())
    }

    fn read_pooling(&mut self, settings: &ConfigFile) -> Result<()> {
        let wanted = "one of cls, max, mean, mean_sqrt_len_tokens, weightedmean and lasttoken";
        self.pooling = settings.one_or_many("pooling_mode", wanted)?;
        if self.pooling.is_empty() {
            self.pooling.extend(
                SWITCHES
                    .iter()
                    .filter(|(key, _)| settings.is_set(key))
                    .map(|&(_, mode)| mode),
            );
            self.pooling
                .extend(self.pooling.is_empty().then_some(Pooling::Mean));
        }
        if settings.get("include_prompt")? == Some(false)
            && !self.prompt.is_empty()
            && self.is_structured.is_none()
        {
            let tokens = self.encode("")?;
            self.skipped = tokens.len()
                - usize::from(
                    tokens
                        .last()
                        .is_some_and(|&last| !self.tokenizer.is_text(last)),
                );
        }
        Ok(())
    }
}

/// `width` is that of the last `Dense` before it, and then its own.
fn dense(folder: &Path, width: &mut Option<usize>) -> Result<Module> {
    let (key, config) = (
        "activation_function",
        ConfigFile::open(&folder.join(CONFIG))?,
    );
    check_ports(&config)?;
    if config.is_set("use_residual") {
        return Err(config.error_at("use_residual", "is not implemented"));
    }
    let activations = [
        "torch.nn.modules.activation.Tanh",
        "torch.nn.modules.linear.Identity",
    ];
    let activation = config.get(key)?.unwrap_or(activations[0].to_owned());
    config.one_of(key, &activation, &activations)?;
    let count = |key| {
        config
            .decode::<usize>(key, "a count")?
            .filter(|&it| it > 0)
            .ok_or_else(|| config.missing(key, &[]))
    };
    let (inputs, outputs) = (count("in_features")?, count("out_features")?);
    if let Some(before) = width.replace(outputs).filter(|&before| before != inputs) {
        return Err(config.mismatch(
            "in_features",
            &format!("{before}, as the module before it gives"),
        ));
    }
    let tensors = Tensors::open(folder, &config)?;
    let read = |name: &str, shape: &[usize]| match tensors.by_name.get(name).map(|it| it.get()) {
        Some(tensor) if tensor.shape == shape => {
            tensor.readable_type(name).map(|_| tensor.values())
        }
        _ => Err(Error::file(
            folder,
            format!("its weights have no `{name}` of the shape {shape:?}"),
        )),
    };
    Ok(Module::Dense {
        weight: read("linear.weight", &[outputs, inputs])?,
        bias: match config.get("bias")? {
            Some(false) => vec![0.0; outputs],
            _ => read("linear.bias", &[outputs])?,
        },
        has_tanh: activation == activations[0],
    })
}

fn check_ports(settings: &ConfigFile) -> Result<()> {
    ["module_input_name", "module_output_name"]
        .into_iter()
        .try_for_each(|key| expect(settings, key, "sentence_embedding"))
}

fn expect(settings: &ConfigFile, key: &str, only: &str) -> Result<()> {
    settings
        .get::<String>(key)?
        .map_or(Ok(()), |value| settings.one_of(key, &value, &[only]))
}

/// Whether a file holds a module's settings or weights, as `sentence_bert_config.json` and `2_Dense/model.safetensors` do.
pub(super) fn is_of_module(path: &str) -> bool {
    match path.split_once('/') {
        None => path.starts_with("sentence_") && path.ends_with("_config.json"),
        Some((folder, name)) => {
            folder.starts_with(|first: char| first.is_ascii_digit())
                && [CONFIG, "model.safetensors"].contains(&name)
        }
    }
}

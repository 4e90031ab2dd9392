//! A diffusers pipeline: the folders beside its transformer, and how its class wires them together.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde::Deserialize;

use super::hub::{Hub, Snapshot};
use super::text::{Message, TemplateVariables, Tokenizer};
use super::{
    CONFIG, Checkpoint, ConfigFile, Hooks, PIPELINE, SCHEDULER, TRANSFORMER, WIRING, is_present,
    read_text,
};
use crate::core::{Error, Result};

/// What a pipeline's code knows, and none of its files says. `pipelines.json` has it for each `_class_name`.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Wiring {
    pub steps: usize,
    pub guidance: f32,
    pub size: usize,
    /// Whether guidance is against the empty prompt, and no input of the transformer.
    #[serde(default)]
    pub classifier_free: bool,
    /// By the transformer's names for them.
    pub inputs: BTreeMap<String, Conditioning>,
}

/// How a prompt becomes one of the transformer's inputs.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Conditioning {
    pub encoder: String,
    pub tokenizer: String,
    /// What the prompt is cut or padded to. By default the tokenizer's `model_max_length`.
    tokens: Option<usize>,
    /// The template's variables, if the prompt is a chat's message.
    chat: Option<TemplateVariables>,
    /// Of an encoder, which sees the padding. By default the one that its entry declares.
    pub result: Option<String>,
    /// Of a language model, which does not. Their outputs lie side by side.
    #[serde(default)]
    pub layers: Vec<String>,
    /// The least value of some keys in the encoder's config.
    #[serde(default)]
    pub at_least: BTreeMap<String, i64>,
    /// Of the encoder's tensors in an adapter. The first is that of its settings too.
    #[serde(default)]
    pub adapter_prefixes: Vec<String>,
}

/// A prompt's tokens, and the position at which their padding starts.
pub(crate) struct Padded(pub Vec<u32>, pub usize);

impl Conditioning {
    pub fn length(&self, tokenizer: &Tokenizer) -> Result<usize> {
        let (settings, key) = (tokenizer.settings(), "model_max_length");
        self.tokens.map_or_else(
            || {
                settings
                    .decode(key, "a count")?
                    .ok_or_else(|| settings.missing(key, &[]))
            },
            Ok,
        )
    }

    pub fn encode(&self, tokenizer: &Tokenizer, prompt: &str) -> Result<Padded> {
        let (settings, length) = (tokenizer.settings(), self.length(tokenizer)?);
        if settings
            .json("padding_side")
            .is_some_and(|side| side != "right")
        {
            return Err(settings.mismatch("padding_side", "\"right\""));
        }
        let pad = tokenizer
            .named("pad_token")
            .ok_or_else(|| settings.missing("pad_token", &[]))?;
        let text = match &self.chat {
            Some(variables) => {
                &tokenizer.render_chat(&[Message::user(prompt).to_json()], variables)?
            }
            None => prompt,
        };
        let mut tokens = tokenizer.encode_within(text, length)?;
        let padding = tokens.len();
        tokens.resize(length, pad);
        Ok(Padded(tokens, padding))
    }
}

impl Checkpoint {
    /// The folder above its own.
    fn pipeline_folder(&self) -> Result<PathBuf> {
        let folder =
            std::path::absolute(&self.folder).map_err(|cause| Error::file(&self.folder, cause))?;
        Ok(folder.parent().unwrap_or(&folder).to_owned())
    }

    /// The scheduler's config of the pipeline that holds this folder, and the pipeline's own if it has one.
    pub(crate) fn pipeline(&self) -> Result<(ConfigFile, Option<ConfigFile>)> {
        let root = self.pipeline_folder()?;
        let Some(scheduler) = ConfigFile::open_if_present(&root.join(SCHEDULER))? else {
            let cause = format!(
                "denoising needs a pipeline's folder, which has {SCHEDULER} beside {TRANSFORMER}/"
            );
            return Err(Error::file(&self.folder, cause));
        };
        Ok((
            scheduler,
            ConfigFile::open_if_present(&root.join(PIPELINE))?,
        ))
    }

    /// That pipeline's `model_index.json`, and its wiring.
    pub(crate) fn wiring(&self) -> Result<(ConfigFile, Wiring)> {
        let root = self.pipeline_folder()?;
        let (index, own) = (ConfigFile::open(&root.join(PIPELINE))?, root.join(WIRING));
        if is_present(&own) {
            let wiring = serde_json::from_str(&read_text(&own)?)
                .map_err(|cause| Error::file(&own, cause))?;
            return Ok((index, wiring));
        }
        let mut known: BTreeMap<String, Wiring> =
            serde_json::from_str(include_str!("pipelines.json")).expect("a test reads the file");
        let class: String = index.require("_class_name")?;
        index.one_of(
            "_class_name",
            &class,
            &Vec::from_iter(known.keys().map(String::as_str)),
        )?;
        Ok((index, known.remove(&class).expect("it is one of them")))
    }

    /// One of that pipeline's models. Without `weights`, only its config is downloaded and read.
    pub(crate) fn part(&self, index: &ConfigFile, name: &str, weights: bool) -> Result<Self> {
        self.with_part(index, name, |folder, snapshot| match weights {
            true => Self::open_folder(None, folder, snapshot, Hooks::default()),
            false => Self::of_config(ConfigFile::open(&folder.join(CONFIG))?, folder),
        })
    }

    /// One of that pipeline's tokenizers.
    pub(crate) fn part_tokenizer(&self, index: &ConfigFile, name: &str) -> Result<Tokenizer> {
        let class = index.json(name).and_then(|entry| entry[1].as_str());
        self.with_part(index, name, |folder, _| {
            Tokenizer::read_as(folder, &ConfigFile::empty(&folder.join(CONFIG)), class)
        })
    }

    fn with_part<T>(
        &self,
        index: &ConfigFile,
        name: &str,
        read: impl FnOnce(&Path, Option<&Snapshot>) -> Result<T>,
    ) -> Result<T> {
        let is_folder = name
            .chars()
            .all(|it| it.is_ascii_alphanumeric() || it == '_');
        if !is_folder || !index.json(name).is_some_and(|entry| entry[1].is_string()) {
            return Err(Error::file(
                index.path(),
                format!("the pipeline has no part `{name}`"),
            ));
        }
        let Some(id) = &self.hub_id else {
            return read(&self.pipeline_folder()?.join(name), None);
        };
        let hub = Hub::from_env()?;
        let snapshot = hub.snapshot(id)?.of_part(name);
        snapshot.fetch_settings()?;
        read(&snapshot.folder(), Some(&snapshot))
    }
}

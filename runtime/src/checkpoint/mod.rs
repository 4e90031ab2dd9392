//! Checkpoints as they are published: a config and safetensors files, in a folder or on the hub.

pub(crate) mod adapter;
mod config;
pub(crate) mod embedding;
mod files;
mod generation;
pub(crate) mod hub;
mod layout;
mod open;
pub(crate) mod pipeline;
mod quantized;
mod random;
mod scheme;
mod tensors;
#[cfg(test)]
mod tests;
pub(crate) mod text;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use self::adapter::{Adapter, Update};
use self::hub::ModelId;
use self::layout::Layout;
use self::text::Tokenizer;
use crate::core::{AdaptedPart, Dtype, Result};

pub use self::config::{ConfigFile, ConfigValue};
pub(crate) use self::files::{
    ADAPTER_CONFIG, ADAPTER_WEIGHTS, ADDED_TOKENS, BPE_MERGES, BPE_VOCABULARY, CONFIG,
    JINJA_TEMPLATE, JSON_TEMPLATE, MODULES, PIPELINE, SCHEDULER, SENTENCE_CONFIG, SETTINGS,
    SPECIAL_TOKENS, TOKENIZER, TOKENIZER_CONFIG, TOOL_TEMPLATE, TRANSFORMER, VOCABULARIES, WIRING,
    WORDPIECE_VOCABULARY, is_present, open_regular, read_text,
};
pub use self::generation::GenerationConfig;
pub(crate) use self::open::Hooks;
pub(crate) use self::quantized::{Grid, QuantizedTensor};
pub(crate) use self::scheme::{InputScale, LayerScheme, Scheme};
pub(crate) use self::tensors::{StoredTensor, TensorRef, Tensors};

/// A model's config and its weights, which are mapped and not yet read.
#[derive(Clone, Debug)]
pub struct Checkpoint {
    /// What another process on this machine would open.
    source: PathBuf,
    folder: PathBuf,
    /// With its commit, if the folder is in the hub's cache.
    hub_id: Option<ModelId>,
    config: ConfigFile,
    scheme: Option<Arc<Scheme>>,
    /// `None` for a bare config.
    tensors: Option<Arc<Tensors>>,
    /// The folder of the adapter that comes with it.
    own_adapter: Option<PathBuf>,
    changes: Arc<Changes>,
    tokenizer: Arc<OnceLock<Tokenizer>>,
}

/// How one model, with its adapters, reads a checkpoint otherwise than by its tensors' names.
#[derive(Debug, Default)]
pub(crate) struct Changes {
    /// The tied weights that have a tensor of their own after all.
    pub untied: Arc<[String]>,
    /// By the weight's name in the model.
    pub updates: BTreeMap<String, Vec<Update>>,
    /// One for each adapter.
    pub digests: Vec<u64>,
    pub warnings: Vec<String>,
}

impl Checkpoint {
    /// Other files in the folder speak only of its `config.json`.
    fn of_config(config: ConfigFile, folder: &Path) -> Result<Self> {
        let described = config.path().ends_with(CONFIG).then_some(folder);
        Ok(Self {
            source: config.path().to_owned(),
            folder: folder.to_owned(),
            hub_id: None,
            scheme: Scheme::read(&config, described)?.map(Arc::new),
            config,
            tensors: None,
            own_adapter: None,
            changes: Arc::default(),
            tokenizer: Arc::default(),
        })
    }

    pub(crate) fn scheme(&self) -> Option<&Scheme> {
        self.scheme.as_deref()
    }

    /// The model's `config.json`.
    pub fn config(&self) -> &ConfigFile {
        &self.config
    }

    /// The folder that holds the files.
    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// Whether this is a config alone, without weights.
    pub fn is_bare_config(&self) -> bool {
        self.tensors.is_none()
    }

    /// An adapter may bring a tokenizer of its own.
    pub(crate) fn text_folder(&self) -> &Path {
        let own = self.own_adapter.as_deref();
        let mut names = VOCABULARIES.into_iter().chain([TOKENIZER]);
        own.filter(|it| names.any(|name| is_present(&it.join(name))))
            .unwrap_or(&self.folder)
    }

    /// Read once, for all clones.
    pub(crate) fn tokenizer(&self) -> Result<Tokenizer> {
        if let Some(tokenizer) = self.tokenizer.get() {
            return Ok(tokenizer.clone());
        }
        let tokenizer = Tokenizer::read(self.text_folder(), &self.config)?;
        Ok(self.tokenizer.get_or_init(|| tokenizer).clone())
    }

    /// Each file that a run with these adapters reads, or would read if it were there.
    #[doc(hidden)]
    pub fn files<'a>(&'a self, adapters: impl Iterator<Item = &'a Path>) -> Vec<PathBuf> {
        let mut files = vec![self.config.path().to_owned()];
        if self.config.path().ends_with(CONFIG) {
            let names = SETTINGS
                .map(String::from)
                .into_iter()
                .chain(Layout::first_choices());
            files.extend(names.map(|name| self.folder.join(name)));
            files.extend(VOCABULARIES.map(|name| self.folder.join(name)));
            files.extend(SETTINGS.map(|name| self.text_folder().join(name)));
        }
        if self.config.is_from_diffusers() {
            files.extend(
                [PIPELINE, SCHEDULER, WIRING].map(|name| self.folder.join("..").join(name)),
            );
        }
        files.extend(
            self.tensors
                .iter()
                .flat_map(|it| it.paths())
                .map(Path::to_owned),
        );
        for adapter in adapters
            .chain(self.own_adapter.as_deref())
            .map(Adapter::file_at)
        {
            files.extend([adapter.with_file_name(ADAPTER_CONFIG), adapter]);
        }
        files
    }

    /// The type that the config states, or else that of the largest tensor of floats. Without either
    /// it is f32, or bf16 for diffusers, whose configs never state one.
    pub(crate) fn dtype(&self) -> Result<Dtype> {
        for key in [
            "dtype",
            "torch_dtype",
            "text_config?.dtype",
            "text_config?.torch_dtype",
        ] {
            if let Some(name) = self.config.get::<String>(key)? {
                let refuse = |cause| self.config.error_at(key, &format!("is {name:?}: {cause}"));
                return name.parse().map_err(refuse);
            }
        }
        let tensors = self.tensor_names().filter_map(|name| self.tensor(name));
        let floats = tensors.filter_map(|tensor| Some((tensor.bytes.len(), tensor.float_type()?)));
        Ok(match floats.max_by_key(|&(bytes, _)| bytes) {
            Some((_, dtype)) => dtype,
            None if self.config.is_from_diffusers() => Dtype::Bf16,
            None => Dtype::F32,
        })
    }

    /// Its own adapter, unless that is among these, and then these, each with its scale.
    pub(crate) fn open_adapters(
        &self,
        given: &[(PathBuf, f32)],
        part: &AdaptedPart,
    ) -> Result<Vec<Adapter>> {
        let real = |path: &Path| Adapter::file_at(path).canonicalize().ok();
        let own = self.own_adapter.iter();
        let own = own.filter(|own| !given.iter().any(|(path, _)| real(path) == real(own)));
        let all = own
            .map(|own| (own.join(ADAPTER_WEIGHTS), 1.0))
            .chain(given.iter().cloned());
        all.map(|(path, scale)| Adapter::open(&path, scale, &self.config, part))
            .collect()
    }

    pub(crate) fn tensors(&self) -> Option<&Arc<Tensors>> {
        self.tensors.as_ref()
    }

    pub(crate) fn changes(&self) -> &Changes {
        &self.changes
    }

    pub(crate) fn changed(&self, tensors: Arc<Tensors>, changes: Changes) -> Self {
        Self {
            tensors: Some(tensors),
            changes: Arc::new(changes),
            ..self.clone()
        }
    }

    /// What the adapters add to the weight that the model calls `name`.
    pub(crate) fn updates(&self, name: &str) -> &[Update] {
        self.changes.updates.get(name).map_or(&[], Vec::as_slice)
    }

    pub(crate) fn source(&self) -> &Path {
        &self.source
    }

    /// Tells checkpoints apart wherever they lie, by each tensor's name, shape and first bytes.
    pub(crate) fn weights_digest(&self) -> u64 {
        const SAMPLE_BYTES: usize = 1024;
        let mut digest = xxhash_rust::xxh3::Xxh3::new();
        for (name, tensor) in self
            .tensor_names()
            .filter_map(|name| Some((name, self.tensor(name)?)))
        {
            digest.update(format!("{name} {:?} {:?}", tensor.dtype, tensor.shape).as_bytes());
            digest.update(&tensor.bytes[..tensor.bytes.len().min(SAMPLE_BYTES)]);
            self.release_pages();
        }
        digest.digest()
    }

    pub(crate) fn tensor(&self, name: &str) -> Option<StoredTensor<'_>> {
        Some(self.tensors.as_ref()?.by_name.get(name)?.get())
    }

    pub(crate) fn release_pages(&self) {
        self.tensors
            .iter()
            .for_each(|tensors| tensors.release_pages());
    }

    /// Each tensor's name and shape.
    #[doc(hidden)]
    pub fn shapes(&self) -> impl Iterator<Item = (&str, &[usize])> {
        let tensors = self.tensor_names().filter_map(|name| self.tensor(name));
        tensors.map(|tensor| (tensor.name, tensor.shape))
    }

    pub(crate) fn tensor_names(&self) -> impl Iterator<Item = &str> {
        let names = self
            .tensors
            .iter()
            .flat_map(|tensors| tensors.by_name.keys());
        names.map(String::as_str)
    }
}

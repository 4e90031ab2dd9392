//! From what a user names to a checkpoint: a folder, a config alone, or a model on the hub.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::Checkpoint;
use super::config::ConfigFile;
use super::files::{
    ADAPTER_CONFIG, ADAPTER_WEIGHTS, CONFIG, QUANTIZATION_CONFIG, TRANSFORMER, is_present,
};
use super::tensors::Tensors;
use crate::checkpoint::hub::{Hub, ModelId, Snapshot};
use crate::core::{Error, Result};

/// What the caller does when a checkpoint has to be downloaded.
#[derive(Clone, Copy)]
pub(crate) struct Hooks<'a> {
    /// Looks at a checkpoint that has all its files but the weights.
    pub check: &'a dyn Fn(&Checkpoint) -> Result<()>,
    pub around_download: fn(Download) -> Result<Checkpoint>,
}

type Download<'a> = &'a dyn Fn() -> Result<Checkpoint>;

impl Default for Hooks<'_> {
    fn default() -> Self {
        Self {
            check: &|_| Ok(()),
            around_download: |download| download(),
        }
    }
}

enum Source {
    Config(PathBuf),
    Folder(PathBuf),
    Hub(ModelId),
}

impl Source {
    /// What exists on disk comes first.
    fn of(source: &str) -> Result<Self> {
        let path = Path::new(source);
        let is_json = source.to_ascii_lowercase().ends_with(".json");
        if path.is_dir() {
            let transformer = path.join(TRANSFORMER);
            let is_pipeline = !is_present(&path.join(CONFIG)) && is_present(&transformer);
            Ok(Self::Folder(if is_pipeline {
                transformer
            } else {
                path.to_owned()
            }))
        } else if path.is_file() && is_json {
            Ok(Self::Config(path.to_owned()))
        } else if path.exists() {
            let cause = "expected a checkpoint's folder, or a config whose name ends in .json";
            Err(Error::file(path, cause))
        } else if let Some(id) = ModelId::parse(source).filter(|_| !is_json) {
            Ok(Self::Hub(id))
        } else {
            let cause = "no such folder or file, and not a Hugging Face id (owner/name)";
            Err(Error::file(path, cause))
        }
    }
}

impl Checkpoint {
    pub(crate) fn open_with(source: &str, hooks: Hooks) -> Result<Self> {
        Self::open_under(None, source, hooks)
    }

    /// Like [`Self::open`], but only the config is downloaded, and only the config need exist.
    #[doc(hidden)]
    pub fn open_without_weights(source: &str) -> Result<Self> {
        let folder = match Source::of(source)? {
            Source::Config(_) => return Self::open_with(source, Hooks::default()),
            Source::Folder(folder) => folder,
            Source::Hub(id) => {
                let hub = Hub::from_env()?;
                let snapshot = hub.snapshot(&id)?;
                snapshot.fetch_only(&[CONFIG, QUANTIZATION_CONFIG])?;
                snapshot.folder()
            }
        };
        let bare = Self::of_config(ConfigFile::open(&folder.join(CONFIG))?, &folder)?;
        // Which layers are quantised is surest from the tensors' types.
        let whole = bare.scheme().and_then(|_| bare.clone().with_tensors().ok());
        Ok(whole.unwrap_or(bare))
    }

    fn with_tensors(mut self) -> Result<Self> {
        let tensors = Tensors::open(&self.folder, &self.config)?;
        self.tensors = Some(Arc::new(match self.scheme {
            Some(_) => tensors.name_codes()?,
            None => tensors,
        }));
        self.config.tensors.clone_from(&self.tensors);
        self.refuse_activation_scales().map(|()| self)
    }

    /// `adapter` is the folder of the one that has named `source` as its base.
    fn open_under(adapter: Option<&Path>, source: &str, hooks: Hooks) -> Result<Self> {
        match Source::of(source)? {
            Source::Config(path) => {
                Self::of_config(ConfigFile::open(&path)?, path.parent().unwrap_or(&path))
            }
            Source::Folder(folder) => Self::open_folder(adapter, &folder, None, hooks),
            Source::Hub(id) => {
                (hooks.around_download)(&|| Self::download(adapter, &Hub::from_env()?, &id, hooks))
            }
        }
    }

    pub(super) fn download(
        adapter: Option<&Path>,
        hub: &Hub,
        id: &ModelId,
        hooks: Hooks,
    ) -> Result<Self> {
        let snapshot = hub.snapshot(id)?;
        snapshot.fetch_settings()?;
        let checkpoint = Self::open_folder(adapter, &snapshot.folder(), Some(&snapshot), hooks)?;
        if let Err(cause) = snapshot.record() {
            tracing::info!(%cause, "a read-only cache cannot keep the revision");
        }
        Ok(checkpoint)
    }

    pub(super) fn open_folder(
        adapter: Option<&Path>,
        folder: &Path,
        snapshot: Option<&Snapshot>,
        hooks: Hooks,
    ) -> Result<Self> {
        let has_config = is_present(&folder.join(CONFIG));
        let peft = match adapter {
            Some(_) => None,
            None => ConfigFile::open_if_present(&folder.join(ADAPTER_CONFIG))?,
        };
        let fetch_adapter = || snapshot.map_or(Ok(()), |it| it.fetch_present(&[ADAPTER_WEIGHTS]));

        // As in transformers, an adapter goes onto the model beside it only in a local folder.
        let base = peft.as_ref().filter(|_| snapshot.is_some() || !has_config);
        let base = base
            .map(|peft| peft.get::<String>("base_model_name_or_path"))
            .transpose()?;
        if let Some(base) = base.flatten().filter(|base| !base.is_empty()) {
            let in_base = |error| {
                Error::file(
                    &folder.join(ADAPTER_CONFIG),
                    format!("its base model: {error}"),
                )
            };
            let base = Self::open_under(Some(folder), &base, hooks).map_err(in_base)?;
            fetch_adapter()?;
            let source = snapshot.map_or(folder.to_owned(), |it| it.pinned_id().to_string().into());
            return Ok(Self { source, ..base });
        }
        if !has_config {
            let cause = "not a checkpoint: expected config.json and safetensors weights";
            return Err(Error::file(folder, cause));
        }

        let mut checkpoint = Self::of_config(ConfigFile::open(&folder.join(CONFIG))?, folder)?;
        // diffusers looks for no adapter.
        let own = peft.filter(|_| !checkpoint.config.is_from_diffusers());
        checkpoint.own_adapter = adapter.or(own.map(|_| folder)).map(Path::to_owned);
        (checkpoint.source, checkpoint.hub_id) =
            (folder.to_owned(), snapshot.map(Snapshot::pinned_id));
        if let Some(snapshot) = snapshot {
            (hooks.check)(&checkpoint)?;
            snapshot.fetch_weights(&checkpoint.config)?;
        }
        if checkpoint.own_adapter.as_deref() == Some(folder) {
            fetch_adapter()?;
        }
        checkpoint.with_tensors()
    }
}

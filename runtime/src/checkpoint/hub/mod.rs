//! Brings a model from the Hugging Face hub into the cache that Python's libraries use too.

mod client;
#[cfg(test)]
mod tests;

use std::path::{Path, PathBuf};
use std::time::Duration;

use hf_hub::{Cache, CacheRepo};

use super::tensors::{INDEX, Layout, list_folder};
use super::{CONFIG, GENERATION_CONFIG, QUANTIZATION_CONFIG};
use crate::{Error, Result};
use client::{Client, Listing};

const TOKENIZER: &str = "tokenizer.json";

/// Everything but weights that is read from a checkpoint.
const SMALL_FILES: [&str; 9] = [
    CONFIG,
    GENERATION_CONFIG,
    QUANTIZATION_CONFIG,
    INDEX,
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    TOKENIZER,
];

/// Whether `source` has the form `owner/name`.
pub(super) fn is_id(source: &str) -> bool {
    let is_name = |part: &str| {
        let allowed = |c: char| c.is_ascii_alphanumeric() || "-_.".contains(c);
        !part.is_empty() && !part.starts_with('.') && part.chars().all(allowed)
    };
    let parts = source.split_once('/');
    parts.is_some_and(|(owner, name)| is_name(owner) && is_name(name))
}

pub(super) struct Hub {
    cache: Cache,
    /// `None` when offline.
    client: Option<Client>,
}

impl Hub {
    pub fn from_env() -> Result<Self> {
        Self::from_variables(|name| std::env::var(name).ok().filter(|value| !value.is_empty()))
    }

    /// Reads the variables of Python's `huggingface_hub`, with the same precedence.
    fn from_variables(variable: impl Fn(&str) -> Option<String>) -> Result<Self> {
        let folder = |name| variable(name).map(PathBuf::from);
        let home = folder("HF_HOME")
            .or_else(|| Some(folder("XDG_CACHE_HOME")?.join("huggingface")))
            .or_else(|| Some(std::env::home_dir()?.join(".cache/huggingface")))
            .ok_or_else(|| Error::Hub("there is no home folder; set HF_HOME".into()))?;
        let home_cache = Cache::new(home.join("hub"));
        let token = variable("HF_TOKEN").or_else(|| home_cache.token());
        let endpoint = variable("HF_ENDPOINT").unwrap_or("https://huggingface.co".into());
        let patience = variable("HF_HUB_DOWNLOAD_TIMEOUT").and_then(|text| text.parse().ok());
        let patience = Duration::from_secs(patience.unwrap_or(30u32).into());
        let offline = variable("HF_HUB_OFFLINE")
            .is_some_and(|text| ["1", "on", "yes", "true"].contains(&&*text.to_lowercase()));
        Ok(Self {
            cache: folder("HF_HUB_CACHE").map_or(home_cache, Cache::new),
            client: (!offline).then(|| Client::new(&endpoint, token, patience)),
        })
    }

    /// The folder of the model `id`. A model that is whole in the cache needs no network.
    pub fn fetch(&self, id: &str) -> Result<PathBuf> {
        let repo = self.cache.model(id.to_owned());
        match cached_weights(&repo) {
            Some(folder) if folder.join(TOKENIZER).exists() => Ok(folder),
            // Python may have fetched the weights alone, and they serve without a tokenizer.
            Some(folder) => Ok(self.download(id, &repo).unwrap_or(folder)),
            None => self.download(id, &repo),
        }
    }

    /// A folder with the config of the model `id`, and perhaps no weights.
    pub fn fetch_config(&self, id: &str) -> Result<PathBuf> {
        let repo = self.cache.model(id.to_owned());
        if let Some(folder) = cached_config(&repo) {
            return Ok(folder);
        }
        let (client, listing, folder) = self.snapshot(id, &repo)?;
        for name in [QUANTIZATION_CONFIG, CONFIG] {
            if listing.files.contains(name) {
                client.download(id, &listing.commit, name, &folder)?;
            }
        }
        let recorded = repo.create_ref(&listing.commit);
        recorded.map_err(|cause| Error::file(self.cache.path(), cause))?;
        Ok(folder)
    }

    /// What the hub has of a model, and the folder for it.
    fn snapshot(&self, id: &str, repo: &CacheRepo) -> Result<(&Client, Listing, PathBuf)> {
        // The id may well be a mistyped relative path, so the message speaks of both.
        let not_found = |cause: &str| Error::Hub(format!("{id}: no such folder, and {cause}"));
        let Some(client) = &self.client else {
            let cache = self.cache.path().display();
            return Err(not_found(&format!(
                "HF_HUB_OFFLINE is set and {cache} does not hold that model"
            )));
        };
        let listing = client.list(id).map_err(|cause| not_found(&cause))?;
        if !listing.files.contains(CONFIG) {
            return Err(Error::Hub(format!("{id}: the model has no {CONFIG}")));
        }
        let folder = repo.pointer_path(&listing.commit);
        std::fs::create_dir_all(&folder).map_err(|cause| Error::file(&folder, cause))?;
        Ok((client, listing, folder))
    }

    fn download(&self, id: &str, repo: &CacheRepo) -> Result<PathBuf> {
        let (client, listing, folder) = self.snapshot(id, repo)?;
        let fetch = |name: &str| client.download(id, &listing.commit, name, &folder);

        for name in SMALL_FILES {
            if listing.files.contains(name) {
                fetch(name)?;
            }
        }
        // Refuse what cannot be run before spending an hour on its weights.
        super::open_folder_config(&folder)?;
        for name in Layout::find(&folder, &listing.files)?.files {
            fetch(&name)?;
        }
        let recorded = repo.create_ref(&listing.commit);
        recorded.map_err(|cause| Error::file(self.cache.path(), cause))?;
        Ok(folder)
    }
}

/// The cached snapshot, if it has the config.
fn cached_config(repo: &CacheRepo) -> Option<PathBuf> {
    repo.get(CONFIG)?.parent().map(Path::to_owned)
}

/// The cached snapshot, if it has the config and all the weights.
fn cached_weights(repo: &CacheRepo) -> Option<PathBuf> {
    let folder = cached_config(repo)?;
    let layout = Layout::find(&folder, &list_folder(&folder).ok()?).ok()?;
    let is_whole = layout.files.iter().all(|name| folder.join(name).exists());
    is_whole.then_some(folder)
}

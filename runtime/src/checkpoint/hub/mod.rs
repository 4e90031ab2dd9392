//! Brings a model from the Hugging Face hub into the cache that Python's libraries use too.

mod cache;
mod client;
#[cfg(test)]
mod tests;

use std::collections::BTreeSet;
use std::fmt;
use std::path::PathBuf;
use std::time::Duration;

use self::cache::Repo;
use self::client::{Client, Failure, Timeouts};
use crate::checkpoint::embedding::is_of_module;
use crate::checkpoint::layout::Layout;
use crate::checkpoint::{
    ADAPTER_CONFIG, CONFIG, ConfigFile, MODULES, PIPELINE, SCHEDULER, SETTINGS, TOKENIZER,
    TRANSFORMER, VOCABULARIES, WIRING, read_text,
};
use crate::core::{Error, Result};

const MAIN: &str = "main";

/// `owner/name`, or `owner/name@revision` for a branch, a tag or a commit.
#[derive(Clone, Debug)]
pub(super) struct ModelId {
    repo: String,
    revision: String,
}

impl ModelId {
    /// Every part becomes the name of a file or a folder.
    pub fn parse(source: &str) -> Option<Self> {
        let is_name = |part: &str| {
            let allowed = |c: char| c.is_ascii_alphanumeric() || "-_.".contains(c);
            !part.is_empty() && !part.starts_with('.') && part.chars().all(allowed)
        };
        let (repo, revision) = source.split_once('@').unwrap_or((source, MAIN));
        let (owner, name) = repo.split_once('/')?;
        let is_valid = [owner, name]
            .into_iter()
            .chain(revision.split('/'))
            .all(is_name);
        is_valid.then(|| Self {
            repo: repo.into(),
            revision: revision.into(),
        })
    }
}

impl fmt::Display for ModelId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.revision.as_str() {
            MAIN => f.write_str(&self.repo),
            revision => write!(f, "{}@{revision}", self.repo),
        }
    }
}

pub(super) struct Hub {
    cache: PathBuf,
    uses_links: bool,
    /// `None` when offline.
    client: Option<Client>,
}

impl Hub {
    pub fn from_env() -> Result<Self> {
        Self::from_variables(|name| std::env::var(name).ok().filter(|value| !value.is_empty()))
    }

    /// Reads the variables of Python's `huggingface_hub`, with the same precedence.
    fn from_variables(variable: impl Fn(&str) -> Option<String>) -> Result<Self> {
        let first = |names: &[&str]| names.iter().find_map(|name| variable(name));
        let is_on = |names: &[&str]| {
            first(names)
                .is_some_and(|text| ["1", "on", "yes", "true"].contains(&&*text.to_lowercase()))
        };
        let user = || variable("HOME").or_else(|| Some(std::env::home_dir()?.to_str()?.to_owned()));
        let path = |names: &[&str]| {
            let text = first(names)?;
            let expanded = shellexpand::full_with_context_no_errors(&text, user, &variable);
            Some(PathBuf::from(&*expanded))
        };
        let seconds = |name, usual: u32| {
            let given = variable(name).and_then(|text| text.parse().ok());
            Duration::from_secs(given.filter(|&it| it > 0).unwrap_or(usual).into())
        };
        let home = path(&["HF_HOME"])
            .or_else(|| Some(path(&["XDG_CACHE_HOME"])?.join("huggingface")))
            .or_else(|| Some(PathBuf::from(user()?).join(".cache/huggingface")))
            .ok_or_else(|| Error::Hub("there is no home folder; set HF_HOME".into()))?;
        let token = first(&["HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"])
            .or_else(|| read_text(&path(&["HF_TOKEN_PATH"]).unwrap_or(home.join("token"))).ok())
            .filter(|token| !token.trim().is_empty() && !is_on(&["HF_HUB_DISABLE_IMPLICIT_TOKEN"]));
        let token = token.filter(|_| {
            let warn = |_: &_| {
                tracing::warn!(
                    "HF_PROFILE is not implemented, so no token is sent; unset it, and set HF_TOKEN"
                )
            };
            variable("HF_PROFILE").inspect(warn).is_none()
        });
        let client = || {
            let timeouts = Timeouts {
                metadata: seconds("HF_HUB_ETAG_TIMEOUT", 10),
                download: seconds("HF_HUB_DOWNLOAD_TIMEOUT", client::USUAL_PATIENCE),
            };
            let endpoint = variable("HF_ENDPOINT").unwrap_or("https://huggingface.co".into());
            Client::new(
                &endpoint,
                token,
                timeouts,
                !is_on(&["HF_HUB_DISABLE_PROGRESS_BARS"]),
            )
        };
        Ok(Self {
            cache: path(&["HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"]).unwrap_or(home.join("hub")),
            uses_links: !is_on(&["HF_HUB_DISABLE_SYMLINKS"]),
            client: (!is_on(&["HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"])).then(client),
        })
    }

    /// The commit that the hub has for a model, or else the one that the cache has.
    pub fn snapshot<'a>(&'a self, id: &'a ModelId) -> Result<Snapshot<'a>> {
        let repo = Repo::new(&self.cache, &id.repo, self.uses_links);
        let cached = repo.commit_of(&id.revision);
        // The id may well be a mistyped relative path, so the message speaks of both.
        let not_found = |cause: &str| Error::Hub(format!("{id}: no such folder, and {cause}"));
        let listed = match &self.client {
            Some(client) => client
                .list(id, cached.is_none())
                .map(|listing| (client, listing)),
            None => Err(Failure::Unanswered("HF_HUB_OFFLINE is set".into())),
        };
        let (client, commit, files) = match (listed, cached) {
            (Ok((client, listing)), _) => (Ok(client), listing.commit, listing.files),
            (Err(Failure::Unanswered(cause)), Some(commit)) => {
                if self.client.is_some() && commit != id.revision {
                    tracing::warn!("{id}: the cached commit {commit} is used, since {cause}");
                }
                let files = repo.cached_files(&commit);
                (Err(cause), commit, files)
            }
            (Err(Failure::Unanswered(cause)), None) if self.client.is_none() => {
                let cache = self.cache.display();
                return Err(not_found(&format!(
                    "{cause} and {cache} does not hold that model"
                )));
            }
            (Err(Failure::Unanswered(cause) | Failure::NoRevision(cause)), _) => {
                return Err(not_found(&cause));
            }
        };
        // A model lies at the top, or in a pipeline.
        let in_pipeline = format!("{TRANSFORMER}/");
        let places = [("", CONFIG), (&in_pipeline, CONFIG), ("", ADAPTER_CONFIG)];
        let found = places
            .iter()
            .find(|(inside, name)| files.contains(&format!("{inside}{name}")));
        let snapshot = Snapshot {
            inside: found.map_or("", |(inside, _)| inside).to_owned(),
            client,
            id,
            repo,
            commit,
            files,
        };
        match found {
            Some(_) => Ok(snapshot),
            None => Err(snapshot.lacks(CONFIG)),
        }
    }
}

/// A commit of a model, and its place in the cache.
pub(super) struct Snapshot<'a> {
    /// Or why the hub cannot be asked.
    client: Result<&'a Client, String>,
    id: &'a ModelId,
    repo: Repo,
    commit: String,
    /// Those on the hub, or without a client those in the cache.
    files: BTreeSet<String>,
    /// What the names of the model's own files start with.
    inside: String,
}

impl Snapshot<'_> {
    pub fn folder(&self) -> PathBuf {
        self.repo
            .snapshot(&self.commit)
            .join(&self.inside)
            .components()
            .collect()
    }

    pub fn pinned_id(&self) -> ModelId {
        ModelId {
            repo: self.id.repo.clone(),
            revision: self.commit.clone(),
        }
    }

    /// The same commit, for the model in one of a pipeline's folders.
    pub fn of_part(self, name: &str) -> Self {
        Self {
            inside: format!("{name}/"),
            ..self
        }
    }

    /// These come before the weights, so a cache that has those has everything.
    pub fn fetch_settings(&self) -> Result<()> {
        self.fetch_present(&SETTINGS)?;
        if !self.files.contains(&format!("{}{TOKENIZER}", self.inside)) {
            self.fetch_present(&VOCABULARIES)?;
        }
        let has_modules = self.files.contains(MODULES);
        let is_wanted = |name: &&String| {
            [PIPELINE, SCHEDULER, WIRING].contains(&name.as_str())
                || has_modules && is_of_module(name)
        };
        self.files
            .iter()
            .filter(is_wanted)
            .try_for_each(|name| self.fetch(name))
    }

    pub fn fetch_weights(&self, config: &ConfigFile) -> Result<()> {
        let names = self
            .files
            .iter()
            .filter_map(|name| name.strip_prefix(&self.inside));
        let layout = Layout::find(config, &self.folder(), &names.map(String::from).collect());
        let layout = match (layout, &self.client) {
            (Err(_), Err(_)) => return Err(self.lacks("weights")),
            (layout, _) => layout?,
        };
        let fetch = |name: &str| self.fetch(&format!("{}{name}", self.inside));
        layout.index().map_or(Ok(()), fetch)?;
        layout
            .files(&self.folder())?
            .iter()
            .try_for_each(|name| fetch(name))
    }

    /// For a look at the model that does not replace a commit which could run offline.
    pub fn fetch_only(&self, names: &[&str]) -> Result<()> {
        self.fetch_present(names)?;
        match self.repo.commit_of(&self.id.revision) {
            Some(_) => Ok(()),
            None => self.record(),
        }
    }

    /// Those of these files that the model's own folder has.
    pub fn fetch_present(&self, names: &[&str]) -> Result<()> {
        let paths = names.iter().map(|name| format!("{}{name}", self.inside));
        paths
            .filter(|path| self.files.contains(path))
            .try_for_each(|path| self.fetch(&path))
    }

    /// Makes this the commit that the revision stands for without the hub.
    pub fn record(&self) -> Result<()> {
        self.repo.record(&self.id.revision, &self.commit)
    }

    fn fetch(&self, path: &str) -> Result<()> {
        let place = self.repo.snapshot(&self.commit).join(path);
        if place.exists() {
            return Ok(());
        }
        let (Ok(client), true) = (&self.client, self.files.contains(path)) else {
            return Err(self.lacks(path));
        };
        let file = client.describe(&self.id.repo, &self.commit, path)?;
        let blob = file.etag.clone();
        let blob = blob.unwrap_or_else(|| format!("{}-{}", self.commit, path.replace('/', "-")));
        self.repo
            .add(&blob, &place, |partial| client.download(&file, partial))
    }

    fn lacks(&self, what: &str) -> Error {
        let id = self.id;
        Error::Hub(match &self.client {
            Ok(_) => format!("{id}: the model has no {what}"),
            Err(cause) => format!("{id}: the cache has no {what} of that model, and {cause}"),
        })
    }
}

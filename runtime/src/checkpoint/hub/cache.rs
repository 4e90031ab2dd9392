//! One model in the cache of `huggingface_hub`: `blobs/` has each file under its hash, `snapshots/`
//! has a folder of links for each commit, and `refs/` the commit of each branch or tag.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use crate::checkpoint::files::list_folder;
use crate::checkpoint::read_text;
use crate::core::{Error, Result, atomic};

pub(super) struct Repo {
    folder: PathBuf,
    locks: PathBuf,
    uses_links: bool,
}

/// A commit becomes the name of a folder.
pub(super) fn is_hash(text: &str) -> bool {
    !text.is_empty() && text.chars().all(|c| c.is_ascii_hexdigit())
}

impl Repo {
    pub fn new(cache: &Path, repo: &str, uses_links: bool) -> Self {
        let name = format!("models--{}", repo.replace('/', "--"));
        Self {
            folder: cache.join(&name),
            locks: cache.join(".locks").join(name),
            uses_links,
        }
    }

    pub fn snapshot(&self, commit: &str) -> PathBuf {
        self.folder.join("snapshots").join(commit)
    }

    /// The commit that a revision stands for, if the cache has any of it.
    pub fn commit_of(&self, revision: &str) -> Option<String> {
        let recorded = read_text(&self.folder.join("refs").join(revision));
        let commit = recorded.as_deref().map_or(revision, str::trim);
        (is_hash(commit) && self.snapshot(commit).is_dir()).then(|| commit.to_owned())
    }

    pub fn record(&self, revision: &str, commit: &str) -> Result<()> {
        if self.commit_of(revision).as_deref() == Some(commit) {
            return Ok(());
        }
        let path = self.folder.join("refs").join(revision);
        atomic::write(&path, commit.as_bytes()).map_err(|cause| Error::file(&path, cause))
    }

    /// Those at the top and one folder down, where a pipeline has its parts, without the links whose blobs are gone.
    pub fn cached_files(&self, commit: &str) -> BTreeSet<String> {
        let root = self.snapshot(commit);
        let list = |inside: String| {
            let names = list_folder(&root.join(&inside)).unwrap_or_default();
            names.into_iter().map(move |name| format!("{inside}{name}"))
        };
        let names = list(String::new()).flat_map(|name| list(format!("{name}/")).chain([name]));
        names.filter(|name| root.join(name).exists()).collect()
    }

    /// Puts a blob at `place` in a snapshot. If the cache lacks it, `download` completes a partial
    /// file, and succeeds only if that is right.
    pub fn add(
        &self,
        blob: &str,
        place: &Path,
        download: impl FnOnce(&Path) -> Result<()>,
    ) -> Result<()> {
        let (blobs, lock) = (
            self.folder.join("blobs"),
            self.locks.join(format!("{blob}.lock")),
        );
        for folder in [&blobs, &self.locks, &place.with_file_name("")] {
            fs::create_dir_all(folder).map_err(|cause| Error::file(folder, cause))?;
        }
        // Processes that start together take turns, and all but the first find the file in place.
        let turn = File::create(&lock).and_then(|turn| turn.lock().map(|()| turn));
        let _turn = turn.map_err(|cause| Error::file(&lock, cause))?;
        if place.exists() {
            return Ok(());
        }
        let (whole, partial) = (blobs.join(blob), blobs.join(format!("{blob}.incomplete")));
        let is_new = !whole.exists();
        if is_new {
            download(&partial)?;
            fs::rename(&partial, &whole).map_err(|cause| Error::file(&whole, cause))?;
        }
        // A link whose blob was deleted may be in the way.
        let _ = fs::remove_file(place);
        let placed = self.link(blob, place).or_else(|_| match is_new {
            true => fs::rename(&whole, place),
            false => fs::copy(&whole, &partial).and_then(|_| fs::rename(&partial, place)),
        });
        placed.map_err(|cause| Error::file(place, cause))
    }

    /// Relative, so that the cache can be moved.
    fn link(&self, blob: &str, place: &Path) -> io::Result<()> {
        let depth = place.components().count() - self.folder.components().count() - 1;
        let target = format!("{}blobs/{blob}", "../".repeat(depth));
        #[cfg(unix)]
        if self.uses_links {
            return std::os::unix::fs::symlink(target, place);
        }
        Err(io::ErrorKind::Unsupported.into())
    }
}

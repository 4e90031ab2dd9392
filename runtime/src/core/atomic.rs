//! Files that appear whole or not at all, and whose drafts do not outlive an interrupt.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};

static DRAFTS: Mutex<BTreeSet<PathBuf>> = Mutex::new(BTreeSet::new());

fn drafts() -> MutexGuard<'static, BTreeSet<PathBuf>> {
    DRAFTS.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A new file with a name of its own, which is removed unless it is persisted.
pub struct AtomicFile {
    pub file: File,
    path: PathBuf,
}

impl AtomicFile {
    pub fn new_in(folder: &Path) -> io::Result<Self> {
        let mut drafts = drafts();
        let create = |path: &Path| {
            File::options()
                .read(true)
                .write(true)
                .create_new(true)
                .open(path)
        };
        let (file, path) = tempfile::Builder::new().make_in(folder, create)?.keep()?;
        drafts.insert(path.clone());
        Ok(Self { file, path })
    }

    pub fn persist(self, target: &Path) -> io::Result<()> {
        let _drafts = drafts();
        fs::rename(&self.path, target)
    }

    /// For a process that is about to `end`: no draft is left, or made meanwhile.
    pub fn discard_all(end: impl FnOnce()) {
        let drafts = drafts();
        drafts.iter().for_each(|path| drop(fs::remove_file(path)));
        end();
    }
}

impl Drop for AtomicFile {
    fn drop(&mut self) {
        let mut drafts = drafts();
        let _ = fs::remove_file(&self.path);
        drafts.remove(&self.path);
    }
}

/// Makes the folder, if need be.
pub(crate) fn write(path: &Path, contents: &[u8]) -> io::Result<()> {
    let folder = path.parent().unwrap_or(path);
    fs::create_dir_all(folder)?;
    let mut draft = AtomicFile::new_in(folder)?;
    draft.file.write_all(contents)?;
    draft.persist(path)
}

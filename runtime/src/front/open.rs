//! Opening a checkpoint, in a process that may be one rank of many.

use crate::checkpoint::{Checkpoint, Hooks};
use crate::core::Result;
use crate::front::ranks::while_busy;

impl Checkpoint {
    /// Opens a folder, a Hugging Face id (`owner/name` or `owner/name@revision`), or a bare config
    /// file, which has no tensors. A diffusers pipeline stands for its transformer, and a PEFT
    /// adapter for its base model with that adapter.
    ///
    /// What exists on disk comes first. Of an id, what the cache lacks is downloaded.
    pub fn open(source: &str) -> Result<Self> {
        Self::open_checked(source, |_| Ok(()))
    }

    /// Like [`Self::open`], but before any weight is downloaded, `check` sees the checkpoint without
    /// them, and may refuse it.
    pub fn open_checked(source: &str, check: impl Fn(&Self) -> Result<()>) -> Result<Self> {
        // The other ranks keep waiting for one that downloads.
        let hooks = Hooks {
            check: &check,
            around_download: |download| while_busy(download),
        };
        Self::open_with(source, hooks)
    }
}

//! A checkpoint that exists only in memory.

use std::path::{Path, PathBuf};

use super::{Checkpoint, ConfigFile};
use crate::Result;

impl Checkpoint {
    /// Random weights for the text of a `config.json`. They depend only on the tensors' names and
    /// shapes. Ranks in other processes cannot open it.
    pub fn random(config: &str) -> Result<Self> {
        let text = config.trim_start_matches('\u{feff}');
        Ok(Self {
            folder: PathBuf::new(),
            config: ConfigFile::parse(Path::new("<config>"), text)?,
            tensors: None,
            adapters: Default::default(),
        })
    }
}

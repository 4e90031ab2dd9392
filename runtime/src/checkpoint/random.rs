//! A checkpoint that exists only in memory.

use std::path::Path;

use super::Checkpoint;
use super::config::ConfigFile;
use crate::core::Result;

impl Checkpoint {
    /// Random weights for the text of a `config.json`. They depend only on the tensors' names and
    /// shapes. Ranks in other processes cannot open it.
    pub fn random(config: &str) -> Result<Self> {
        let text = config.trim_start_matches('\u{feff}');
        Self::of_config(
            ConfigFile::parse(Path::new("<config>"), text)?,
            Path::new(""),
        )
    }
}

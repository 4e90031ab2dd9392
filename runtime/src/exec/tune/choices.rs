//! The tactics that one rank goes by.

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::cache::{self, Entry};
use crate::core::Result;
use crate::exec::Channel;

/// What a measurement depends on, beside the operation.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Platform {
    pub device: String,
    pub libraries: String,
    pub kernels: String,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Key {
    pub operation: String,
    pub shape: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Choice {
    pub tactic: String,
    pub microseconds: f64,
    pub default_microseconds: f64,
    /// Whether the ranks of a group would hang if they differed in it.
    pub lockstep: bool,
}

#[derive(Clone, Default)]
pub(crate) struct Choices {
    pub platform: Platform,
    file: Option<PathBuf>,
    chosen: BTreeMap<Key, Choice>,
}

impl Choices {
    /// None yet.
    pub fn new(platform: Platform, file: Option<PathBuf>) -> Self {
        Self {
            platform,
            file,
            chosen: BTreeMap::new(),
        }
    }

    /// Takes on what the file has for this platform.
    pub fn read(&mut self) {
        let entries = self.file.iter().flat_map(|file| cache::read(file));
        let own = entries.filter(|entry| entry.platform == self.platform);
        self.chosen = own.map(|entry| (entry.key, entry.choice)).collect();
    }

    /// Forgets each lockstep choice that any other rank of the group lacks, or has otherwise.
    pub fn agree(&mut self, channel: &Channel, group: Range<usize>) -> Result<()> {
        let in_lockstep = self.chosen.iter().filter(|(_, choice)| choice.lockstep);
        let own: BTreeMap<Key, String> = in_lockstep
            .map(|(key, choice)| (key.clone(), choice.tactic.clone()))
            .collect();
        let all = channel.gather(group, &own)?;
        self.chosen.retain(|key, choice| {
            !choice.lockstep || all.iter().all(|other| other.get(key) == own.get(key))
        });
        Ok(())
    }

    pub fn is_empty(&self) -> bool {
        self.chosen.is_empty()
    }

    /// The choice, unless it is stale.
    pub fn get(&self, key: &Key, tactics: &[String], lockstep: bool) -> Option<&Choice> {
        (self.chosen.get(key))
            .filter(|choice| choice.lockstep == lockstep && tactics.contains(&choice.tactic))
    }

    pub fn forget(&mut self) {
        self.chosen.clear();
    }

    /// Saves it at once, so that an interrupted run loses nothing.
    pub(super) fn set(&mut self, key: Key, choice: Choice) -> Result<()> {
        self.chosen.insert(key.clone(), choice.clone());
        let entry = Entry::new(self.platform.clone(), key, choice);
        (self.file.iter()).try_for_each(|file| cache::write(file, &entry))
    }
}

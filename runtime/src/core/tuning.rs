//! The settings and the results of tuning.

use std::str::FromStr;

use serde::{Deserialize, Serialize};

use super::error::Result;

/// How ranks that have the same operation, at the same shape, divide its tuning.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Strategy {
    /// Each times every tactic, and chooses for itself.
    #[default]
    Independent,
    /// The first times every tactic, and chooses for all.
    Broadcast,
    /// Each times every tactic, and the least time counts.
    Merge,
    /// Each times its share of the tactics.
    Parallel,
}

/// How to tune.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Tuning {
    /// For the operations that are under no `@tune`.
    pub strategy: Strategy,
    /// Whether to measure even what the cache has.
    pub again: bool,
}

/// What some ranks chose for an operation at one shape.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Tuned {
    pub operation: String,
    pub shape: String,
    pub ranks: Vec<usize>,
    pub tactic: String,
    pub microseconds: f64,
    pub default_microseconds: f64,
    pub was_cached: bool,
    /// One for each tactic that was dropped.
    pub warnings: Vec<String>,
}

impl FromStr for Strategy {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        match name {
            "independent" => Ok(Self::Independent),
            "broadcast" => Ok(Self::Broadcast),
            "merge" => Ok(Self::Merge),
            "parallel" => Ok(Self::Parallel),
            _ => Err("expected independent, broadcast, merge or parallel".into()),
        }
    }
}

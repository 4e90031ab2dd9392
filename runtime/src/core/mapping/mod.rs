//! How ranks are arranged.

mod deal;
mod rank;

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::core::{Error, Result};

pub(crate) use self::deal::even_run;
pub(crate) use self::rank::{CommGroup, Rank};

pub(crate) const MAX_RANKS: usize = 1024;

/// How a model is divided among ranks.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Mapping {
    /// Ranks that share each layer.
    pub tp: usize,
    /// Pipeline stages.
    pub pp: usize,
    /// How many ways a diffusion model's tokens are divided. A stage has `tp` ranks for each.
    pub sp: usize,
    /// How many ways a stage's ranks divide each list of experts. It divides `tp`, and the ranks
    /// that hold the same experts split each of them.
    pub ep: usize,
    /// How many groups a stage's ranks form. It divides `tp`. Each group serves its own sequences,
    /// and holds all of the model but the experts.
    pub attention_dp: usize,
    /// A weight for each of the `tp` ranks of a stage. Empty for equal shares.
    pub shares: Vec<usize>,
    /// The number of layers in each stage. Empty for an even split.
    pub pp_layers: Vec<usize>,
    pub pp_boundary: Boundary,
    /// Axes that every rank holds whole, despite their hints.
    pub replicate: Vec<String>,
}

/// How a value that all ranks of a stage hold crosses to the next stage.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Boundary {
    /// Each rank sends all of it.
    #[default]
    Whole,
    /// Each rank finishes and sends one piece, and the next stage gathers them.
    ReduceScatter,
}

impl Default for Mapping {
    fn default() -> Self {
        Self {
            tp: 1,
            pp: 1,
            sp: 1,
            ep: 1,
            attention_dp: 1,
            shares: Vec::new(),
            pp_layers: Vec::new(),
            pp_boundary: Boundary::default(),
            replicate: Vec::new(),
        }
    }
}

impl Mapping {
    /// Every rank, stage by stage.
    pub(crate) fn ranks(&self) -> Result<Vec<Rank>> {
        let Self { tp, pp, .. } = *self;
        let world = self.world();
        if !(1..=MAX_RANKS).contains(&world) {
            let degrees = self.degrees();
            return Err(Error::Request(format!(
                "{degrees} is not between 1 and {MAX_RANKS} ranks"
            )));
        }
        for (name, list, degree) in [
            ("shares", &self.shares, tp),
            ("pp-layers", &self.pp_layers, pp),
        ] {
            if ![0, degree].contains(&list.len()) || list.contains(&0) {
                return Err(Error::Request(format!(
                    "with tp={tp} and pp={pp}, {name} needs {degree} positive numbers, not {list:?}"
                )));
            }
        }
        for (name, degree) in [("ep", self.ep), ("attention-dp", self.attention_dp)] {
            if !tp.is_multiple_of(degree) {
                return Err(Error::Request(format!(
                    "{name}={degree} divides the ranks of a stage, so tp={tp} must be a multiple of it"
                )));
            }
        }
        let mapping = Arc::new(self.clone());
        let rank = |index| Rank {
            mapping: mapping.clone(),
            stage: index / self.stage_size(),
            group: index % self.stage_size() / self.tp_size(),
            tp_rank: index % self.tp_size(),
        };
        Ok((0..world).map(rank).collect())
    }

    /// The number of ranks.
    pub fn world(&self) -> usize {
        self.stage_size().saturating_mul(self.pp)
    }

    pub(crate) fn stage_size(&self) -> usize {
        self.tp.saturating_mul(self.sp)
    }

    /// The factors of [`Self::world`], for a message.
    pub(crate) fn degrees(&self) -> String {
        match *self {
            Self { tp, pp, sp: 1, .. } => format!("tp={tp} with pp={pp}"),
            Self { tp, pp, sp, .. } => format!("tp={tp} with pp={pp} and sp={sp}"),
        }
    }

    /// The ranks of a group, which split the hinted axes among them.
    pub(crate) fn tp_size(&self) -> usize {
        self.tp / self.attention_dp
    }

    /// An even split at other degrees, with the same boundary and replicated axes, and as many of
    /// the groups as those degrees allow.
    pub(crate) fn with_degrees(&self, tp: usize, pp: usize) -> Self {
        let mut groups = (1..=self.attention_dp.min(MAX_RANKS)).rev();
        let fits = |&n: &usize| tp.is_multiple_of(n) && self.attention_dp.is_multiple_of(n);
        Self {
            tp,
            pp,
            ep: 1,
            attention_dp: groups.find(fits).unwrap_or(1),
            shares: Vec::new(),
            pp_layers: Vec::new(),
            ..self.clone()
        }
    }

    /// Every even split over exactly `ranks` ranks, the highest tp first.
    pub(crate) fn arrangements(&self, ranks: usize) -> impl Iterator<Item = Self> {
        (1..=ranks.min(MAX_RANKS))
            .filter(move |&pp| ranks.is_multiple_of(pp))
            .map(move |pp| self.with_degrees(ranks / pp, pp))
    }
}

impl fmt::Display for Mapping {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "tp={} pp={}", self.tp, self.pp)?;
        for (name, degree) in [
            ("sp", self.sp),
            ("ep", self.ep),
            ("attention-dp", self.attention_dp),
        ] {
            if degree != 1 {
                write!(f, " {name}={degree}")?;
            }
        }
        for (name, list) in [("shares", &self.shares), ("pp-layers", &self.pp_layers)] {
            if !list.is_empty() {
                let numbers = Vec::from_iter(list.iter().map(usize::to_string));
                write!(f, " {name}={}", numbers.join(","))?;
            }
        }
        if self.pp_boundary != Boundary::default() {
            write!(f, " pp-boundary={}", self.pp_boundary)?;
        }
        (self.replicate.iter()).try_for_each(|axis| write!(f, " replicate={axis}"))
    }
}

impl fmt::Display for Boundary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Whole => "whole",
            Self::ReduceScatter => "reduce-scatter",
        })
    }
}

impl FromStr for Boundary {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        match name {
            "whole" => Ok(Self::Whole),
            "reduce-scatter" => Ok(Self::ReduceScatter),
            _ => Err("expected whole or reduce-scatter".into()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lists_must_have_a_positive_number_for_each_rank() {
        for shares in [vec![1], vec![1, 0], vec![1; 3]] {
            let mapping = Mapping {
                tp: 2,
                shares,
                ..Mapping::default()
            };
            let error = mapping.ranks().unwrap_err().to_string();
            assert!(error.contains("shares needs 2 positive numbers"), "{error}");
        }
    }
}

use std::fmt::Display;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use super::Axis;
use super::experts::ANY_EXPERT;
use crate::mapping::Rank;
use crate::{Error, Mapping, Result};

/// A place in a checkpoint's tree of names, as seen by one rank.
pub struct Loader {
    pub(super) path: String,
    rank: Rank,
    /// Inside an expert, the run of its list that the rank holds.
    pub(super) experts: Option<Axis>,
    /// Whether experts have been loaded anywhere in the tree.
    found_experts: Arc<AtomicBool>,
    grains: Grains,
}

/// Axes that are best cut at multiples of a block.
#[derive(Clone, Default)]
pub(crate) struct Grains {
    pub axes: Arc<[&'static str]>,
    pub block: usize,
}

/// A block's place in the checkpoint, under which a trace shows its result.
pub struct LayerPath(pub(crate) String);

impl LayerPath {
    pub fn load(at: &Loader) -> Result<Self> {
        Ok(Self(super::weight::spellings(&at.path)?.remove(0)))
    }
}

impl Loader {
    pub(crate) fn new(rank: Rank) -> Self {
        Self {
            path: String::new(),
            rank,
            experts: None,
            found_experts: Arc::default(),
            grains: Grains::default(),
        }
    }

    pub(crate) fn with_grains(self, grains: Grains) -> Self {
        Self { grains, ..self }
    }

    /// The place of any one of the `count` experts that are listed here.
    pub(super) fn any_expert(&self, count: i64) -> Result<Self> {
        let all = Axis::new("experts", count)?;
        self.found_experts.store(true, Ordering::Relaxed);
        Ok(Self {
            rank: self.rank.within_experts(),
            experts: Some(all.holding(self.rank.experts(all.whole)?)),
            ..self.child(ANY_EXPERT)
        })
    }

    pub(crate) fn has_found_experts(&self) -> bool {
        self.found_experts.load(Ordering::Relaxed)
    }

    /// The place called `name` below this one. An empty name stays in place.
    pub fn child(&self, name: impl Display) -> Self {
        let name = name.to_string();
        let dot = if self.path.is_empty() || name.is_empty() {
            ""
        } else {
            "."
        };
        Self {
            path: format!("{}{dot}{name}", self.path),
            rank: self.rank.clone(),
            experts: self.experts,
            found_experts: self.found_experts.clone(),
            grains: self.grains.clone(),
        }
    }

    /// Refuses a mapping that replicates any but the `hinted` axes.
    #[doc(hidden)]
    pub fn check_replicable(&self, hinted: &[&str]) -> Result<()> {
        let mut asked = self.rank.mapping.replicate.iter();
        let Some(name) = asked.find(|name| !hinted.contains(&name.as_str())) else {
            return Ok(());
        };
        let known = match hinted {
            [] => "no axis".to_owned(),
            _ => format!("only `{}`", hinted.join("`, `")),
        };
        Err(Error::Request(format!(
            "cannot replicate `{name}`: the model splits {known}"
        )))
    }

    /// Nested axes, outermost first, split over the tensor-parallel ranks unless the mapping
    /// replicates one of them.
    pub fn split<const N: usize>(&self, nested: [Axis; N]) -> Result<[Axis; N]> {
        let Mapping {
            replicate,
            attention_dp: groups,
            ..
        } = &*self.rank.mapping;
        let tp = self.rank.mapping.sharers();
        let names = nested.map(|axis| axis.name);
        if tp == 1 || replicate.iter().any(|name| names.contains(&name.as_str())) {
            return Ok(nested);
        }
        let units = nested
            .iter()
            .map(|axis| axis.whole)
            .fold(1, usize::saturating_mul);
        if tp > units {
            // An expert is loaded with all the model's axes, most of which it does not have.
            if self.experts.is_some() {
                return Ok(nested);
            }
            let (names, tp, most) = (names.join(", "), tp * groups, units * groups);
            return Err(Error::Request(format!(
                "tp={tp} is too many ranks for the axis `{names}`: tp can be at most {most}"
            )));
        }
        let Grains { axes, block } = &self.grains;
        let has_blocks = names.last().is_some_and(|name| axes.contains(name));
        Ok(Axis::deal(
            nested,
            &self.rank,
            if has_blocks { *block } else { 1 },
        ))
    }

    /// Splits an axis for single layers, which are not worth refusing a mapping over.
    #[doc(hidden)]
    pub fn split_if_long_enough(&self, axis: Axis) -> Axis {
        self.split([axis]).map_or(axis, |[split]| split)
    }
}

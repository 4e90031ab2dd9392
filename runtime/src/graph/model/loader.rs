use std::fmt::Display;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use itertools::Itertools;

use super::axis::Axis;
use super::experts::ANY_EXPERT;
use crate::core::mapping::{Mapping, Rank};
use crate::core::{Error, Result};

const MAX_OPTIONAL: usize = 4;
const MAX_CHOICES: usize = 16;

/// A place in a checkpoint's tree of names, as seen by one rank.
pub struct Loader {
    /// Its choices of names, each perhaps with optional parts.
    paths: Vec<String>,
    rank: Rank,
    /// Inside an expert, the run of its list that the rank holds.
    pub(super) experts: Option<Axis>,
    /// Whether experts have been loaded anywhere in the tree.
    found_experts: Arc<AtomicBool>,
    granularity: Granularity,
    /// The tied weights that read a tensor of their own after all.
    pub(super) untied: Arc<[String]>,
}

/// Axes that are best cut at multiples of a block.
#[derive(Clone, Default)]
pub(crate) struct Granularity {
    pub axes: Arc<[&'static str]>,
    pub block: usize,
}

/// A block's place in the checkpoint, under which a trace shows its result.
pub struct LayerPath(pub(crate) String);

impl LayerPath {
    pub fn load(at: &Loader) -> Result<Self> {
        Ok(Self(at.spellings()?.remove(0)))
    }
}

impl Loader {
    pub(crate) fn new(rank: Rank) -> Self {
        Self {
            paths: vec![String::new()],
            rank,
            experts: None,
            found_experts: Arc::default(),
            granularity: Granularity::default(),
            untied: Arc::default(),
        }
    }

    pub(crate) fn with_granularity(self, granularity: Granularity) -> Self {
        Self {
            granularity,
            ..self
        }
    }

    pub(crate) fn with_untied(self, untied: Arc<[String]>) -> Self {
        Self { untied, ..self }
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
        self.child_among(&[&name.to_string()])
    }

    /// The place below this one that a checkpoint calls by any of these names.
    pub fn child_among(&self, names: &[&str]) -> Self {
        let join = |path: &String, name: &&str| match name.strip_prefix('/') {
            Some(from_the_top) => from_the_top.to_owned(),
            None if path.is_empty() || name.is_empty() => format!("{path}{name}"),
            None => format!("{path}.{name}"),
        };
        let paths = self
            .paths
            .iter()
            .flat_map(|path| names.iter().map(move |name| join(path, name)))
            .unique();
        Self {
            paths: paths.take(MAX_CHOICES + 1).collect(),
            untied: self.untied.clone(),
            rank: self.rank.clone(),
            experts: self.experts,
            found_experts: self.found_experts.clone(),
            granularity: self.granularity.clone(),
        }
    }

    /// The names that it stands for, the first choice first. A segment that ends in `?` may be absent.
    pub(super) fn spellings(&self) -> Result<Vec<String>> {
        if !(1..=MAX_CHOICES).contains(&self.paths.len()) {
            return Err(Error::Model(format!(
                "a weight has 1 to {MAX_CHOICES} choices of names"
            )));
        }
        let spelled = self.paths.iter().map(|path| spellings(path));
        Ok(spelled.collect::<Result<Vec<_>>>()?.concat())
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
        let tp = self.rank.mapping.tp_size();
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
        let Granularity { axes, block } = &self.granularity;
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

/// The longest first.
fn spellings(path: &str) -> Result<Vec<String>> {
    if path.matches('?').count() > MAX_OPTIONAL {
        return Err(Error::Model(format!(
            "`{path}` has more than {MAX_OPTIONAL} optional prefixes"
        )));
    }
    let mut names = vec![Vec::new()];
    for segment in path.split('.') {
        let optional = segment.strip_suffix('?');
        let without = optional.map_or_else(Vec::new, |_| names.clone());
        names
            .iter_mut()
            .for_each(|name| name.push(optional.unwrap_or(segment)));
        names.extend(without);
    }
    Ok(names.iter().map(|name| name.join(".")).collect())
}

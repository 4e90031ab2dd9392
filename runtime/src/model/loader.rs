use std::fmt::Display;

use super::Axis;
use crate::mapping::Rank;
use crate::{Error, Mapping, Result};

/// A place in a checkpoint's tree of names, as seen by one rank.
pub struct Loader {
    pub(super) path: String,
    rank: Rank,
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
        }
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
        let Mapping { tp, replicate, .. } = &*self.rank.mapping;
        let names = nested.map(|axis| axis.name);
        if *tp == 1 || replicate.iter().any(|name| names.contains(&name.as_str())) {
            return Ok(nested);
        }
        let units = nested
            .iter()
            .map(|axis| axis.whole)
            .fold(1, usize::saturating_mul);
        if *tp > units {
            let names = names.join(", ");
            return Err(Error::Request(format!(
                "tp={tp} is too many ranks for the axis `{names}`: tp can be at most {units}"
            )));
        }
        Ok(Axis::deal(nested, &self.rank))
    }

    /// Splits an axis for single layers, which are not worth refusing a mapping over.
    #[doc(hidden)]
    pub fn split_if_long_enough(&self, axis: Axis) -> Axis {
        self.split([axis]).map_or(axis, |[split]| split)
    }
}

use std::fmt::Display;

use super::Axis;
use crate::mapping::Rank;
use crate::{Error, Result};

/// A place in a checkpoint's tree of names, as seen by one rank.
pub struct Loader {
    pub(super) path: String,
    rank: Rank,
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

    /// Nested axes, outermost first, split over the tensor-parallel ranks.
    pub fn split<const N: usize>(&self, nested: [(&'static str, i64); N]) -> Result<[Axis; N]> {
        let mut axes = [Axis::unsplit("", 1); N];
        for (axis, (name, size)) in axes.iter_mut().zip(nested) {
            *axis = Axis::new(name, size)?;
        }
        let sizes = axes.map(|axis| axis.whole);
        let units = sizes
            .iter()
            .fold(1, |units: usize, &size| units.saturating_mul(size));
        let tp = self.rank.mapping.tp;
        if tp > units {
            let names = nested.map(|(name, _)| name).join(", ");
            return Err(Error::Request(format!(
                "tp={tp} is too many ranks for the axis `{names}`: tp can be at most {units}"
            )));
        }
        for (axis, range) in axes
            .iter_mut()
            .zip(self.rank.parts(self.rank.share, &sizes))
        {
            (axis.start, axis.len) = (range.start, range.len());
            axis.dealt = tp > 1;
        }
        Ok(axes)
    }
}

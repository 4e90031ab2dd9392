//! How ranks are arranged, and how whole units are dealt out to them.

use std::ops::Range;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::{Error, Result};

const MAX_RANKS: usize = 1024;

/// How a model is divided among ranks.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Mapping {
    /// Ranks that share each layer.
    pub tp: usize,
    /// Pipeline stages.
    pub pp: usize,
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
        let world = tp.saturating_mul(pp);
        if !(1..=MAX_RANKS).contains(&world) {
            return Err(Error::Request(format!(
                "tp={tp} with pp={pp} is not between 1 and {MAX_RANKS} ranks"
            )));
        }
        let mapping = Arc::new(self.clone());
        let rank = |index| Rank {
            mapping: mapping.clone(),
            stage: index / tp,
            share: index % tp,
        };
        Ok((0..world).map(rank).collect())
    }
}

/// One place in a mapping.
#[derive(Clone, Debug)]
pub(crate) struct Rank {
    pub mapping: Arc<Mapping>,
    pub stage: usize,
    /// The index within the stage's tensor-parallel group.
    pub share: usize,
}

impl Rank {
    /// The number among all ranks.
    pub fn index(&self) -> usize {
        self.group().start + self.share
    }

    /// The numbers of the stage's ranks.
    pub fn group(&self) -> Range<usize> {
        self.stage * self.mapping.tp..(self.stage + 1) * self.mapping.tp
    }

    /// The range of each nested axis that any `share` of this stage holds.
    pub fn parts(&self, share: usize, sizes: &[usize]) -> Vec<Range<usize>> {
        nested_parts(sizes, self.mapping.tp, share)
    }

    /// This stage's run of `count` layers.
    pub fn layers(&self, count: usize) -> Result<Range<usize>> {
        let pp = self.mapping.pp;
        if pp > count.max(1) {
            return Err(Error::Request(format!(
                "pp={pp} is more stages than the model's {count} layers"
            )));
        }
        Ok(part(count, pp, self.stage))
    }
}

/// Part `index` of `units` cut into `parts`. The lowest parts take the remainder.
fn part(units: usize, parts: usize, index: usize) -> Range<usize> {
    let start = |index: usize| index * (units / parts) + index.min(units % parts);
    start(index)..start(index + 1)
}

/// The range of each nested axis that rank `index` of `ranks` holds.
///
/// Whole outer units are dealt out while there are enough. Beyond that, ranks are dealt to the
/// units, and those that share one split the next axis.
fn nested_parts(sizes: &[usize], mut ranks: usize, mut index: usize) -> Vec<Range<usize>> {
    let mut deal = |&units: &usize| {
        if ranks <= units {
            let range = part(units, ranks, index);
            (ranks, index) = (1, 0);
            return range;
        }
        let unit = (0..units)
            .take_while(|&unit| part(ranks, units, unit).end <= index)
            .count();
        let sharers = part(ranks, units, unit);
        (ranks, index) = (sharers.len(), index - sharers.start);
        unit..unit + 1
    };
    sizes.iter().map(&mut deal).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_lowest_ranks_take_the_remainder() {
        let lengths: Vec<_> = (0..4).map(|stage| part(61, 4, stage).len()).collect();
        assert_eq!(lengths, [16, 15, 15, 15]);
    }

    #[test]
    fn every_head_has_exactly_one_rank() {
        for (kv, group) in [(3, 3), (4, 2), (1, 5), (7, 1)] {
            for ranks in 1..=kv * group {
                let mut heads = Vec::new();
                for index in 0..ranks {
                    let parts = nested_parts(&[kv, group], ranks, index);
                    assert!(parts.iter().all(|part| !part.is_empty()));
                    for outer in parts[0].clone() {
                        heads.extend(parts[1].clone().map(|inner| outer * group + inner));
                    }
                }
                assert_eq!(heads, Vec::from_iter(0..kv * group));
            }
        }
    }
}

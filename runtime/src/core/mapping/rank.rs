//! One place in a mapping, and what falls to it.

use std::ops::Range;
use std::sync::Arc;

use super::Mapping;
use super::deal::{apportion, even_run, nested_parts, run};
use crate::core::{Error, Result};

#[derive(Clone, Debug)]
pub(crate) struct Rank {
    pub mapping: Arc<Mapping>,
    pub stage: usize,
    /// Which of the stage's groups it is in. Each has tokens of its own, by attention DP or by `sp`.
    pub group: usize,
    /// The index within that group.
    pub tp_rank: usize,
}

/// Which of a stage's ranks take part in a collective.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum CommGroup {
    /// Those of one group, which have the same tokens.
    Tp,
    /// This tp rank of each attention-DP group.
    Dp,
}

impl Rank {
    /// The number among all ranks.
    pub fn index(&self) -> usize {
        self.group_ranks().start + self.tp_rank
    }

    pub fn is_in_last_stage(&self) -> bool {
        self.stage + 1 == self.mapping.pp
    }

    pub fn stage_ranks(&self) -> Range<usize> {
        let size = self.mapping.stage_size();
        self.stage * size..(self.stage + 1) * size
    }

    pub fn group_ranks(&self) -> Range<usize> {
        let first = self.stage_ranks().start + self.group * self.mapping.tp_size();
        first..first + self.mapping.tp_size()
    }

    /// The numbers of the ranks that make a collective with this one, in order.
    pub fn partners(&self, comm_group: CommGroup) -> impl ExactSizeIterator<Item = usize> + use<> {
        let stage = self.stage_ranks();
        match comm_group {
            CommGroup::Tp => self.group_ranks().step_by(1),
            CommGroup::Dp => {
                (stage.start + self.tp_rank..stage.end).step_by(self.mapping.tp_size())
            }
        }
    }

    /// The range of each nested axis that any `tp_rank` of this group holds.
    pub fn parts(&self, tp_rank: usize, sizes: &[usize], block: usize) -> Vec<Range<usize>> {
        let weights = Vec::from_iter(self.group_ranks().map(|rank| self.weight(rank) as u128));
        nested_parts(sizes, block, &weights, tp_rank)
    }

    /// This rank's run of `count` experts.
    pub fn experts(&self, count: usize) -> Result<Range<usize>> {
        let ep = self.mapping.ep;
        if ep > count {
            return Err(Error::Request(format!(
                "ep={ep} is more than the model's {count} experts"
            )));
        }
        let together = |place| {
            self.holders(place)
                .map(|rank| self.weight(rank) as u128)
                .sum()
        };
        let weights = Vec::from_iter((0..ep).map(together));
        Ok(run(&apportion(count, &weights), self.index() % ep))
    }

    /// Its place among the ranks that hold the same experts, as if they were a mapping of their own.
    pub fn within_experts(&self) -> Self {
        let Mapping { tp, ep, .. } = *self.mapping;
        let holders = self.holders(self.index() % ep);
        let mapping = Mapping {
            tp: tp / ep,
            shares: holders.map(|rank| self.weight(rank)).collect(),
            replicate: self.mapping.replicate.clone(),
            ..Mapping::default()
        };
        Self {
            mapping: Arc::new(mapping),
            stage: 0,
            group: 0,
            tp_rank: self.index() % tp / ep,
        }
    }

    /// The ranks of the stage that hold this one of the `ep` runs of experts.
    fn holders(&self, place: usize) -> impl Iterator<Item = usize> {
        self.stage_ranks().skip(place).step_by(self.mapping.ep)
    }

    fn weight(&self, rank: usize) -> usize {
        let Mapping { tp, shares, .. } = &*self.mapping;
        shares.get(rank % tp).copied().unwrap_or(1)
    }

    /// This stage's run of `count` layers.
    pub fn layers(&self, count: usize) -> Result<Range<usize>> {
        let Mapping { pp, pp_layers, .. } = &*self.mapping;
        if *pp > count.max(1) {
            return Err(Error::Request(format!(
                "pp={pp} is more stages than the model's {count} layers"
            )));
        }
        if pp_layers.is_empty() {
            return Ok(even_run(count, *pp, self.stage));
        }
        let total: u128 = pp_layers.iter().map(|&layers| layers as u128).sum();
        if total != count as u128 {
            return Err(Error::Request(format!(
                "pp-layers adds up to {total}, but the model has {count} layers"
            )));
        }
        Ok(run(pp_layers, self.stage))
    }
}

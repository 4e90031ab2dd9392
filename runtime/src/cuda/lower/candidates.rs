//! Finds the places in a step that have tactics.

use super::schedule::{Fork, is_asked};
use super::tactics::{Kind, Tactic, TuningCandidate};
use super::{Group, Lowering};
use crate::graph::Matrix;

impl Lowering<'_> {
    pub fn candidates(&self) -> Vec<TuningCandidate> {
        let groups = 0..self.schedule.groups.len();
        let candidates = groups.filter_map(|at| {
            let mut candidate = self.schedule.groups[at]
                .kernels
                .candidate(self)
                .filter(|candidate| candidate.tactics.len() > 1)?;
            candidate.groups.insert(0, at);
            Some(candidate)
        });
        let forks = self.schedule.forks.iter();
        let forks = forks.filter_map(|fork| self.candidate_of_fork(fork));
        candidates.chain(forks).collect()
    }

    /// A branch that talks to other ranks, or that advances a state, cannot be run again by itself.
    fn candidate_of_fork(&self, Fork { main, side }: &Fork) -> Option<TuningCandidate> {
        let branches = [main, side].map(|branch| &self.schedule.groups[branch.clone()]);
        let mut ops = branches.into_iter().flatten().flat_map(|group| group.ops);
        let is_repeatable = ops.all(|op| op.effect().is_repeatable());
        if !is_repeatable || branches.iter().all(|branch| is_asked(self.record, branch)) {
            return None;
        }
        let sizes = branches.map(|branch: &[Group]| {
            let (mut flops, mut bytes) = (0.0, 0.0);
            for op in branch.iter().flat_map(|group| group.ops) {
                let cost = op.fixed_cost(self.record);
                flops += cost.flops;
                bytes += cost.weight_bytes(self.record);
            }
            format!(
                "{} launches of {flops:.2e} FLOP and {bytes:.2e} B",
                branch.len()
            )
        });
        Some(TuningCandidate {
            groups: (main.start..side.end).collect(),
            kind: Kind::Fork,
            ..TuningCandidate::new("two streams", sizes.join(" beside "), [Tactic::OneStream])
        })
    }

    /// For the shape in a key.
    pub fn sized(&self, rows: Matrix) -> String {
        format!("{} x {} {}", rows.rows, rows.width, self.record.dtype(rows))
    }
}

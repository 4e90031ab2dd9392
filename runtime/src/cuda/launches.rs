//! Puts a step's launches in order: every group's, with forks and time stamps.

use super::profile::OPENING_STAMPS;
use super::sampler::Shard;
use crate::core::Result;
use crate::cuda::lower::{
    ChosenTactics, Fork, Kind, Launch, Lowering, Resource, Schedule, TuningCandidate,
};
use crate::cuda::ops::utility::stamp;
use crate::cuda::sys::DeviceSlice;

impl Lowering<'_> {
    /// The logits, if this rank reports them.
    pub(super) fn shard(&self) -> Option<Shard> {
        let logits = self
            .record
            .logits
            .filter(|logits| logits.are_reported_by(self.tp_rank))?;
        Some(Shard {
            first_row: DeviceSlice {
                len: logits.rows.width,
                ..self.slice(logits.rows)
            },
            first_id: logits.first_id,
            samplings: self.step(self.shape.layout().samplings),
        })
    }

    /// One launch of each kernel that sampling may need, to compile.
    pub(super) fn sampler_kernels(&self) -> Vec<Launch> {
        let kernels = self.shard().map(|shard| shard.kernels(self.target));
        kernels.into_iter().flatten().map(Launch::Kernel).collect()
    }

    /// The forward pass.
    pub fn launches(&self, chosen: &ChosenTactics) -> Result<Vec<Launch>> {
        let Schedule { groups, forks, .. } = self.schedule;
        let opening = (0..OPENING_STAMPS).filter_map(|index| self.stamp(index));
        let (mut launches, mut at) = (Vec::from_iter(opening), 0);
        for fork in forks {
            launches.extend(self.launch_each(at..fork.main.start, chosen)?);
            launches.extend(self.launch_fork(fork, chosen)?);
            at = fork.side.end;
        }
        launches.extend(self.launch_each(at..groups.len(), chosen)?);
        let one_shots = groups
            .iter()
            .filter(|group| matches!(group.kernels.resource(), Resource::PeerSlot(_)));
        if one_shots.count() % 2 == 1 {
            // The next step starts on slot 0 again.
            launches.push(Launch::Kernel(self.addresses.peers.barrier()));
        }
        Ok(launches)
    }

    pub fn launches_of(
        &self,
        candidate: &TuningCandidate,
        chosen: &ChosenTactics,
    ) -> Result<Vec<Launch>> {
        let is_candidate =
            |fork: &&Fork| candidate.kind == Kind::Fork && fork.main.start == candidate.groups[0];
        match self.schedule.forks.iter().find(is_candidate) {
            Some(fork) => self.launch_fork(fork, chosen),
            None => self.launch_each(candidate.groups.iter().copied(), chosen),
        }
    }

    fn launch_fork(&self, fork: &Fork, chosen: &ChosenTactics) -> Result<Vec<Launch>> {
        if chosen.undoes(fork) {
            return self.launch_each(fork.main.start..fork.side.end, chosen);
        }
        let mut launches = vec![Launch::Fork(self.launch_each(fork.side.clone(), chosen)?)];
        launches.extend(self.launch_each(fork.main.clone(), chosen)?);
        launches.push(Launch::Join);
        Ok(launches)
    }

    fn launch_each(
        &self,
        groups: impl Iterator<Item = usize>,
        chosen: &ChosenTactics,
    ) -> Result<Vec<Launch>> {
        let mut launches = Vec::new();
        for at in groups {
            let tactic = chosen.of_group(at);
            let own = self.schedule.groups[at]
                .kernels
                .lower(&Self { tactic, ..*self })?;
            let stamp = self.stamp(OPENING_STAMPS + at).filter(|_| !own.is_empty());
            launches.extend(own.into_iter().chain(stamp));
        }
        Ok(launches)
    }

    fn stamp(&self, index: usize) -> Option<Launch> {
        Some(Launch::Kernel(stamp(self.stamps?, index)))
    }
}

//! Collectives on the CPU, through the control channel. Every rank adds the terms in rank order.

use crate::core::mapping::{CommGroup, Rank};
use crate::core::{Error, Result};
use crate::exec::{Channel, Collectives, Floats};

pub(super) struct Communicator {
    pub channel: Channel,
    pub rank: Rank,
}

impl Communicator {
    /// The next run from a rank, which must have this length.
    fn run_from(&self, rank: usize, len: usize) -> Result<Vec<f32>> {
        let Floats(run) = self.channel.receive(rank)?;
        if run.len() != len {
            let found = run.len();
            return Err(Error::Device(format!(
                "rank {rank} sent {found} values where {len} were expected"
            )));
        }
        Ok(run)
    }

    /// Sends a run to this tp rank of each group, and gets one of each length back.
    pub fn all_to_all(
        &self,
        sends: impl Iterator<Item = Floats>,
        lengths: impl Iterator<Item = usize>,
    ) -> Result<Vec<Vec<f32>>> {
        let partners = || self.rank.partners(CommGroup::Dp);
        partners()
            .zip(sends)
            .try_for_each(|(rank, run)| self.channel.send([rank], &run))?;
        partners()
            .zip(lengths)
            .map(|(rank, len)| self.run_from(rank, len))
            .collect()
    }

    fn add_up(&self, comm_group: CommGroup, sums: &mut [f32]) -> Result<()> {
        sums.fill(0.0);
        for rank in self.rank.partners(comm_group) {
            let terms = self.run_from(rank, sums.len())?;
            sums.iter_mut()
                .zip(terms)
                .for_each(|(sum, term)| *sum += term);
        }
        Ok(())
    }
}

impl Collectives<Floats, &mut [f32]> for Communicator {
    fn all_reduce(&self, x: Floats, out: &mut [f32]) -> Result<()> {
        self.channel.send(self.rank.group_ranks(), &x)?;
        self.add_up(CommGroup::Tp, out)
    }

    fn all_gather(&self, comm_group: CommGroup, x: Floats, out: &mut [f32]) -> Result<()> {
        self.channel.send(self.rank.partners(comm_group), &x)?;
        for (rank, out) in self
            .rank
            .partners(comm_group)
            .zip(out.chunks_mut(x.0.len()))
        {
            out.copy_from_slice(&self.run_from(rank, out.len())?);
        }
        Ok(())
    }

    fn reduce_scatter(&self, comm_group: CommGroup, x: Floats, out: &mut [f32]) -> Result<()> {
        for (rank, piece) in self.rank.partners(comm_group).zip(x.0.chunks(out.len())) {
            self.channel.send([rank], &Floats(piece.to_vec()))?;
        }
        self.add_up(comm_group, out)
    }

    fn send(&self, x: Floats) -> Result<()> {
        self.channel
            .send([self.rank.index() + self.rank.mapping.stage_size()], &x)
    }

    fn receive(&self, out: &mut [f32]) -> Result<()> {
        out.copy_from_slice(&self.run_from(
            self.rank.index() - self.rank.mapping.stage_size(),
            out.len(),
        )?);
        Ok(())
    }
}

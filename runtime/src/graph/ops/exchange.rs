//! What crosses between ranks.

use super::{Effect, Operation};
use crate::core::mapping::CommGroup;
use crate::graph::{BufferId, Call, Collective, Cost, Matrix, Record, StepSize};

/// What crosses between ranks. Each matrix counts as one flat run of elements, of the same length
/// and type on every rank that takes part.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Exchange<M = Matrix> {
    /// The sum over the group's ranks.
    AllReduce {
        x: M,
        out: M,
    },
    /// The runs of the ranks, one after another.
    AllGather {
        comm_group: CommGroup,
        x: M,
        out: M,
    },
    /// This rank's piece of the sum, which has an equal one for each rank.
    ReduceScatter {
        comm_group: CommGroup,
        x: M,
        out: M,
    },
    /// To the same tp rank of the next stage.
    Send(M),
    Receive(M),
}

impl Exchange {
    /// The same, with its input and its output in another form.
    pub fn map<M>(
        self,
        input: impl FnOnce(Matrix) -> M,
        output: impl FnOnce(Matrix) -> M,
    ) -> Exchange<M> {
        match self {
            Self::AllReduce { x, out } => Exchange::AllReduce {
                x: input(x),
                out: output(out),
            },
            Self::AllGather { comm_group, x, out } => Exchange::AllGather {
                comm_group,
                x: input(x),
                out: output(out),
            },
            Self::ReduceScatter { comm_group, x, out } => Exchange::ReduceScatter {
                comm_group,
                x: input(x),
                out: output(out),
            },
            Self::Send(x) => Exchange::Send(input(x)),
            Self::Receive(out) => Exchange::Receive(output(out)),
        }
    }

    /// `None` between stages.
    pub fn comm_group(self) -> Option<CommGroup> {
        match self {
            Self::AllReduce { .. } => Some(CommGroup::Tp),
            Self::AllGather { comm_group, .. } | Self::ReduceScatter { comm_group, .. } => {
                Some(comm_group)
            }
            Self::Send(_) | Self::Receive(_) => None,
        }
    }

    pub fn input(self) -> Option<Matrix> {
        match self {
            Self::AllReduce { x, .. }
            | Self::AllGather { x, .. }
            | Self::ReduceScatter { x, .. }
            | Self::Send(x) => Some(x),
            Self::Receive(_) => None,
        }
    }

    pub fn output(self) -> Option<Matrix> {
        match self {
            Self::AllReduce { out, .. }
            | Self::AllGather { out, .. }
            | Self::ReduceScatter { out, .. }
            | Self::Receive(out) => Some(out),
            Self::Send(_) => None,
        }
    }
}

impl Operation for Exchange {
    fn reads(&self) -> Vec<BufferId> {
        self.input().iter().map(|x| x.buffer).collect()
    }

    fn writes(&self) -> Vec<BufferId> {
        self.output().iter().map(|out| out.buffer).collect()
    }

    fn effect(&self) -> Effect {
        Effect::Communication
    }

    fn cost(&self, _: &Record, _: StepSize) -> Cost {
        Cost::default()
    }

    fn calls(&self, record: &Record) -> Vec<Call> {
        let (collective, whole) = match *self {
            Self::AllReduce { x, .. } => (Collective::AllReduce, x),
            Self::AllGather { out, .. } => (Collective::AllGather, out),
            Self::ReduceScatter { x, .. } => (Collective::ReduceScatter, x),
            Self::Send(x) => (Collective::Send, x),
            Self::Receive(out) => (Collective::Receive, out),
        };
        vec![Call::Exchange {
            collective,
            bytes: record.bytes(whole),
            across_groups: self.comm_group() == Some(CommGroup::Dp),
        }]
    }
}

/// For each of the ranks that hold the same heads and other tokens, this one among them: a run of
/// elements for it, and one from it.
#[derive(Clone, Debug)]
pub(crate) struct AllToAll<M = Matrix> {
    pub sends: Vec<M>,
    pub receives: Vec<M>,
}

impl Operation for AllToAll {
    fn reads(&self) -> Vec<BufferId> {
        self.sends.iter().map(|rows| rows.buffer).collect()
    }

    fn writes(&self) -> Vec<BufferId> {
        let mut buffers = Vec::from_iter(self.receives.iter().map(|rows| rows.buffer));
        buffers.dedup();
        buffers
    }

    fn effect(&self) -> Effect {
        Effect::Communication
    }

    fn cost(&self, _: &Record, _: StepSize) -> Cost {
        Cost::default()
    }

    fn calls(&self, record: &Record) -> Vec<Call> {
        vec![Call::Exchange {
            collective: Collective::AllToAll,
            bytes: self.sends.iter().map(|&rows| record.bytes(rows)).sum(),
            across_groups: true,
        }]
    }
}

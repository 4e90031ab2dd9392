//! The part of a step that is timed for one operation.

use crate::core::{Result, Strategy};
use crate::cuda::lower::{
    ChosenTactics, Kind, Launch, Lowering, Resource, Schedule, Tactic, TuningCandidate,
};
use crate::cuda::sys::DeviceSlice;
use crate::graph::BufferId;
use crate::graph::ops::{Dispatch, Op};

/// An operation is timed in this many layers, one after another. So each has weights of its own, and
/// starts while the last is ending, as it would in a step.
const MOST_LAYERS: usize = 8;
/// Beyond the first layer, none is added that would keep more bytes of buffers than this.
const MOST_BYTES: usize = 32 << 20;

pub(crate) struct Excerpt {
    /// They have the same key and tactics.
    pub candidates: Vec<TuningCandidate>,
    pub hint: Option<Strategy>,
}

impl Excerpt {
    /// One for each key in the step.
    pub fn all(lowering: &Lowering) -> Vec<Self> {
        let (record, schedule, mut all) = (lowering.record, lowering.schedule, Vec::<Self>::new());
        for candidate in lowering.candidates() {
            let written = ops(&candidate, schedule).flat_map(Op::writes);
            let hint = written.map(|buffer| record.buffers[buffer].strategy).max();
            let hint = hint.flatten();
            let Some(known) = all.iter_mut().find(|it| it.first().key == candidate.key) else {
                let candidates = vec![candidate];
                all.push(Self { candidates, hint });
                continue;
            };
            known.hint = known.hint.max(hint);
            let bytes = used(&candidate, schedule).map(|buffer| record.buffers[buffer].bytes());
            let layers = known.candidates.len() + 1;
            // Two turns of peers in a row must not have the same slot.
            if candidate.kind != Kind::Collective
                && candidate.tactics == known.first().tactics
                && layers <= MOST_LAYERS
                && layers * bytes.sum::<usize>() <= MOST_BYTES
            {
                known.candidates.push(candidate);
            }
        }
        all
    }

    pub fn first(&self) -> &TuningCandidate {
        &self.candidates[0]
    }

    /// All that it reads or writes.
    pub fn buffers(&self, schedule: &Schedule) -> Vec<BufferId> {
        let candidates = self.candidates.iter();
        candidates
            .flat_map(|candidate| used(candidate, schedule))
            .collect()
    }

    /// What is inside it goes by `chosen`.
    pub fn launches(
        &self,
        lowering: Lowering,
        mut chosen: ChosenTactics,
        tactic: Tactic,
    ) -> Result<Vec<Launch>> {
        (self.candidates.iter()).for_each(|candidate| chosen.set(candidate, tactic));
        let mut launches = Vec::new();
        for candidate in &self.candidates {
            launches.extend(lowering.launches_of(candidate, &chosen)?);
        }
        Ok(launches)
    }

    /// The numbers that it gives to the rest of the step.
    pub fn results(&self, lowering: &Lowering) -> Vec<DeviceSlice> {
        let (record, schedule) = (lowering.record, lowering.schedule);
        let buffers = (self.candidates.iter()).flat_map(|candidate| results(candidate, schedule));
        let run = |buffer| lowering.slice(record.whole(buffer));
        buffers.map(run).collect()
    }

    /// The input of a collective, if it was written where later turns have written over it.
    pub fn lost_input(&self, lowering: &Lowering) -> Option<DeviceSlice> {
        match lowering.schedule.groups[self.first().groups[0]]
            .kernels
            .resource()
        {
            Resource::PeerSlot(slot) => slot.input.map(|x| lowering.slice(x)),
            _ => None,
        }
    }
}

fn ops<'a>(candidate: &'a TuningCandidate, schedule: &'a Schedule) -> impl Iterator<Item = &'a Op> {
    candidate
        .groups
        .iter()
        .flat_map(|&at| schedule.groups[at].ops)
}

fn used<'a>(
    candidate: &'a TuningCandidate,
    schedule: &'a Schedule,
) -> impl Iterator<Item = BufferId> {
    ops(candidate, schedule).flat_map(|op| [op.reads(), op.writes()].concat())
}

/// What only the candidate's own operations read may never be stored. Quantised values and index lists are not compared.
fn results(candidate: &TuningCandidate, schedule: &Schedule) -> Vec<BufferId> {
    let numbers = ops(candidate, schedule).flat_map(|op| match op {
        Op::Quantize(_) => Vec::new(),
        Op::Dispatch(Dispatch { routing, .. }) => vec![routing.weights.buffer],
        _ => op.writes(),
    });
    let is_read_outside = |buffer: &BufferId| {
        let inside = ops(candidate, schedule).filter(|op| op.reads().contains(buffer));
        schedule.readers[*buffer] > inside.count()
    };
    numbers.filter(is_read_outside).collect()
}

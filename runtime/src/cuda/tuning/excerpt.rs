//! The part of a step that is timed for one operation.

use crate::core::{Result, Strategy};
use crate::cuda::lower::{Kind, Launch, Lowering, Offer, Picks, Run, Tactic};
use crate::cuda::placement::Form;
use crate::cuda::schedule::Schedule;
use crate::graph::BufferId;
use crate::graph::ops::Op;

/// An operation is timed in this many layers, one after another. So each has weights of its own, and
/// starts while the last is ending, as it would in a step.
const MOST_LAYERS: usize = 8;
/// Beyond the first layer, none is added that would keep more bytes of buffers than this.
const MOST_BYTES: usize = 32 << 20;

pub(crate) struct Excerpt {
    /// They have the same key and tactics.
    pub offers: Vec<Offer>,
    pub hint: Option<Strategy>,
}

impl Excerpt {
    /// One for each key in the step.
    pub fn all(lowering: &Lowering) -> Vec<Self> {
        let (record, schedule, mut all) = (lowering.record, lowering.schedule, Vec::<Self>::new());
        for offer in lowering.offers() {
            let written = ops(&offer, schedule).flat_map(Op::writes);
            let hint = written.map(|buffer| record.buffers[buffer].strategy).max();
            let hint = hint.flatten();
            let Some(known) = all.iter_mut().find(|it| it.first().key == offer.key) else {
                let offers = vec![offer];
                all.push(Self { offers, hint });
                continue;
            };
            known.hint = known.hint.max(hint);
            let bytes = used(&offer, schedule).map(|buffer| record.buffers[buffer].bytes());
            let layers = known.offers.len() + 1;
            // Two turns of peers in a row must not have the same slot.
            if offer.kind != Kind::Collective
                && offer.tactics == known.first().tactics
                && layers <= MOST_LAYERS
                && layers * bytes.sum::<usize>() <= MOST_BYTES
            {
                known.offers.push(offer);
            }
        }
        all
    }

    pub fn first(&self) -> &Offer {
        &self.offers[0]
    }

    /// All that it reads or writes.
    pub fn buffers(&self, schedule: &Schedule) -> Vec<BufferId> {
        let offers = self.offers.iter();
        offers.flat_map(|offer| used(offer, schedule)).collect()
    }

    /// What is inside it goes by `picks`.
    pub fn launches(
        &self,
        lowering: Lowering,
        mut picks: Picks,
        tactic: Tactic,
    ) -> Result<Vec<Launch>> {
        (self.offers.iter()).for_each(|offer| picks.set(offer, tactic));
        let mut launches = Vec::new();
        for offer in &self.offers {
            launches.extend(lowering.launches_of(offer, &picks)?);
        }
        Ok(launches)
    }

    /// The numbers that it gives to the rest of the step.
    pub fn results(&self, lowering: &Lowering) -> Vec<Run> {
        let (record, schedule) = (lowering.record, lowering.schedule);
        let buffers = (self.offers.iter()).flat_map(|offer| results(offer, schedule));
        let run = |buffer| lowering.run(record.whole(buffer));
        buffers.map(run).collect()
    }

    /// The input of a collective, if it was written where later turns have written over it.
    pub fn lost_input(&self, lowering: &Lowering) -> Option<Run> {
        match lowering.schedule.groups[self.first().groups[0]].form {
            Form::BetweenPeers(turn) if turn.is_in_place => Some(lowering.run(turn.x)),
            _ => None,
        }
    }
}

fn ops<'a>(offer: &'a Offer, schedule: &'a Schedule) -> impl Iterator<Item = &'a Op> {
    offer.groups.iter().flat_map(|&at| schedule.groups[at].ops)
}

fn used<'a>(offer: &'a Offer, schedule: &'a Schedule) -> impl Iterator<Item = BufferId> {
    ops(offer, schedule).flat_map(|op| [op.reads(), op.writes()].concat())
}

/// What only the offer's own operations read may never be stored. Codes and lists are no numbers.
fn results(offer: &Offer, schedule: &Schedule) -> Vec<BufferId> {
    let numbers = ops(offer, schedule).flat_map(|op| match op {
        Op::Quantize(_) => Vec::new(),
        Op::Dispatch { routing, .. } => vec![routing.weights.buffer],
        _ => op.writes(),
    });
    let is_read_outside = |buffer: &BufferId| {
        let inside = ops(offer, schedule).filter(|op| op.reads().contains(buffer));
        schedule.readers[*buffer] > inside.count()
    };
    numbers.filter(is_read_outside).collect()
}

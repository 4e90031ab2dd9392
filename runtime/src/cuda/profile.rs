//! Times each launch of a step in its place.
//!
//! A stamp follows each group of operations, and a group's time runs from the stamp before it to
//! its own. Unlike an event, a stamp still lets the next kernel start early.

use std::sync::Arc;

use super::Cuda;
use crate::core::Result;
use crate::cuda::lower::{ChosenTactics, Schedule, Shape};
use crate::cuda::ops::schedule_record;
use crate::cuda::sys::{Gpu, Memory};
use crate::exec::{Launch, SequenceChunk, Step, Timing};
use crate::graph::StepSize;

/// They come first, and the last two show what a stamp itself takes.
pub(crate) const OPENING_STAMPS: usize = 4;

/// With one for each group, and one for sampling.
pub(crate) fn stamps(gpu: &Arc<Gpu>, schedule: &Schedule) -> Result<Memory> {
    Memory::zeroed(
        gpu,
        (OPENING_STAMPS + schedule.groups.len() + 1) * size_of::<u64>(),
    )
}

impl Cuda {
    /// Of the step that has just run.
    pub(super) fn timings(
        &self,
        step: &Step,
        shape: Shape,
        stamps: &Memory,
    ) -> Result<Vec<Timing>> {
        let mut times = vec![0u64; stamps.bytes / size_of::<u64>()];
        self.gpu.download(stamps.address, &mut times)?;
        let record = self.record(shape)?;
        let schedule = schedule_record(&record, shape.decodes, self.target);
        let chosen = ChosenTactics::new(&self.lowering(&record, &schedule, shape), &self.choices);
        let forks = schedule.forks.iter().filter(|fork| !chosen.undoes(fork));
        let sides = Vec::from_iter(forks.map(|fork| (fork.main.start, fork.side.clone())));

        let (rank, mean) = (
            &self.program.rank,
            mean_of(step.chunks_of(self.program.rank.group)),
        );
        let timing = |(at, nanoseconds): (usize, u64)| {
            let beside = sides.iter().any(|(_, side)| side.contains(&at));
            let timing = match schedule.groups.get(at) {
                Some(group) => {
                    let launch = Launch::new((group.ops, beside), &record, &schedule.readers, mean);
                    Timing::of(&launch, group.ops, &record)
                }
                None => Timing::of_sampling(&record),
            };
            Timing {
                rank: rank.index(),
                microseconds: nanoseconds as f64 / 1e3,
                ..timing
            }
        };
        Ok(durations(&times, &sides).into_iter().map(timing).collect())
    }
}

/// The time of each group that has a stamp. A second stream starts from where its fork does.
fn durations(times: &[u64], sides: &[(usize, std::ops::Range<usize>)]) -> Vec<(usize, u64)> {
    let (opening, ends) = times.split_at(OPENING_STAMPS);
    let start = opening[OPENING_STAMPS - 1];
    let overhead = start.saturating_sub(opening[OPENING_STAMPS - 2]);
    let duration = |(at, &end): (usize, &u64)| {
        let earlier = match sides.iter().find(|(_, side)| side.contains(&at)) {
            Some((fork, side)) => [&ends[..*fork], &ends[side.start..at]],
            None => [&ends[..at], &[]],
        };
        let ready = earlier.into_iter().flatten().fold(start, |a, &b| a.max(b));
        (end > 0).then(|| (at, end.saturating_sub(ready + overhead)))
    };
    ends.iter().enumerate().filter_map(duration).collect()
}

/// As if every sequence had the mean length.
fn mean_of(chunks: &[SequenceChunk]) -> StepSize {
    let batch = chunks.len().max(1);
    let mean =
        |of: fn(&SequenceChunk) -> usize| chunks.iter().map(of).sum::<usize>().div_ceil(batch);
    StepSize {
        batch,
        tokens: mean(|chunk| chunk.tokens.len()),
        context: mean(SequenceChunk::end),
        resolution: None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_branch_counts_from_its_fork_and_a_join_from_the_later_branch() {
        // Group 1 has no launch, 2 and 3 are one branch, and 4 is the other.
        let times = [90, 95, 99, 100, 111, 0, 122, 143, 132, 154];
        let found = durations(&times, &[(2, 4..5)]);
        assert_eq!(found, [(0, 10), (2, 10), (3, 20), (4, 20), (5, 10)]);
    }
}

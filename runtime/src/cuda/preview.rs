//! What this back end would make of a rank on an H100, worked out with no GPU.

use super::state::SPARE_BYTES;
use crate::core::{Result, StepLimits};
use crate::cuda::lower::{Schedule, Shapes};
use crate::cuda::ops::schedule_record;
use crate::cuda::sys::Target;
use crate::exec::Step;
use crate::graph::ops::Op;
use crate::graph::{Program, Record};

fn h100(program: &Program) -> Target {
    Target::typical(90, program.rank.mapping.tp_size())
}

/// One step of one rank.
pub(crate) struct Preview {
    pub record: Record,
    decodes: bool,
    target: Target,
}

impl Preview {
    pub fn new(program: &Program, step: &Step) -> Result<Self> {
        let shape = Shapes::widest(program).of(step);
        Ok(Self {
            record: program.record(shape.bucket)?,
            decodes: shape.decodes,
            target: h100(program),
        })
    }

    /// The operations of each launch, and whether it is on the second stream.
    pub fn launches(&self) -> impl Iterator<Item = (&[Op], bool)> {
        let Schedule {
            groups,
            forks,
            arena,
            ..
        } = schedule_record(&self.record, self.decodes, self.target);
        let mut is_beside = vec![false; groups.len()];
        forks
            .into_iter()
            .for_each(|fork| is_beside[fork.side].fill(true));
        let launches = groups.into_iter().map(|group| group.ops).zip(is_beside);
        launches.filter(move |(ops, _)| match &ops[0] {
            Op::HostInput(_) => false,
            Op::Stack(stack) => !arena.holds(stack),
            _ => true,
        })
    }

    /// The memory that a rank needs beside its weights and cache: for a diffusion model in this step,
    /// and for any other whatever the step.
    pub fn working_bytes(&self, program: &Program, limits: StepLimits) -> Result<usize> {
        let bytes =
            |record: &Record| schedule_record(record, false, self.target).arena.bytes + SPARE_BYTES;
        Ok(match program.tokens {
            Some(_) => bytes(&self.record),
            None => {
                let shapes = Shapes {
                    limits,
                    ..Shapes::widest(program)
                };
                bytes(&program.record(shapes.largest().bucket)?)
            }
        })
    }
}

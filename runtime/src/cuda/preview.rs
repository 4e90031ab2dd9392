//! What this back end would make of a rank on an H100, worked out with no GPU.

use super::arena::Arena;
use super::lower::{Target, cache_pitch};
use super::placement::place;
use super::residents::SPARE_BYTES;
use super::step::Shape;
use crate::backend::Step;
use crate::program::Program;
use crate::record::{CacheShape, Op, Record};
use crate::{Dtype, Result};

fn h100(program: &Program) -> Target {
    Target::typical(90, program.rank.mapping.tp)
}

/// One step of one rank.
pub(crate) struct Preview {
    pub record: Record,
    decodes: bool,
    target: Target,
}

impl Preview {
    pub fn new(program: &Program, step: &Step) -> Result<Self> {
        let shape = Shape::of(step);
        Ok(Self {
            record: program.record(shape.bucket)?,
            decodes: shape.decodes,
            target: h100(program),
        })
    }

    /// The operations of each launch.
    pub fn launches(&self) -> impl Iterator<Item = &[Op]> {
        let groups = place(&self.record, self.decodes, self.target);
        groups.into_iter().map(|group| group.ops)
    }

    /// The memory that a rank needs beside its weights and cache, whatever the step.
    pub fn working_bytes(program: &Program) -> Result<usize> {
        let largest = program.record(Shape::LARGEST.bucket)?;
        Ok(Arena::assign(&largest, &place(&largest, false, h100(program))).bytes + SPARE_BYTES)
    }

    /// The keys and values of one position.
    pub fn position_bytes(cache: CacheShape, dtype: Dtype) -> usize {
        2 * cache.heads * cache_pitch(cache) * dtype.size()
    }
}

//! What this back end would make of a rank on an H100, worked out with no GPU.

use super::arena::Arena;
use super::lower::{Target, cache_pitch};
use super::placement::place;
use super::residents::SPARE_BYTES;
use super::step::Shape;
use crate::backend::Span;
use crate::program::Program;
use crate::record::{CacheShape, Op, Record};
use crate::{Dtype, Result};

const H100: Target = Target {
    sm: 90,
    multiprocessors: 132,
    shared_bytes: 227 << 10,
};

/// One step of one rank.
pub(crate) struct Preview {
    pub record: Record,
    decodes: bool,
}

impl Preview {
    pub fn new(program: &Program, spans: &[Span]) -> Result<Self> {
        let shape = Shape::of(spans);
        Ok(Self {
            record: program.record(shape.bucket)?,
            decodes: shape.decodes,
        })
    }

    /// The operations of each launch.
    pub fn launches(&self) -> impl Iterator<Item = &[Op]> {
        let groups = place(&self.record, self.decodes, H100);
        groups.into_iter().map(|group| group.ops)
    }

    /// The memory that a rank needs beside its weights and cache, whatever the step.
    pub fn working_bytes(program: &Program) -> Result<usize> {
        let largest = program.record(Shape::LARGEST.bucket)?;
        Ok(Arena::assign(&largest, &place(&largest, false, H100)).bytes + SPARE_BYTES)
    }

    /// The keys and values of one position.
    pub fn position_bytes(cache: CacheShape, dtype: Dtype) -> usize {
        2 * cache.heads * cache_pitch(cache) * dtype.size()
    }
}

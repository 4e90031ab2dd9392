//! What a fusion is chosen from.

use super::{Group, Lower};
use crate::cuda::sys::Target;
use crate::graph::ops::Op;
use crate::graph::{Matrix, Record};

/// The kernels for some operations from the start of [`Matcher::ops`], and how many those are.
pub(crate) type Fusion<'a> = Option<(Box<dyn Lower + 'a>, usize)>;

pub(crate) fn fused<'a>(kernels: impl Lower + 'a, ops: usize) -> Fusion<'a> {
    Some((Box::new(kernels), ops))
}

pub(crate) struct Matcher<'a> {
    pub record: &'a Record,
    /// Those that are in no group yet.
    pub ops: &'a [Op],
    pub groups: Vec<Group<'a>>,
    /// How many operations read each buffer.
    pub readers: Vec<usize>,
    /// Whether each sequence has exactly one token.
    pub decodes: bool,
    pub target: Target,
}

impl Matcher<'_> {
    pub fn has_one_reader(&self, matrix: Matrix) -> bool {
        self.readers[matrix.buffer] == 1
    }
}

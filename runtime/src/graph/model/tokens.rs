//! A dense model's token axes, their lengths in one sample, and each rank's run of them.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::axis::MAX_SIZE;
use crate::core::mapping::even_run;
use crate::core::{Error, Result};

/// The compiler's limit, which does not count joined axes.
const MOST_AXES: usize = 16;

/// An axis whose length the inputs give.
#[derive(Clone, Copy, Debug)]
pub struct TokenAxis {
    name: &'static str,
    sides: &'static [&'static str],
    parts: &'static [&'static str],
    /// Another axis, and how many times as long this is.
    base: Option<(&'static str, usize)>,
    is_split: bool,
    is_ragged: bool,
}

impl TokenAxis {
    pub const fn plain(name: &'static str) -> Self {
        Self {
            name,
            sides: &[],
            parts: &[],
            base: None,
            is_split: false,
            is_ragged: false,
        }
    }

    /// An encoder's, along which a step's sequences are packed.
    pub const fn ragged(name: &'static str) -> Self {
        Self {
            is_ragged: true,
            ..Self::plain(name)
        }
    }

    pub const fn scaled(name: &'static str, base: &'static str, factor: usize) -> Self {
        Self {
            base: Some((base, factor)),
            ..Self::plain(name)
        }
    }

    pub const fn grid(name: &'static str, sides: &'static [&'static str]) -> Self {
        Self {
            sides,
            ..Self::plain(name)
        }
    }

    pub const fn joined(name: &'static str, parts: &'static [&'static str]) -> Self {
        Self {
            parts,
            ..Self::plain(name)
        }
    }

    /// Has `@shard(sp)`.
    pub const fn split(self) -> Self {
        Self {
            is_split: true,
            ..self
        }
    }
}

/// For each axis that is not joined. It is 0 where nothing has given it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Lengths([u32; MOST_AXES]);

/// The token axes of one sample, over `sp` ranks. A rank's part of a joined axis is its runs of the
/// parts, one after the other, so joining moves no token between ranks.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Tokens {
    pub axes: &'static [TokenAxis],
    pub lengths: Lengths,
    pub sp: usize,
}

impl Tokens {
    /// With one length for every axis, grids too, which is enough to find a model's weights and kernels.
    pub fn all_of(self, length: usize) -> Self {
        Self {
            lengths: Lengths([length as u32; _]),
            ..self
        }
    }

    /// The same lengths, for another degree.
    pub fn over(self, sp: usize) -> Result<Self> {
        let mut other = Self {
            sp,
            lengths: Lengths::default(),
            ..self
        };
        let mut given = self
            .axes
            .iter()
            .filter(|axis| axis.parts.is_empty() && self.length(axis.name) > 0);
        given.try_for_each(|axis| other.set(axis.name, self.length(axis.name)))?;
        Ok(other)
    }

    /// An encoder's one axis.
    pub fn ragged(&self) -> Option<&'static str> {
        Some(self.axes.iter().find(|axis| axis.is_ragged)?.name)
    }

    /// How many times as long the axis is as its base.
    pub fn factor(&self, name: &str) -> usize {
        self.axis(name)
            .and_then(|axis| axis.base)
            .map_or(1, |(_, factor)| factor)
    }

    pub fn has_split_axis(&self) -> bool {
        self.axes.iter().any(|axis| axis.is_split)
    }

    /// Whether each rank holds only some of the axis.
    pub fn is_split(&self, name: &str) -> bool {
        self.sp > 1 && self.axis(name).is_some_and(|axis| axis.is_split)
    }

    /// Empty unless it is a grid.
    pub fn sides(&self, name: &str) -> &'static [&'static str] {
        self.axis(name).map_or(&[], |axis| axis.sides)
    }

    /// Empty unless it is joined.
    pub fn parts(&self, name: &str) -> &'static [&'static str] {
        self.axis(name).map_or(&[], |axis| axis.parts)
    }

    /// Over all ranks.
    pub fn length(&self, name: &str) -> usize {
        match self.slot(name) {
            Some(slot) => self.lengths.0[slot] as usize,
            None => self.parts(name).iter().map(|part| self.length(part)).sum(),
        }
    }

    /// The tokens that the rank with this `place` holds.
    pub fn runs(&self, name: &str, place: usize) -> Vec<Range<usize>> {
        let (mut runs, mut before) = (Vec::new(), 0);
        let (parts, alone) = (self.parts(name), [name]);
        for part in if parts.is_empty() { &alone } else { parts } {
            let length = self.length(part);
            let run = if self.is_split(part) {
                even_run(length, self.sp, place)
            } else {
                0..length
            };
            runs.push(before + run.start..before + run.end);
            before += length;
        }
        runs
    }

    pub fn held(&self, name: &str, place: usize) -> usize {
        self.runs(name, place).iter().map(Range::len).sum()
    }

    /// Notes a length, and those that follow from it.
    pub fn set(&mut self, name: &str, length: usize) -> Result<()> {
        let (known, sp) = (self.length(name), self.sp);
        let refusal = if !(1..=MAX_SIZE).contains(&length) {
            format!("which is not between 1 and {MAX_SIZE}")
        } else if known != 0 && known != length {
            format!("but it already has {known}")
        } else if self.is_split(name) && length < sp {
            format!("which is too short for sp={sp}")
        } else {
            let slot = self
                .slot(name)
                .expect("the compiler gives no joined axis a length");
            self.lengths.0[slot] = length as u32;
            return self
                .set_multiples_of(name)
                .and_then(|()| self.set_grids_with(name));
        };
        Err(Error::Request(format!(
            "the axis `{name}` would have length {length}, {refusal}"
        )))
    }

    fn set_multiples_of(&mut self, base: &str) -> Result<()> {
        let mut multiples = self
            .axes
            .iter()
            .filter(|axis| axis.base.is_some_and(|it| it.0 == base));
        multiples
            .try_for_each(|axis| self.set(axis.name, self.length(base) * self.factor(axis.name)))
    }

    fn set_grids_with(&mut self, side: &str) -> Result<()> {
        for grid in self.axes.iter().filter(|axis| axis.sides.contains(&side)) {
            let lengths = grid.sides.iter().map(|side| self.length(side));
            if let length @ 1.. = lengths.fold(1, usize::saturating_mul) {
                self.set(grid.name, length)?;
            }
        }
        Ok(())
    }

    fn axis(&self, name: &str) -> Option<&'static TokenAxis> {
        self.axes.iter().find(|axis| axis.name == name)
    }

    fn slot(&self, name: &str) -> Option<usize> {
        let mut declared = self.axes.iter().filter(|axis| axis.parts.is_empty());
        declared.position(|axis| axis.name == name)
    }
}

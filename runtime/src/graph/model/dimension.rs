//! Where each part of a joined dimension lies.

use std::ops::{BitOr, Mul};

use super::axis::Axis;

/// One dimension of a stored tensor: axes multiplied with `*` and joined with `|`.
#[derive(Clone, Debug)]
pub struct Dimension {
    pub(super) size: usize,
    /// The plain products that remain when every join is multiplied out.
    pub(super) parts: Vec<Part>,
}

#[derive(Clone, Debug, Default)]
pub(super) struct Part {
    pub offset: usize,
    pub axes: Vec<Axis>,
    /// For each axis, from one index to the next.
    pub strides: Vec<usize>,
}

impl Dimension {
    pub(super) fn product(factors: impl IntoIterator<Item = impl Into<Self>>) -> Self {
        let one = Self {
            size: 1,
            parts: vec![Part::default()],
        };
        factors.into_iter().fold(one, Mul::mul)
    }
}

impl From<Axis> for Dimension {
    fn from(axis: Axis) -> Self {
        let part = Part {
            offset: 0,
            axes: vec![axis],
            strides: vec![1],
        };
        Self {
            size: axis.whole,
            parts: vec![part],
        }
    }
}

// Sizes come from the config. They saturate here, and loading the weight then refuses them.
impl<T: Into<Self>> Mul<T> for Dimension {
    type Output = Self;

    fn mul(self, inner: T) -> Self {
        let inner: Self = inner.into();
        let scale = |count: &usize| count.saturating_mul(inner.size);
        let nest = |outer: &Part, part: &Part| Part {
            offset: scale(&outer.offset).saturating_add(part.offset),
            axes: [&outer.axes[..], &part.axes].concat(),
            strides: outer
                .strides
                .iter()
                .map(scale)
                .chain(part.strides.clone())
                .collect(),
        };
        let parts =
            (self.parts.iter()).flat_map(|outer| inner.parts.iter().map(|part| nest(outer, part)));
        Self {
            size: scale(&self.size),
            parts: parts.collect(),
        }
    }
}

impl<T: Into<Self>> BitOr<T> for Dimension {
    type Output = Self;

    fn bitor(mut self, next: T) -> Self {
        let next: Self = next.into();
        self.parts.extend(next.parts.into_iter().map(|part| Part {
            offset: part.offset.saturating_add(self.size),
            ..part
        }));
        self.size = self.size.saturating_add(next.size);
        self
    }
}

impl<T: Into<Dimension>> Mul<T> for Axis {
    type Output = Dimension;

    fn mul(self, inner: T) -> Dimension {
        Dimension::from(self) * inner
    }
}

impl<T: Into<Dimension>> BitOr<T> for Axis {
    type Output = Dimension;

    fn bitor(self, next: T) -> Dimension {
        Dimension::from(self) | next
    }
}

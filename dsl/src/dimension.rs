//! Axes multiplied (`a, b`) and joined (`a | b`), nested at will.

use crate::ids::AxisId;

/// A product of factors, outermost first.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Dimension(pub Vec<Factor>);

#[derive(Clone, Debug, PartialEq)]
pub enum Factor {
    Axis(AxisId),
    /// Its parts lie one after the other.
    Join(Vec<Dimension>),
}

impl Dimension {
    pub(crate) fn of(axes: &[AxisId]) -> Self {
        Self(axes.iter().copied().map(Factor::Axis).collect())
    }

    pub(crate) fn product(factors: impl IntoIterator<Item = Self>) -> Self {
        Self(factors.into_iter().flat_map(|factor| factor.0).collect())
    }

    pub(crate) fn join(parts: Vec<Self>) -> Self {
        Self(vec![Factor::Join(parts)])
    }

    pub fn is_joined(&self) -> bool {
        self.0
            .iter()
            .any(|factor| matches!(factor, Factor::Join(_)))
    }

    /// Every axis, as often as it is written.
    pub fn axes(&self) -> Vec<AxisId> {
        let axes = |factor: &Factor| match factor {
            Factor::Axis(axis) => vec![*axis],
            Factor::Join(parts) => parts.iter().flat_map(Self::axes).collect(),
        };
        self.0.iter().flat_map(axes).collect()
    }

    /// Multiplies out the first join: `a, (b | c)` gives `a, b` and `a, c`.
    pub(crate) fn divide(&self) -> Option<Vec<Self>> {
        self.0.iter().enumerate().find_map(|(n, factor)| {
            let Factor::Join(parts) = factor else {
                return None;
            };
            let within = |part: &Self| Self([&self.0[..n], &part.0, &self.0[n + 1..]].concat());
            Some(parts.iter().map(within).collect())
        })
    }

    /// The plain products that remain when every join is multiplied out.
    pub fn parts(&self) -> Vec<Vec<AxisId>> {
        match self.divide() {
            Some(parts) => parts.iter().flat_map(Self::parts).collect(),
            None => vec![self.axes()],
        }
    }

    /// The length of [`Self::parts`], without making them.
    pub(crate) fn count_parts(&self) -> usize {
        let count = |factor: &Factor| match factor {
            Factor::Axis(_) => 1,
            Factor::Join(parts) => parts
                .iter()
                .map(Self::count_parts)
                .fold(0, usize::saturating_add),
        };
        self.0.iter().map(count).fold(1, usize::saturating_mul)
    }
}

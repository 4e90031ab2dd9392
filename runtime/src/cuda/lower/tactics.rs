//! The other ways in which launches can run. None changes how operations are grouped or where buffers
//! lie, so each can be timed in place, on what a real step has left.

use std::collections::HashMap;
use std::fmt;

use super::Lowering;
use super::tiled::Tiling;
use crate::cuda::schedule::Fork;
use crate::exec::tune::{Choices, DEFAULT, Key};
use crate::graph::ops::CustomTactic;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) enum Tactic {
    #[default]
    Default,
    /// cuBLASLt, with this one of the algorithms that it suggests.
    Library(usize),
    /// Copies of weights in flight.
    Stages(usize),
    /// Rows in a tile, which decides between `few_rows.cu` and `grouped.cu`.
    Tiles(usize),
    /// `tiled.cu`.
    Tiled(Tiling),
    /// The fewest positions in a split of decoding's attention.
    Split(usize),
    /// Positions that attention reads at once.
    Keys(usize),
    WithoutCopyEngine,
    WithoutWgmma,
    /// Narrow heads get no second block or band.
    Single,
    Cudnn,
    WithoutCudnn,
    Nccl,
    OneStream,
    Custom(CustomTactic),
}

/// One place in a step where there is a choice.
pub(crate) struct Offer {
    pub key: Key,
    pub tactics: Vec<Tactic>,
    /// Those of the schedule that it is about.
    pub groups: Vec<usize>,
    pub kind: Kind,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Kind {
    Kernels,
    Collective,
    /// Its groups have offers of their own.
    Fork,
}

/// What was chosen for each group, and for the fork that each group is in.
#[derive(Default)]
pub(crate) struct Picks(HashMap<(usize, bool), Tactic>);

impl Picks {
    pub fn new(lowering: &Lowering, choices: &Choices) -> Self {
        let mut picks = Self::default();
        if choices.is_empty() {
            return picks;
        }
        for offer in &lowering.offers() {
            let choice = choices.get(&offer.key, &offer.names(), offer.kind == Kind::Collective);
            if let Some(tactic) = choice.and_then(|choice| offer.named(&choice.tactic)) {
                picks.set(offer, tactic);
            }
        }
        picks
    }

    pub fn set(&mut self, offer: &Offer, tactic: Tactic) {
        let is_fork = offer.kind == Kind::Fork;
        (self.0).extend(offer.groups.iter().map(|&at| ((at, is_fork), tactic)));
    }

    pub(super) fn of_group(&self, at: usize) -> Tactic {
        self.0.get(&(at, false)).copied().unwrap_or_default()
    }

    pub fn undoes(&self, fork: &Fork) -> bool {
        self.0.get(&(fork.main.start, true)) == Some(&Tactic::OneStream)
    }
}

impl Offer {
    pub(super) fn new(
        operation: &str,
        shape: String,
        others: impl IntoIterator<Item = Tactic>,
    ) -> Self {
        Self {
            key: Key {
                operation: operation.into(),
                shape,
            },
            tactics: [Tactic::Default].into_iter().chain(others).collect(),
            groups: Vec::new(),
            kind: Kind::Kernels,
        }
    }

    pub fn names(&self) -> Vec<String> {
        self.tactics.iter().map(Tactic::to_string).collect()
    }

    pub fn named(&self, name: &str) -> Option<Tactic> {
        (self.tactics.iter().copied()).find(|tactic| tactic.to_string() == name)
    }
}

/// The cache holds these names.
impl fmt::Display for Tactic {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Default => f.write_str(DEFAULT),
            Self::Library(algorithm) => write!(f, "cuBLASLt {algorithm}"),
            Self::Stages(stages) => write!(f, "{stages} stages"),
            Self::Tiles(rows) => write!(f, "tiles of {rows}"),
            Self::Tiled(tiling) => tiling.fmt(f),
            Self::Split(positions) => write!(f, "splits of {positions}"),
            Self::Keys(keys) => write!(f, "{keys} keys"),
            Self::WithoutCopyEngine => f.write_str("without the copy engine"),
            Self::WithoutWgmma => f.write_str("without wgmma"),
            Self::Single => f.write_str("one block and band"),
            Self::Cudnn => f.write_str("cuDNN"),
            Self::WithoutCudnn => f.write_str("without cuDNN"),
            Self::Nccl => f.write_str("NCCL"),
            Self::OneStream => f.write_str("one stream"),
            Self::Custom(it) => write!(f, "{} on {} x {}", it.function, it.blocks, it.threads),
        }
    }
}

//! The other ways in which launches can run. None changes how operations are grouped or where buffers
//! lie, so each can be timed in place, on what a real step has left.

use std::collections::HashMap;
use std::fmt;

use super::Lowering;
use super::schedule::Fork;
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
    /// Rows in a tile, which decides between the grouped kernels.
    Tiles(usize),
    /// `hopper_gemm.cu`.
    Tiled(Tiling),
    /// `mixed_gemm.cu`.
    Mixed(MixedTiling),
    /// The fewest positions in a split of decoding's attention.
    Split(usize),
    /// Positions that attention reads at once.
    Keys(usize),
    WithoutTma,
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
pub(crate) struct TuningCandidate {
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
    /// Its groups have tuning candidates of their own.
    Fork,
}

/// What was chosen for each group, and for the fork that each group is in.
#[derive(Default)]
pub(crate) struct ChosenTactics(HashMap<(usize, bool), Tactic>);

impl ChosenTactics {
    pub fn new(lowering: &Lowering, choices: &Choices) -> Self {
        let mut chosen = Self::default();
        if choices.is_empty() {
            return chosen;
        }
        for candidate in &lowering.candidates() {
            let choice = choices.get(
                &candidate.key,
                &candidate.names(),
                candidate.kind == Kind::Collective,
            );
            if let Some(tactic) = choice.and_then(|choice| candidate.named(&choice.tactic)) {
                chosen.set(candidate, tactic);
            }
        }
        chosen
    }

    pub fn set(&mut self, candidate: &TuningCandidate, tactic: Tactic) {
        let is_fork = candidate.kind == Kind::Fork;
        (self.0).extend(candidate.groups.iter().map(|&at| ((at, is_fork), tactic)));
    }

    pub fn of_group(&self, at: usize) -> Tactic {
        self.0.get(&(at, false)).copied().unwrap_or_default()
    }

    pub fn undoes(&self, fork: &Fork) -> bool {
        self.0.get(&(fork.main.start, true)) == Some(&Tactic::OneStream)
    }
}

impl TuningCandidate {
    pub fn new(operation: &str, shape: String, others: impl IntoIterator<Item = Tactic>) -> Self {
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
            Self::Mixed(MixedTiling {
                tokens,
                width,
                splits,
                ..
            }) => write!(f, "tiles of {tokens} x {width}, split {splits} ways"),
            Self::Split(positions) => write!(f, "splits of {positions}"),
            Self::Keys(keys) => write!(f, "{keys} keys"),
            Self::WithoutTma => f.write_str("without TMA"),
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

/// Of `mixed_gemm.cu`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct MixedTiling {
    pub tokens: usize,
    /// In weight rows.
    pub width: usize,
    /// Blocks that divide the depth of a tile.
    pub splits: usize,
    /// Those that multiply.
    pub warps: usize,
}

/// Of `hopper_gemm.cu`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Tiling {
    /// In weight rows.
    pub width: usize,
    /// Blocks that divide the depth of a tile.
    pub splits: usize,
    /// Blocks that fetch the same weights together.
    pub multicast: usize,
}

impl fmt::Display for Tiling {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "tiles {} wide", self.width)?;
        match (self.splits, self.multicast) {
            (1, 1) => Ok(()),
            (1, multicast) => write!(f, ", shared by {multicast}"),
            (splits, _) => write!(f, ", split {splits} ways"),
        }
    }
}

//! How long a launch took, for `bench --profile`.

use serde::{Deserialize, Serialize};

use super::launch::Launch;
use crate::graph::Record;
use crate::graph::ops::Op;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Timing {
    pub rank: usize,
    /// The `.model` lines that it comes from.
    pub lines: Vec<String>,
    pub kernel: String,
    /// Whether it is on a second stream.
    pub beside: bool,
    pub microseconds: f64,
    pub bytes: f64,
    pub flops: f64,
}

impl Timing {
    /// Without its rank and its time.
    pub(crate) fn of(launch: &Launch, ops: &[Op], record: &Record) -> Self {
        let cited = ops.iter().flat_map(|op| match op {
            Op::Fused(region) => {
                Vec::from_iter(region.stages.iter().map(|stage| stage.kernel.origin))
            }
            _ => Vec::from_iter(
                op.writes()
                    .first()
                    .map(|&buffer| record.buffers[buffer].line),
            ),
        });
        let mut lines: Vec<String> = Vec::new();
        for line in cited.filter(|line| line.contains(':')) {
            if !lines.iter().any(|known| known == line) {
                lines.push(line.into());
            }
        }
        Self {
            lines,
            kernel: Vec::from_iter(launch.calls.iter().map(ToString::to_string)).join(" + "),
            beside: launch.beside,
            bytes: launch.memory_bytes,
            flops: launch.flops,
            ..Self::default()
        }
    }

    pub(crate) fn of_sampling(record: &Record) -> Self {
        let logits = record
            .logits
            .map(|logits| record.buffers[logits.rows.buffer].bytes());
        Self {
            kernel: "sample".into(),
            bytes: logits.unwrap_or(0) as f64,
            ..Self::default()
        }
    }
}

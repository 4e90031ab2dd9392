//! What one launch does, and how much work that is.

use serde::Serialize;

use crate::graph::ops::Op;
use crate::graph::{Call, Collective, Record, StepSize};

/// Calls that run as one kernel or one collective.
#[derive(Debug, Serialize)]
pub struct Launch {
    pub calls: Vec<Call>,
    /// Whether it is on a second stream, beside the launches just before it.
    pub beside: bool,
    /// Read from and written to the rank's own memory; the mean, over a section's layers.
    pub memory_bytes: f64,
    /// Of matmuls and attention.
    pub flops: f64,
}

impl Launch {
    pub(crate) fn new(
        (ops, beside): (&[Op], bool),
        record: &Record,
        readers: &[usize],
        step: StepSize,
    ) -> Self {
        let mut buffers =
            Vec::from_iter(ops.iter().flat_map(|op| [op.reads(), op.writes()].concat()));
        buffers.sort_unstable();
        buffers.dedup();
        // What one of its operations hands to the others stays on the chip.
        buffers.retain(|buffer| {
            let inside = ops.iter().filter(|op| op.reads().contains(buffer)).count();
            inside == 0
                || inside < readers[*buffer]
                || !ops.iter().any(|op| op.writes().contains(buffer))
        });
        let buffer_bytes = |id: usize| record.buffers[id].bytes();
        let mut launch = Self {
            calls: Vec::new(),
            beside,
            memory_bytes: buffers.into_iter().map(buffer_bytes).sum::<usize>() as f64,
            flops: 0.0,
        };
        for op in ops {
            let (cost, mut calls) = (op.cost(record, step), op.calls(record));
            launch.memory_bytes += cost.weight_bytes(record);
            launch.memory_bytes += cost.cache_bytes;
            launch.flops += cost.flops;
            if let [Call::Quantize { keeps_input, .. }] = &mut calls[..] {
                *keeps_input = !launch.calls.is_empty() && readers[op.reads()[0]] > 1;
            }
            launch.calls.extend(calls);
        }
        launch
    }

    /// Each collective, with its bytes, and whether it is between groups.
    pub fn exchanges(&self) -> impl Iterator<Item = (Collective, usize, bool)> {
        self.calls.iter().filter_map(|call| match *call {
            Call::Exchange {
                collective,
                bytes,
                across_groups,
            } => Some((collective, bytes, across_groups)),
            _ => None,
        })
    }
}

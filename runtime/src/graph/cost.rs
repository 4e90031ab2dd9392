//! The one cost model, which `plan`, `bench`, the profile and the stream scheduler all read.

use serde::Serialize;

use super::record::{Record, StateId, WeightId};
use crate::graph::ops::Op;

/// The step that a plan describes. It ends with a greedy token for each sequence.
#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct StepSize {
    /// Sequences. Attention DP divides them among its groups.
    pub batch: usize,
    /// New tokens in each sequence.
    pub tokens: usize,
    /// Positions in each sequence, the new ones included.
    pub context: usize,
    /// For a diffusion model or a VAE, the height, width and frames of its one sample. `context` is then the length of its prompt.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[serde(rename = "canvas")]
    pub resolution: Option<[usize; 3]>,
}

/// What an operation costs beyond reading and writing its buffers.
#[derive(Clone, Debug, Default)]
pub(crate) struct Cost {
    /// Each with the fraction of it that is read.
    pub weights: Vec<(WeightId, f64)>,
    /// Of KV cache and recurrent state, read and written.
    pub cache_bytes: f64,
    /// Of matmuls and attention.
    pub flops: f64,
}

impl Cost {
    pub fn weight_bytes(&self, record: &Record) -> f64 {
        let read =
            |&(id, fraction): &(WeightId, f64)| fraction * record.weight_buffers[id].bytes() as f64;
        self.weights
            .iter()
            .map(read)
            .fold(0.0, |sum, bytes| sum + bytes)
    }

    /// Of an operation that reads and writes this state of each sequence.
    pub(super) fn of_state(state: StateId, record: &Record, step: StepSize) -> Self {
        Self {
            cache_bytes: 2.0 * step.batch as f64 * (record.states[state] * size_of::<f32>()) as f64,
            ..Self::default()
        }
    }
}

impl Op {
    /// Its cost as far as the record alone tells it, which leaves out all that depends on the sequences.
    pub fn fixed_cost(&self, record: &Record) -> Cost {
        self.cost(record, StepSize::default())
    }
}

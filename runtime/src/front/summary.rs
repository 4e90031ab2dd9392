//! What a loaded model holds, and how much work a token is.

use crate::core::{Device, Dtype, Error, Result};
use crate::graph::ops::{Attend, Keys, Op};
use crate::graph::{Program, Record, StepSize, WeightBuffer};

/// Facts about a loaded model. Sizes are sums over its ranks.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Summary {
    pub device: Device,
    pub dtype: Dtype,
    pub vocabulary: usize,
    /// The most positions in a sequence.
    pub context: usize,
    /// The same, or what the whole cache holds if that is less.
    pub max_length: usize,
    pub weight_bytes: usize,
    /// Of the KV cache and the states, when they are full.
    pub cache_bytes: usize,
    /// The positions that the cache has room for, over all sequences of a group. 0 without a cache.
    pub cache_positions: usize,
    /// Bytes of cache for one position, in one group.
    pub position_bytes: usize,
    /// The sequences of a group whose state has room.
    pub state_sequences: usize,
    /// Bytes that convolutions and scans keep for one sequence, however long it is.
    pub state_bytes: usize,
    /// A line for each kind of tensor that the checkpoint has and the model does not read.
    pub unread_tensors: Vec<String>,
    /// The config's keys that the model does not read, although they look as if they matter.
    pub unread_keys: Vec<String>,
    /// With LongRoPE, a longer sequence has other frequencies.
    pub(crate) short_context: Option<usize>,
    /// Of a row of logits on the last rank.
    pub(crate) logit_width: usize,
    #[doc(hidden)]
    pub work: Workload,
}

/// The least work that a token needs, which `bench` counts a step's bytes and FLOPs from.
#[derive(Clone, Debug, Default)]
pub struct Workload {
    /// Of the matmuls that every token passes through.
    pub body_flops: f64,
    /// Of the matmul that gives the logits.
    pub head_flops: f64,
    /// The weights of both.
    pub weight_bytes: f64,
    /// Of the routed experts that one token passes through, and their weights.
    pub expert_flops: f64,
    pub picked_expert_bytes: f64,
    /// The weights of all routed experts.
    pub expert_bytes: f64,
    /// Of all attentions, for each position that a token sees.
    pub position_flops: f64,
    /// Each KV cache's window, and its bytes for one position.
    caches: Vec<(usize, usize)>,
}

impl Workload {
    /// What a token reads of the KV caches, after so many positions.
    pub fn cache_bytes(&self, positions: usize) -> f64 {
        let read = |&(window, bytes): &(usize, usize)| (positions.min(window) * bytes) as f64;
        self.caches.iter().map(read).sum()
    }
}

impl Summary {
    pub(super) fn new(
        programs: &[Program],
        outlines: &[Record],
        device: Device,
        context: usize,
    ) -> Self {
        let dtype = programs[0].dtype;
        let mut summary = Self {
            device,
            dtype,
            vocabulary: outlines
                .iter()
                .filter_map(|outline| outline.vocabulary)
                .min()
                // A later stage by itself reads no token id.
                .unwrap_or(1),
            context: outlines
                .iter()
                .filter_map(|outline| outline.context)
                .fold(context, usize::min),
            max_length: 0,
            weight_bytes: 0,
            cache_bytes: 0,
            cache_positions: 0,
            position_bytes: 0,
            state_sequences: 0,
            state_bytes: 0,
            unread_tensors: Vec::new(),
            unread_keys: Vec::new(),
            short_context: None,
            logit_width: outlines
                .last()
                .and_then(|it| it.logits)
                .map_or(0, |it| it.rows.width),
            work: Workload::default(),
        };
        for (program, outline) in programs.iter().zip(outlines) {
            summary.add_weights(outline);
            // A token passes through one group.
            if program.rank.group == programs[0].rank.group {
                summary.add_path(outline);
            }
        }
        summary.max_length = summary.context;
        summary
    }

    fn add_weights(&mut self, outline: &Record) {
        self.weight_bytes += outline
            .weight_buffers
            .iter()
            .map(WeightBuffer::bytes)
            .sum::<usize>();
        for op in &outline.ops {
            if let Op::Experts(experts) = op {
                let cost = op.fixed_cost(outline);
                self.work.expert_flops += cost.flops;
                self.work.picked_expert_bytes += cost.weight_bytes(outline);
                self.work.expert_bytes +=
                    outline.weight_buffers[experts.matmul.weight].bytes() as f64;
            }
        }
    }

    pub(crate) fn check_finite(&self, result: &[f32]) -> Result<()> {
        // Counting has no early exit, so it is vectorised.
        match (
            result.iter().filter(|value| !value.is_finite()).count(),
            self.dtype,
        ) {
            (0, _) => Ok(()),
            (_, Dtype::F16) => Err("f16 overflows above 65504, so try bf16"),
            _ => Err("the inputs, the weights or the config are damaged"),
        }
        .map_err(|cause| Error::Request(format!("the result is not finite: {cause}")))
    }

    fn add_path(&mut self, outline: &Record) {
        for cache in &outline.caches {
            let bytes = cache.elements() * cache.element_bytes(self.dtype);
            self.position_bytes += bytes;
            self.work.caches.push((cache.window, bytes));
        }
        self.state_bytes += outline.state_bytes();
        let mut head = outline.logits.is_some();
        let one_token = StepSize {
            batch: 1,
            tokens: 1,
            context: 1,
            resolution: None,
        };
        for op in outline.ops.iter().rev() {
            let cost = op.cost(outline, one_token);
            match op {
                Op::Matmul(_) => {
                    self.work.weight_bytes += cost.weight_bytes(outline);
                    match std::mem::take(&mut head) {
                        true => self.work.head_flops += cost.flops,
                        false => self.work.body_flops += cost.flops,
                    }
                }
                Op::Attend(Attend {
                    keys: Keys::Latent(keys),
                    ..
                }) => self.work.position_flops += keys.expanded_flops as f64,
                Op::Attend(_) => self.work.position_flops += cost.flops,
                _ => {}
            }
        }
    }
}

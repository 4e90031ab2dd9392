//! What a loaded model holds, and how much work a token is.

use crate::core::{Device, Dtype};
use crate::graph::ops::{ExpertProduct, Op};
use crate::graph::{Program, Record, Slab};

/// Facts about a loaded model. Sizes are sums over its ranks.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Summary {
    pub device: Device,
    pub dtype: Dtype,
    pub vocabulary: usize,
    /// The most positions in a sequence.
    pub context: usize,
    pub weight_bytes: usize,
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
    #[doc(hidden)]
    pub work: Workload,
}

/// What `bench` counts a step's bytes and operations from.
#[derive(Clone, Debug, Default)]
pub struct Workload {
    /// Weights in the products that every token passes through.
    pub body_weights: usize,
    /// Weights in routed experts.
    pub expert_weights: usize,
    /// As many of those as one token passes through.
    pub picked_weights: usize,
    /// Weights in the product that gives the logits.
    pub head_weights: usize,
    /// Bytes of the weights of the body and the head.
    pub multiplied_bytes: usize,
    /// Bytes of the routed experts' weights.
    pub expert_bytes: usize,
    /// The mean of one token's query and result elements, over all attentions.
    pub query_width: usize,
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
            weight_bytes: 0,
            cache_positions: 0,
            position_bytes: 0,
            state_sequences: 0,
            state_bytes: 0,
            unread_tensors: Vec::new(),
            work: Workload::default(),
        };
        for (program, outline) in programs.iter().zip(outlines) {
            summary.add_weights(outline);
            // A token passes through one group.
            if program.rank.group == programs[0].rank.group {
                summary.add_path(outline);
            }
        }
        summary
    }

    fn add_weights(&mut self, outline: &Record) {
        self.weight_bytes += outline.slabs.iter().map(Slab::bytes).sum::<usize>();
        for op in &outline.ops {
            if let Op::Experts(ExpertProduct { product, routing }) = op {
                let held = outline.slabs[product.weight].width * product.out.width * routing.held;
                self.work.expert_weights += held;
                self.work.expert_bytes += outline.slabs[product.weight].bytes();
                self.work.picked_weights += held * routing.weights.width / routing.experts;
            }
        }
    }

    fn add_path(&mut self, outline: &Record) {
        for cache in &outline.caches {
            self.position_bytes += cache.elements() * cache.element_bytes(self.dtype);
        }
        self.state_bytes += outline.state_bytes();
        let mut head = outline.logits.is_some();
        for op in outline.ops.iter().rev() {
            match op {
                Op::Product(product) => {
                    let weights = product.x.width / product.batches * product.out.width;
                    self.work.multiplied_bytes += outline.slabs[product.weight].bytes();
                    match std::mem::take(&mut head) {
                        true => self.work.head_weights += weights,
                        false => self.work.body_weights += weights,
                    }
                }
                Op::Attend(attend) => self.work.query_width += attend.useful_width,
                _ => {}
            }
        }
    }
}

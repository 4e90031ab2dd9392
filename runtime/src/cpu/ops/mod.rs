//! The reference for every operation, with a file for each as in `graph/ops`.

pub(crate) mod attention;
mod causal_conv;
mod concat;
mod conv2d;
mod custom;
mod delta_scan;
mod draft;
mod embed;
mod exchange;
mod input;
pub(crate) mod kv_cache;
mod lookup;
mod matmul;
mod permute;
mod pooling;
mod positions;
mod quantize;
pub(crate) mod region;
pub(crate) mod rotary;
mod routing;
pub(crate) mod score;
mod select_rows;
mod selective_scan;
mod top_keys;

use self::kv_cache::Cache;
use self::rotary::RopeCache;
use crate::core::{Dtype, Result};
use crate::cpu::buffers::Buffers;
use crate::cpu::communicator::Communicator;
use crate::cpu::state::States;
use crate::cpu::weights::Weights;
use crate::exec::{SequenceChunk, Step};
use crate::graph::Record;
use crate::graph::ops::{Op, Storage, with_op};

/// One step, as it runs.
pub(super) struct Replay<'a> {
    pub chunks: &'a [SequenceChunk],
    pub step: &'a Step,
    pub record: &'a Record,
    pub dtype: Dtype,
    pub weights: &'a [Weights],
    pub caches: &'a mut [Cache],
    pub states: &'a mut [States],
    pub hidden: &'a mut Vec<f32>,
    pub comm: Option<&'a Communicator>,
    pub rope_caches: Vec<RopeCache>,
}

trait Run {
    /// `outputs` are the buffers that the operation writes, in its order. They may hold anything.
    fn run(&self, cx: &mut Replay, buffers: &Buffers, outputs: &mut [Vec<f32>]) -> Result<()>;
}

impl<'a> Replay<'a> {
    pub fn run(&mut self, op: &Op, buffers: &Buffers, outputs: &mut [Vec<f32>]) -> Result<()> {
        with_op!(op, |op| op.run(self, buffers, outputs))
    }

    /// `None` for zeros.
    fn values<'b>(&self, storage: Storage, buffers: &'b Buffers) -> Option<&'b [f32]>
    where
        'a: 'b,
    {
        match storage {
            Storage::Buffer(buffer) => Some(buffers.values(buffer)),
            Storage::Weight(id) => Some(self.weights[id].as_f32()),
            Storage::Zeros => None,
            Storage::Ids | Storage::Positions | Storage::Score(_) => {
                unreachable!("these are not stored")
            }
        }
    }
}

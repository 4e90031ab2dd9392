//! The indexer of sparse attention, which has a cache of its own.

use super::kv_cache::{CacheShape, KvWrite};
use super::{Effect, Op, Operation};
use crate::core::{Dtype, Error, Result};
use crate::graph::model::Axis;
use crate::graph::{
    BufferId, CacheId, Call, Cost, Matrix, ROW_ALIGNMENT, Record, Recorder, StepSize, Tensor,
};

/// On the GPU, a block sorts twice as many in its shared memory.
const MAX_PICKS: usize = 4096;

/// For each token, the positions up to its own with the largest sum over the heads of `weight * relu(q . k)`.
/// Among equals the earliest wins. They come in any order, and where there are too few, -1 follows.
#[derive(Clone, Debug)]
pub(crate) struct TopKeys {
    pub q: Matrix,
    /// Of either type.
    pub weights: Matrix,
    pub cache: CacheId,
    pub out: Matrix,
}

impl Operation for TopKeys {
    fn reads(&self) -> Vec<BufferId> {
        vec![self.q.buffer, self.weights.buffer]
    }

    fn writes(&self) -> Vec<BufferId> {
        vec![self.out.buffer]
    }

    fn effect(&self) -> Effect {
        Effect::ReadsCache(self.cache)
    }

    fn cost(&self, record: &Record, step: StepSize) -> Cost {
        let key_bytes = record.caches[self.cache].head_width * record.dtype(self.q).size();
        let pairs = (step.batch * step.tokens) as f64
            * (step.context as f64 - (step.tokens as f64 - 1.0) / 2.0);
        Cost {
            weights: Vec::new(),
            cache_bytes: (step.batch * step.context * key_bytes) as f64,
            flops: 2.0 * pairs * self.q.width as f64,
        }
    }

    fn calls(&self, _: &Record) -> Vec<Call> {
        vec![Call::named("top_keys")]
    }
}

impl Recorder {
    #[doc(hidden)]
    pub fn top_keys(&self, q: Tensor, k: Tensor, weights: Tensor, picks: Axis) -> Result<Tensor> {
        if picks.len > MAX_PICKS {
            return Err(Error::Model(format!(
                "an indexer picks at most {MAX_PICKS} keys, but `{}` has {}",
                picks.name, picks.len
            )));
        }
        let (q, k, weights) = (
            self.narrow_matrix(q)?,
            self.narrow_matrix(k)?,
            self.matrix(weights)?,
        );
        // A cache has values, so it gets as few as there can be. FP8 would change which keys are picked.
        let v = Matrix {
            width: k.width.min(ROW_ALIGNMENT),
            ..k
        };
        let cache = self.new_cache(CacheShape {
            heads: 1,
            head_width: k.width,
            value_width: v.width,
            exponents: None,
            window: usize::MAX,
        });
        self.push(Op::KvWrite(KvWrite {
            cache,
            k,
            v,
            rotation: None,
        }));
        let (keys, out) = self.allocate(&[self.tokens(), picks], Dtype::F32);
        self.push(Op::TopKeys(TopKeys {
            q,
            weights,
            cache,
            out,
        }));
        Ok(keys)
    }
}

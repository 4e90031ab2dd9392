//! The paged KV cache: writing it, and gathering its pages.

use super::rotary::Rotary;
use super::{Effect, Op, Operation};
use crate::core::{Dtype, Error, Result};
use crate::graph::model::{Axis, Weight};
use crate::graph::recorder::mismatch;
use crate::graph::{
    BufferId, CacheId, Call, Cost, Matrix, ROW_ALIGNMENT, Record, Recorder, Rope, StepSize, Tensor,
};

/// The keys and values of one attention, for every position so far.
#[derive(Clone, Copy, Debug)]
pub struct Cache(
    pub(super) CacheId,
    /** The last axis of its values. */ pub(super) Axis,
);

/// What one attention keeps for a token. Latent attention has one head, whose key is the rotary
/// part and whose value is the latent.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct CacheShape {
    pub heads: usize,
    pub head_width: usize,
    pub value_width: usize,
    /// If it holds FP8, the powers of two that scale its keys and its values.
    pub exponents: Option<[i8; 2]>,
    /// The most positions that any query sees.
    pub window: usize,
}

impl CacheShape {
    /// In a run of this type.
    pub fn element_bytes(self, dtype: Dtype) -> usize {
        self.exponents.map_or(dtype.size(), |_| 1)
    }

    /// Elements from one cached position to the next on a GPU, for keys and for values.
    pub fn pitches(self) -> [usize; 2] {
        [self.head_width, self.value_width].map(|width| width.next_multiple_of(ROW_ALIGNMENT))
    }

    /// The keys and values of one position on a GPU.
    pub fn position_bytes(self, dtype: Dtype) -> usize {
        self.heads * self.pitches().iter().sum::<usize>() * self.element_bytes(dtype)
    }

    pub fn scales(self) -> Option<[f32; 2]> {
        Some(self.exponents?.map(|exponent| 2f32.powi(exponent.into())))
    }

    pub fn elements(self) -> usize {
        self.heads * (self.head_width + self.value_width)
    }
}

/// Writes each token's key and value to its place in the cache.
#[derive(Clone, Debug)]
pub(crate) struct KvWrite {
    pub cache: CacheId,
    pub k: Matrix,
    pub v: Matrix,
    /// RoPE of the queries, by position. The keys get the same on their way to the cache.
    pub rotation: Option<Rotary>,
}

impl Operation for KvWrite {
    fn reads(&self) -> Vec<BufferId> {
        let queries = self.rotation.iter().flat_map(Rotary::reads);
        queries.chain([self.k.buffer, self.v.buffer]).collect()
    }

    fn writes(&self) -> Vec<BufferId> {
        self.rotation.iter().flat_map(Rotary::writes).collect()
    }

    fn effect(&self) -> Effect {
        Effect::WritesCache(self.cache)
    }

    fn cost(&self, _: &Record, _: StepSize) -> Cost {
        Cost::default()
    }

    fn calls(&self, record: &Record) -> Vec<Call> {
        let rotation = self.rotation.iter().flat_map(|rotary| rotary.calls(record));
        rotation.chain([Call::named("cache")]).collect()
    }
}

/// Copies the step's pages out of a cache of one head, in the order of the step's block tables.
#[derive(Clone, Debug)]
pub(crate) struct GatherKv {
    pub cache: CacheId,
    pub keys: Matrix,
    pub values: Matrix,
}

impl Operation for GatherKv {
    fn reads(&self) -> Vec<BufferId> {
        Vec::new()
    }

    fn writes(&self) -> Vec<BufferId> {
        vec![self.keys.buffer, self.values.buffer]
    }

    fn effect(&self) -> Effect {
        Effect::ReadsCache(self.cache)
    }

    fn cost(&self, _: &Record, _: StepSize) -> Cost {
        Cost::default()
    }

    fn calls(&self, _: &Record) -> Vec<Call> {
        vec![Call::named("recall")]
    }
}

impl Recorder {
    pub fn cache(&self, k: Tensor, v: Tensor) -> Result<Cache> {
        self.write_kv(k, v, None)
    }

    /// Rotates `q` and `k` and writes the cache, in one pass.
    #[doc(hidden)]
    pub fn rotate_and_cache(
        &self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        rope: &Rope,
        interleaved: bool,
    ) -> Result<(Tensor, Cache)> {
        if rope.past_short_context().is_some() {
            let (q, k) = (
                self.rotate(q, rope, interleaved)?,
                self.rotate(k, rope, interleaved)?,
            );
            return Ok((q, self.cache(k, v)?));
        }
        let (rotated, rotation) = self.rotation(q, rope, interleaved)?;
        Ok((rotated, self.write_kv(k, v, Some(rotation))?))
    }

    /// Notes how far back an attention reads the cache.
    pub(super) fn widen_window(&self, cache: CacheId, window: usize) {
        let shape = &mut self.record.borrow_mut().caches[cache];
        shape.window = shape.window.max(window);
    }

    pub(super) fn new_cache(&self, shape: CacheShape) -> CacheId {
        let caches = &mut self.record.borrow_mut().caches;
        caches.push(shape);
        caches.len() - 1
    }

    /// Layers that cache the very same keys and values share a cache. Each writes the new ones, which the kernel
    /// that decodes does on its way.
    fn write_kv(&self, k: Tensor, v: Tensor, rotation: Option<Rotary>) -> Result<Cache> {
        let views = rotation.is_none().then(|| [k, v].map(|it| self.view(it)));
        let shared = self
            .cached
            .borrow()
            .iter()
            .find(|known| Some(&known.0) == views.as_ref())
            .map(|known| known.1);
        let (k_axes, v_axes) = (self.view(k).axes, self.view(v).axes);
        let (keys, values) = (heads(&k_axes)?, heads(&v_axes)?);
        if keys.heads != values.heads {
            return Err(mismatch("the cache", &k_axes, &v_axes));
        }
        let (k, v) = (self.narrow_matrix(k)?, self.narrow_matrix(v)?);
        let exponents = {
            let record = &*self.record.borrow();
            self.quantization
                .cache_exponents(|| [k, v].map(|x| projection(record, x)))?
        };
        let cache = shared.unwrap_or_else(|| {
            self.new_cache(CacheShape {
                value_width: values.value_width,
                exponents,
                ..keys
            })
        });
        self.cached
            .borrow_mut()
            .extend(views.map(|views| (views, cache)));
        self.push(Op::KvWrite(KvWrite {
            cache,
            k,
            v,
            rotation,
        }));
        Ok(Cache(cache, v_axes[v_axes.len() - 1]))
    }
}

/// The weight of the latest matmul that `x` is computed from. A checkpoint has the cache's scales beside it.
fn projection(record: &Record, x: Matrix) -> Option<&Weight> {
    let mut sources = vec![x.buffer];
    for op in record.ops.iter().rev() {
        if op.writes().iter().any(|buffer| sources.contains(buffer)) {
            match op {
                Op::Matmul(matmul) => return record.weight_buffers[matmul.weight].weights().next(),
                _ => sources.extend(op.reads()),
            }
        }
    }
    None
}

/// Reads `[tokens, heads.., width]`.
pub(super) fn heads(axes: &[Axis]) -> Result<CacheShape> {
    match axes {
        [_, heads @ .., width] => Ok(CacheShape {
            heads: Axis::held(heads),
            head_width: width.len,
            value_width: width.len,
            exponents: None,
            window: 1,
        }),
        _ => Err(Error::Model(
            "attention needs an axis of tokens and one of head width".into(),
        )),
    }
}

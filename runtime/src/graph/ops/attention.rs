//! Attention: one operation, given where its keys come from, a mask and a softmax.

use super::kv_cache::{Cache, CacheShape, heads};
use super::{Effect, Op, Operation};
use crate::core::{Error, Result};
use crate::graph::{
    BufferId, CacheId, Call, Cost, Matrix, ROW_ALIGNMENT, Record, Recorder, StepSize, Tensor,
};

/// The usual settings of [`Recorder::attend`]. For any other, use [`Recorder::attend_with`].
#[derive(Clone, Copy, Debug, Default)]
pub struct Attention {
    /// One over the square root of the head width, if absent.
    pub scale: Option<f64>,
    pub window: Option<i64>,
    pub soft_cap: Option<f64>,
}

/// Which keys a query sees.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Mask {
    /// Its own, and all before it.
    Causal,
    /// Its own, and those before it up to this many in all.
    SlidingWindow(usize),
    /// All of them, which no KV cache can serve.
    Bidirectional,
}

/// How a query's dot products with the keys become weights.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Softmax {
    pub scale: f32,
    /// Scaled scores become `cap * tanh(score / cap)`.
    pub soft_cap: Option<f32>,
}

/// With GQA, runs of consecutive query heads share a KV head.
#[derive(Clone, Debug)]
pub(crate) struct Attend {
    pub q: Matrix,
    pub keys: Keys,
    pub mask: Mask,
    pub softmax: Softmax,
    pub out: Matrix,
}

/// Where keys and values come from.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Keys {
    Paged(CacheId),
    Latent(LatentKeys),
    Expanded(ExpandedKeys),
    Dense(DenseKeys),
}

/// Absorbed MLA. The operation's `q` is the queries' RoPE part, which meets the cached keys.
#[derive(Clone, Copy, Debug)]
pub(crate) struct LatentKeys {
    pub cache: CacheId,
    /// The queries' other part, which meets the cached latents.
    pub absorbed: Matrix,
    /// The FLOPs for one token and one position if keys were expanded, which is what `bench` counts.
    pub expanded_flops: usize,
}

/// Expanded MLA, with a row for each position that a [`GatherKv`](super::kv_cache::GatherKv) copied. Queries and keys each have a
/// RoPE part too, and all heads share the key's.
#[derive(Clone, Copy, Debug)]
pub(crate) struct ExpandedKeys {
    pub heads: usize,
    pub q_rope: Matrix,
    pub k: Matrix,
    pub k_rope: Matrix,
    pub v: Matrix,
}

/// A row for each token of a sample. Heads start where tensor cores can, and so may be padded with zeros.
#[derive(Clone, Copy, Debug)]
pub(crate) struct DenseKeys {
    pub k: Matrix,
    pub v: Matrix,
    pub head_width: usize,
}

impl Mask {
    pub(crate) fn window(self) -> Option<usize> {
        match self {
            Self::SlidingWindow(window) => Some(window),
            Self::Causal | Self::Bidirectional => None,
        }
    }
}

impl Softmax {
    /// A plain softmax of the dot products times `scale`.
    pub fn new(scale: f32) -> Self {
        Self {
            scale,
            soft_cap: None,
        }
    }

    /// The scale defaults to one over the square root of the head width.
    pub(super) fn scaled(scale: Option<f64>, head_width: usize) -> Self {
        Self::new(scale.unwrap_or((head_width as f64).powf(-0.5)) as f32)
    }

    pub(super) fn checked(self) -> Result<Self> {
        match self.scale > 0.0 && self.soft_cap.is_none_or(|cap| cap > 0.0) {
            true => Ok(self),
            false => Err(not_positive()),
        }
    }
}

fn not_positive() -> Error {
    Error::Model("an attention's scale, window and soft cap must be positive".into())
}

impl Keys {
    pub fn cache(self) -> Option<CacheId> {
        match self {
            Self::Paged(cache) | Self::Latent(LatentKeys { cache, .. }) => Some(cache),
            Self::Expanded(_) | Self::Dense(_) => None,
        }
    }

    /// As a cache holds them, or would.
    pub fn shape(self, record: &Record) -> CacheShape {
        let plain = |heads, head_width, value_width| CacheShape {
            heads,
            head_width,
            value_width,
            exponents: None,
            window: usize::MAX,
        };
        match self {
            Self::Paged(cache) | Self::Latent(LatentKeys { cache, .. }) => record.caches[cache],
            Self::Expanded(ExpandedKeys {
                heads,
                k,
                k_rope,
                v,
                ..
            }) => plain(heads, k.width / heads + k_rope.width, v.width / heads),
            Self::Dense(keys) => plain(
                keys.k.width / keys.head_pitch(),
                keys.head_width,
                keys.head_width,
            ),
        }
    }
}

impl DenseKeys {
    /// From one head of keys or values to the next.
    pub fn head_pitch(self) -> usize {
        self.head_width.next_multiple_of(ROW_ALIGNMENT)
    }
}

impl Operation for Attend {
    fn reads(&self) -> Vec<BufferId> {
        let others = match self.keys {
            Keys::Paged(_) => Vec::new(),
            Keys::Latent(keys) => vec![keys.absorbed],
            Keys::Expanded(keys) => vec![keys.q_rope, keys.k, keys.k_rope, keys.v],
            Keys::Dense(keys) => vec![keys.k, keys.v],
        };
        [self.q]
            .iter()
            .chain(&others)
            .map(|rows| rows.buffer)
            .collect()
    }

    fn writes(&self) -> Vec<BufferId> {
        vec![self.out.buffer]
    }

    fn effect(&self) -> Effect {
        self.keys.cache().map_or(Effect::None, Effect::ReadsCache)
    }

    fn cost(&self, record: &Record, step: StepSize) -> Cost {
        let [batch, tokens, context] =
            [step.batch, step.tokens, step.context].map(|count| count as f64);
        let window = self.mask.window().map_or(context, |window| window as f64);
        let causal_pairs = batch * tokens * window.min(context - (tokens - 1.0) / 2.0);
        let (pairs, second_query_width) = match self.keys {
            Keys::Paged(_) => (causal_pairs, 0),
            Keys::Latent(keys) => (causal_pairs, keys.absorbed.width),
            Keys::Expanded(keys) => (causal_pairs, keys.q_rope.width),
            Keys::Dense(keys) => (self.q.rows as f64 * keys.k.rows as f64, 0),
        };
        let position_bytes = self.keys.cache().map_or(0, |cache| {
            record.caches[cache].position_bytes(record.dtype(self.q))
        });
        Cost {
            weights: Vec::new(),
            cache_bytes: batch
                * context.min(window + tokens - 1.0).max(0.0)
                * position_bytes as f64,
            flops: 2.0 * pairs * (self.q.width + second_query_width + self.out.width) as f64,
        }
    }

    fn calls(&self, _: &Record) -> Vec<Call> {
        vec![Call::named("attend")]
    }
}

impl Recorder {
    #[doc(hidden)]
    pub fn causal_attention(
        &self,
        q: Tensor,
        cache: Cache,
        scale: Option<f64>,
        window: Option<i64>,
        soft_cap: Option<f64>,
    ) -> Result<Tensor> {
        self.attend(
            q,
            cache,
            Attention {
                scale,
                window,
                soft_cap,
            },
        )
    }

    pub fn attend(&self, q: Tensor, cache: Cache, options: Attention) -> Result<Tensor> {
        let mask = options.window.map_or(Mask::Causal, |window| {
            Mask::SlidingWindow(window.max(0) as usize)
        });
        let softmax = Softmax {
            soft_cap: options.soft_cap.map(|cap| cap as f32),
            ..Softmax::scaled(options.scale, heads(&self.view(q).axes)?.head_width)
        };
        self.attend_with(q, cache, mask, softmax)
    }

    /// Attention of each token's queries over its sequence's KV cache.
    pub fn attend_with(
        &self,
        q: Tensor,
        Cache(cache): Cache,
        mask: Mask,
        softmax: Softmax,
    ) -> Result<Tensor> {
        let axes = self.view(q).axes;
        let (queries, keys) = (heads(&axes)?, self.record.borrow().caches[cache]);
        if [keys.head_width, keys.value_width] != [queries.head_width; 2]
            || queries.heads % keys.heads != 0
        {
            return Err(Error::Model(format!(
                "attention cannot pair {} query heads of width {} with {} heads of keys and values of widths {} and {}",
                queries.heads, queries.head_width, keys.heads, keys.head_width, keys.value_width
            )));
        }
        match mask {
            Mask::Causal | Mask::SlidingWindow(1..) => {}
            Mask::SlidingWindow(0) => return Err(not_positive()),
            Mask::Bidirectional => {
                return Err(Error::Model(
                    "attention over a KV cache must be causal".into(),
                ));
            }
        }
        self.widen_window(cache, mask.window().unwrap_or(usize::MAX));
        let (keys, softmax) = (Keys::Paged(cache), softmax.checked()?);
        let q = self.narrow_matrix(q)?;
        let (result, out) = self.allocate(&axes, self.dtype);
        self.push(Op::Attend(Attend {
            q,
            keys,
            mask,
            softmax,
            out,
        }));
        Ok(result)
    }
}

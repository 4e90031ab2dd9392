//! Attention: one operation, given where its keys come from, a mask and a softmax.

use super::kv_cache::{Cache, CacheShape, heads};
use super::{Effect, Op, Operand, Operation, PACKED_TILE_ROWS};
use crate::core::{Error, Result};
use crate::graph::score::{Score, head_axes};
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
    pub shaping: Shaping,
    pub out: Matrix,
}

/// What few attentions have.
#[derive(Clone, Debug, Default)]
pub(crate) struct Shaping {
    /// The first key of the mask's window moves back to a multiple of this.
    pub chunk: Option<usize>,
    /// The sizes that number the query heads, which are the outer ones of the operands below.
    pub heads: Vec<usize>,
    /// A further score for each head, which takes its share of the softmax and has no value.
    pub sink: Option<Operand>,
    /// Replaces each score, after the scale and the soft cap.
    pub score: Option<Score>,
    /// Whether that only adds something that is linear in the key's position.
    pub is_linear_bias: bool,
}

impl Shaping {
    pub fn operands(&self) -> impl Iterator<Item = &Operand> {
        self.sink
            .iter()
            .chain(self.score.iter().flat_map(Score::operands))
    }
}

impl Attend {
    /// The most keys that a query sees, if there is a limit.
    pub fn reach(&self) -> Option<usize> {
        match self.keys {
            Keys::Latent(LatentKeys {
                picks: Some(picks), ..
            }) => Some(picks.width),
            _ => Some(
                self.mask
                    .window()?
                    .saturating_add(self.shaping.chunk.unwrap_or(1) - 1),
            ),
        }
    }

    /// The earliest key that a token sees.
    pub fn first_visible(&self, position: usize) -> usize {
        let first = self
            .mask
            .window()
            .map_or(0, |window| (position + 1).saturating_sub(window));
        first - first % self.shaping.chunk.unwrap_or(1)
    }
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
    /// In sparse attention, the positions that each token sees, as [`TopKeys`](super::TopKeys) gives them.
    pub picks: Option<Matrix>,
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
    /// An encoder's [tiles](super::PackingFact::Tiles), each of which sees only its own sequence.
    pub tiles: Option<Matrix>,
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
    Error::Model("an attention's scale, window, chunk and soft cap must be positive".into())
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
            Keys::Latent(keys) => [keys.absorbed].into_iter().chain(keys.picks).collect(),
            Keys::Expanded(keys) => vec![keys.q_rope, keys.k, keys.k_rope, keys.v],
            Keys::Dense(keys) => [keys.k, keys.v].into_iter().chain(keys.tiles).collect(),
        };
        [self.q]
            .iter()
            .chain(&others)
            .map(|rows| rows.buffer)
            .chain(self.shaping.operands().filter_map(Operand::buffer))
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
        let window = self.reach().map_or(context, |window| window as f64);
        let causal_pairs = batch * tokens * window.min(context - (tokens - 1.0) / 2.0);
        let (pairs, second_query_width) = match self.keys {
            Keys::Paged(_) => (causal_pairs, 0),
            Keys::Latent(keys) => (causal_pairs, keys.absorbed.width),
            Keys::Expanded(keys) => (causal_pairs, keys.q_rope.width),
            Keys::Dense(keys) => {
                // As if an encoder's sequences were equally long.
                let sequences = keys
                    .tiles
                    .map_or(1, |tiles| tiles.rows - keys.k.rows / PACKED_TILE_ROWS);
                (
                    self.q.rows as f64 * keys.k.rows as f64 / sequences as f64,
                    0,
                )
            }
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
        let settings = self.settings(
            q,
            Attention {
                scale,
                window,
                soft_cap,
            },
        )?;
        self.attend_paged(q, cache, settings, Shaping::default())
    }

    #[doc(hidden)]
    #[allow(
        clippy::too_many_arguments,
        reason = "they are those of the language's function"
    )]
    pub fn shaped_attention(
        &self,
        q: Tensor,
        cache: Cache,
        scale: Option<f64>,
        window: Option<i64>,
        soft_cap: Option<f64>,
        chunk: Option<i64>,
        sink: Option<Tensor>,
        score: Option<Tensor>,
        is_linear_bias: bool,
    ) -> Result<Tensor> {
        let axes = self.view(q).axes;
        let shaping = Shaping {
            is_linear_bias,
            chunk: chunk.map(|chunk| chunk.max(0) as usize),
            heads: head_axes(&axes).iter().map(|axis| axis.len).collect(),
            sink: sink.map(|sink| Operand::new(&self.view(sink), head_axes(&axes), &[])),
            score: score.map(|score| self.score_of(&self.view(score), &axes)),
        };
        let window = window.or(chunk.map(|_| 1));
        let (mask, softmax) = self.settings(
            q,
            Attention {
                scale,
                window,
                soft_cap,
            },
        )?;
        self.attend_paged(q, cache, (mask, softmax), shaping)
    }

    pub fn attend(&self, q: Tensor, cache: Cache, options: Attention) -> Result<Tensor> {
        let (mask, softmax) = self.settings(q, options)?;
        self.attend_with(q, cache, mask, softmax)
    }

    fn settings(&self, q: Tensor, options: Attention) -> Result<(Mask, Softmax)> {
        let mask = options.window.map_or(Mask::Causal, |window| {
            Mask::SlidingWindow(window.max(0) as usize)
        });
        let softmax = Softmax {
            soft_cap: options.soft_cap.map(|cap| cap as f32),
            ..Softmax::scaled(options.scale, heads(&self.view(q).axes)?.head_width)
        };
        Ok((mask, softmax))
    }

    /// Attention of each token's queries over its sequence's KV cache. The result has the queries' axes, but for
    /// the last where the values have another width.
    pub fn attend_with(
        &self,
        q: Tensor,
        cache: Cache,
        mask: Mask,
        softmax: Softmax,
    ) -> Result<Tensor> {
        let Cache(cache, values) = cache;
        let width = self
            .view(q)
            .axes
            .pop()
            .filter(|width| width.len == values.len);
        self.attend_paged(
            q,
            Cache(cache, width.unwrap_or(values)),
            (mask, softmax),
            Shaping::default(),
        )
    }

    fn attend_paged(
        &self,
        q: Tensor,
        Cache(cache, values): Cache,
        (mask, softmax): (Mask, Softmax),
        shaping: Shaping,
    ) -> Result<Tensor> {
        let mut axes = self.view(q).axes;
        let (queries, keys) = (heads(&axes)?, self.record.borrow().caches[cache]);
        if keys.head_width != queries.head_width || queries.heads % keys.heads != 0 {
            return Err(Error::Model(format!(
                "attention cannot pair {} query heads of width {} with {} key heads of width {}",
                queries.heads, queries.head_width, keys.heads, keys.head_width
            )));
        }
        match mask {
            _ if shaping.chunk == Some(0) => return Err(not_positive()),
            Mask::Causal | Mask::SlidingWindow(1..) => {}
            Mask::SlidingWindow(0) => return Err(not_positive()),
            Mask::Bidirectional => {
                return Err(Error::Model(
                    "attention over a KV cache must be causal".into(),
                ));
            }
        }
        let shaping = self.hiding_padding(shaping, &axes);
        *axes.last_mut().expect("a row has an axis") = values;
        let (keys, softmax) = (Keys::Paged(cache), softmax.checked()?);
        let q = self.narrow_matrix(q)?;
        let (result, out) = self.allocate(&axes, self.dtype);
        let attend = Attend {
            q,
            keys,
            mask,
            softmax,
            shaping,
            out,
        };
        self.widen_window(cache, attend.reach().unwrap_or(usize::MAX));
        self.push(Op::Attend(attend));
        Ok(result)
    }
}

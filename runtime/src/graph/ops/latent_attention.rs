//! Recording MLA, whose cache holds one latent and one RoPE key for all heads.
//!
//! It has two forms. *Absorbed*, the queries are carried into the latent's space and meet the cache
//! as it is. *Expanded*, each head's keys and values are made from the cache for this one step,
//! which is less work where many queries see each position.

use super::Op;
use super::attention::{Attend, ExpandedKeys, Keys, LatentKeys, Mask, Softmax};
use super::kv_cache::{Cache, CacheShape, GatherKv};
use super::matmul::Matmul;
use crate::core::{Error, PAGE_TOKENS, Result};
use crate::graph::model::{Axis, Joined, Linear};
use crate::graph::quantization::Role;
use crate::graph::{CacheId, Matrix, ROW_ALIGNMENT, Recorder, Tensor, WeightId};

use super::Shaping;

/// The widest query that flash attention keeps in registers.
const MOST_EXPANDED_WIDTH: usize = 256;

/// The operands that both forms share.
struct Latent {
    heads: usize,
    /// The queries' plain part and their rotary part.
    q: [Matrix; 2],
    cache: CacheId,
    shape: CacheShape,
    /// From the latent to the values.
    values: WeightId,
    softmax: Softmax,
    picks: Option<Matrix>,
    out: Matrix,
}

impl Recorder {
    /// Causal attention of queries `plain | rotary`, where `expand` makes each head's plain key and
    /// its value from the latent.
    #[doc(hidden)]
    pub fn latent_attention(
        &self,
        rotary: Tensor,
        Cache(cache, _): Cache,
        plain: Tensor,
        expand: &Joined<Linear>,
        scale: Option<f64>,
        picks: Option<Tensor>,
    ) -> Result<Tensor> {
        let (keys, values) = (&expand[0].weight, &expand[1].weight);
        let ((key_axes, latent), (value_axes, _)) =
            (keys.rows_and_columns(), values.rows_and_columns());
        let (heads, key_width) = key_axes.split_at(key_axes.len() - 1);
        let mut widths = [key_width, &value_axes[heads.len()..], &latent]
            .concat()
            .into_iter();
        if let Some(axis) = widths.find(|axis| axis.dealt) {
            return Err(Error::Model(format!(
                "latent attention is split by heads, and not along `{}`",
                axis.name
            )));
        }
        self.widen_window(cache, usize::MAX);
        let shape = self.record.borrow().caches[cache];
        let softmax = Softmax::scaled(scale, key_width[0].len + shape.head_width).checked()?;
        // Every bucket has the weight buffers of both forms.
        let [to_keys, from_queries, values] = [keys, &keys.as_matrix(heads, key_width), values]
            .map(|weight| self.layer_weights([weight], Role::Batched));
        let q = [self.narrow_matrix(plain)?, self.narrow_matrix(rotary)?];
        let (mixed, out) = self.allocate(&[&[self.tokens()], &value_axes[..]].concat(), self.dtype);
        let latent = Latent {
            picks: picks.map(|picks| self.matrix(picks)).transpose()?,
            heads: Axis::held(heads),
            q,
            cache,
            shape,
            values,
            softmax,
            out,
        };
        match self.bucket.gathered_pages > 0 && latent.can_expand() {
            true => self.expanded(latent, to_keys),
            false => self.absorbed(latent, from_queries),
        }
        Ok(mixed)
    }

    fn absorbed(&self, latent: Latent, from_queries: WeightId) {
        let Latent {
            heads,
            q: [plain, rotary],
            picks,
            cache,
            shape,
            values,
            softmax,
            out,
        } = latent;
        let [absorbed, mixed] =
            [(); 2].map(|()| self.new_matrix(out.rows, heads * shape.value_width, self.dtype));
        self.push(matmul(plain, from_queries, heads, absorbed));
        self.push(Op::Attend(Attend {
            q: rotary,
            keys: Keys::Latent(LatentKeys {
                cache,
                absorbed,
                picks,
                expanded_flops: 2 * (plain.width + rotary.width + out.width),
            }),
            mask: Mask::Causal,
            softmax,
            shaping: Shaping::default(),
            out: mixed,
        }));
        self.push(matmul(mixed, values, heads, out));
    }

    fn expanded(&self, latent: Latent, to_keys: WeightId) {
        let Latent {
            heads,
            q,
            cache,
            shape,
            values,
            softmax,
            out,
            ..
        } = latent;
        let positions = self.bucket.gathered_pages * PAGE_TOKENS;
        let [rotary, latents, k, v] = [shape.head_width, shape.value_width, q[0].width, out.width]
            .map(|width| self.new_matrix(positions, width, self.dtype));
        self.push(Op::GatherKv(GatherKv {
            cache,
            keys: rotary,
            values: latents,
        }));
        self.push(matmul(latents, to_keys, 1, k));
        self.push(matmul(latents, values, 1, v));
        self.push(Op::Attend(Attend {
            q: q[0],
            keys: Keys::Expanded(ExpandedKeys {
                heads,
                q_rope: q[1],
                k,
                k_rope: rotary,
                v,
            }),
            mask: Mask::Causal,
            softmax,
            shaping: Shaping::default(),
            out,
        }));
    }
}

impl Latent {
    fn can_expand(&self) -> bool {
        let [plain, rotary, value] =
            [self.q[0], self.q[1], self.out].map(|of_all| of_all.width / self.heads);
        let widths = [plain, rotary, value, self.shape.value_width];
        self.picks.is_none()
            && widths.iter().all(|width| width % ROW_ALIGNMENT == 0)
            && self.q.iter().all(|part| part.is_aligned())
            && value.max(plain + rotary) <= MOST_EXPANDED_WIDTH
    }
}

fn matmul(x: Matrix, weight: WeightId, batches: usize, out: Matrix) -> Op {
    Op::Matmul(Matmul {
        x,
        quantized: None,
        weight,
        bias: None,
        batches,
        out,
    })
}

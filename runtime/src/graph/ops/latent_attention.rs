//! Recording latent attention, whose cache holds one latent and one rotary key for all heads.
//!
//! It has two forms. *Absorbed*, the queries are carried into the latent's space and meet the cache
//! as it is. *Expanded*, each head's keys and values are made from the cache for this one step,
//! which is less work where many queries see each position.

use super::attention::Cache;
use super::{Attend, AttendRecalled, Op, Product};
use crate::core::{Error, PAGE_TOKENS, Result};
use crate::graph::model::{Axis, Joined, Linear};
use crate::graph::quantization::Role;
use crate::graph::record::{CacheId, CacheShape, Matrix, SlabId};
use crate::graph::recorder::{Recorder, Tensor};
use crate::graph::weight_buffer::ROW_ALIGNMENT;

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
    values: SlabId,
    scale: f32,
    out: Matrix,
}

impl Recorder {
    /// Causal attention of queries `plain | rotary`, where `expand` makes each head's plain key and
    /// its value from the latent.
    #[doc(hidden)]
    pub fn latent_attention(
        &self,
        rotary: Tensor,
        Cache(cache): Cache,
        plain: Tensor,
        expand: &Joined<Linear>,
        scale: Option<f64>,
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
        let shape = self.record.borrow().caches[cache];
        let scale = scale.unwrap_or(((key_width[0].len + shape.head_width) as f64).powf(-0.5));
        if scale <= 0.0 {
            return Err(Error::Model("an attention's scale must be positive".into()));
        }
        // Every bucket has the slabs of both forms.
        let [to_keys, from_queries, values] = [keys, &keys.as_matrix(heads, key_width), values]
            .map(|weight| self.layer_slab([weight], Role::Batched));
        let q = [self.narrow_matrix(plain)?, self.narrow_matrix(rotary)?];
        let (mixed, out) = self.allocate(&[&[self.tokens()], &value_axes[..]].concat(), self.dtype);
        let latent = Latent {
            heads: Axis::held(heads),
            q,
            cache,
            shape,
            values,
            scale: scale as f32,
            out,
        };
        match self.bucket.recalled_pages > 0 && latent.can_expand() {
            true => self.expanded(latent, to_keys),
            false => self.absorbed(latent, from_queries),
        }
        Ok(mixed)
    }

    fn absorbed(&self, latent: Latent, from_queries: SlabId) {
        let Latent {
            heads,
            q: [plain, rotary],
            cache,
            shape,
            values,
            scale,
            out,
        } = latent;
        let [absorbed, mixed] =
            [(); 2].map(|()| self.new_matrix(out.rows, heads * shape.value_width, self.dtype));
        self.push(product(plain, from_queries, heads, absorbed));
        self.push(Op::Attend(Attend {
            q: rotary,
            absorbed: Some(absorbed),
            useful_width: (plain.width + rotary.width + out.width) / 2,
            cache,
            scale,
            window: None,
            soft_cap: None,
            out: mixed,
        }));
        self.push(product(mixed, values, heads, out));
    }

    fn expanded(&self, latent: Latent, to_keys: SlabId) {
        let Latent {
            heads,
            q,
            cache,
            shape,
            values,
            scale,
            out,
        } = latent;
        let positions = self.bucket.recalled_pages * PAGE_TOKENS;
        let [rotary, latents, k, v] = [shape.head_width, shape.value_width, q[0].width, out.width]
            .map(|width| self.new_matrix(positions, width, self.dtype));
        self.push(Op::Recall {
            cache,
            keys: rotary,
            values: latents,
        });
        self.push(product(latents, to_keys, 1, k));
        self.push(product(latents, values, 1, v));
        self.push(Op::AttendRecalled(AttendRecalled {
            heads,
            q,
            k: [k, rotary],
            v,
            scale,
            out,
        }));
    }
}

impl Latent {
    fn can_expand(&self) -> bool {
        let [plain, rotary, value] =
            [self.q[0], self.q[1], self.out].map(|of_all| of_all.width / self.heads);
        let widths = [plain, rotary, value, self.shape.value_width];
        widths.iter().all(|width| width % ROW_ALIGNMENT == 0)
            && self.q.iter().all(|part| part.is_aligned())
            && value.max(plain + rotary) <= MOST_EXPANDED_WIDTH
    }
}

fn product(x: Matrix, weight: SlabId, batches: usize, out: Matrix) -> Op {
    Op::Product(Product {
        x,
        coded: None,
        weight,
        bias: None,
        batches,
        out,
    })
}

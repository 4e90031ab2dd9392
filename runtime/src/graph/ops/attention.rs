//! Recording rotary positions, the cache and attention.

use super::{Attend, Op, Rotary, Rotation, Store};
use crate::core::{Error, Result};
use crate::graph::model::Axis;
use crate::graph::record::{CacheId, CacheShape};
use crate::graph::recorder::{Recorder, Tensor, mismatch};
use crate::graph::rope::Rope;

/// The keys and values of one attention, for every position so far.
#[derive(Clone, Copy, Debug)]
pub struct Cache(pub(super) CacheId);

#[derive(Clone, Copy, Debug, Default)]
pub struct Attention {
    /// One over the square root of the head width, if absent.
    pub scale: Option<f64>,
    pub window: Option<i64>,
    pub soft_cap: Option<f64>,
}

impl Recorder {
    /// Turns the last axis by each token's position.
    pub fn rotate(&self, x: Tensor, rope: &Rope, interleaved: bool) -> Result<Tensor> {
        let (rotated, rotation) = self.rotation(x, rope, interleaved)?;
        self.push(Op::Rotate(rotation));
        Ok(rotated)
    }

    pub fn cache(&self, k: Tensor, v: Tensor) -> Result<Cache> {
        self.store(k, v, None)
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
        let (rotated, rotation) = self.rotation(q, rope, interleaved)?;
        Ok((rotated, self.store(k, v, Some(rotation))?))
    }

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

    pub fn attend(&self, q: Tensor, Cache(cache): Cache, options: Attention) -> Result<Tensor> {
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
        if options.window.is_some_and(|window| window < 1)
            || [options.scale, options.soft_cap]
                .iter()
                .flatten()
                .any(|&factor| factor <= 0.0)
        {
            return Err(Error::Model(
                "an attention's scale, window and soft cap must be positive".into(),
            ));
        }
        let q = self.narrow_matrix(q)?;
        let (mixed, out) = self.allocate(&axes, self.dtype);
        self.push(Op::Attend(Attend {
            q,
            absorbed: None,
            useful_width: q.width,
            cache,
            scale: options.scale.unwrap_or((keys.head_width as f64).powf(-0.5)) as f32,
            window: options.window.map(|window| window as usize),
            soft_cap: options.soft_cap.map(|cap| cap as f32),
            out,
        }));
        Ok(mixed)
    }

    fn rotation(&self, x: Tensor, rope: &Rope, interleaved: bool) -> Result<(Tensor, Rotation)> {
        if let Some(limit) = rope.limit() {
            let context = &mut self.record.borrow_mut().context;
            *context = Some(context.map_or(limit, |other| other.min(limit)));
        }
        let axes = self.view(x).axes;
        let width = heads(&axes)?.head_width;
        let rotary = Rotary {
            head_width: width,
            frequencies: rope.frequencies(rope.turned(width)?),
            magnitude: rope.magnitude(),
            interleaved,
        };
        let x = self.narrow_matrix(x)?;
        let (rotated, out) = self.allocate(&axes, self.dtype);
        Ok((rotated, Rotation { x, rotary, out }))
    }

    fn store(&self, k: Tensor, v: Tensor, rotation: Option<Rotation>) -> Result<Cache> {
        let (k_axes, v_axes) = (self.view(k).axes, self.view(v).axes);
        let (keys, values) = (heads(&k_axes)?, heads(&v_axes)?);
        let exponents = {
            let slabs = &self.record.borrow().slabs;
            self.quantization
                .cache_exponents(slabs.last().and_then(|slab| slab.weights().next()))
        };
        let shape = CacheShape {
            value_width: values.value_width,
            exponents,
            ..keys
        };
        if keys.heads != values.heads {
            return Err(mismatch("the cache", &k_axes, &v_axes));
        }
        let (k, v) = (self.narrow_matrix(k)?, self.narrow_matrix(v)?);
        let cache = self.record.borrow().caches.len();
        self.record.borrow_mut().caches.push(shape);
        self.push(Op::Store(Store {
            cache,
            k,
            v,
            rotation,
        }));
        Ok(Cache(cache))
    }
}

/// Reads `[tokens, heads.., width]`.
fn heads(axes: &[Axis]) -> Result<CacheShape> {
    match axes {
        [_, heads @ .., width] => Ok(CacheShape {
            heads: Axis::held(heads),
            head_width: width.len,
            value_width: width.len,
            exponents: None,
        }),
        _ => Err(Error::Model(
            "attention needs an axis of tokens and one of head width".into(),
        )),
    }
}

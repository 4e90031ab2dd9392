//! Chooses the kernel for an attention, by where its keys come from.

mod batch_decode;
mod decode;
mod flash;
mod hopper_flash;
mod hopper_mla;
mod last_wave;
mod mla;
mod shaping;

use self::decode::HeadRegions;
use self::hopper_flash::PAGED_KEYS;
use crate::core::{Error, PAGE_TOKENS, Result};
use crate::cuda::lower::{
    Fusion, Launch, Lower, Lowering, Matcher, Resource, STATIC_SHARED_BYTES, Tactic,
    TuningCandidate, WARPGROUP_ROWS, fused,
};
use crate::cuda::ops::kv_cache::Tokens;
use crate::cuda::sys::Target;
use crate::graph::Matrix;
use crate::graph::ops::{Attend, CacheShape, Keys, KvWrite, Mask, Op};

pub(crate) use self::last_wave::fuse as fuse_last_wave;

pub(crate) const MAX_HEAD_WIDTH: usize = 512;

/// Room for the partial results of split attention.
pub(crate) fn partial_results_bytes(target: Target) -> usize {
    decode::scratch_bytes(target)
        .max(batch_decode::scratch_bytes(target))
        .max(mla::scratch_bytes(target))
}

/// RoPE, the cache write and attention. Sequences that decode take one kernel for all three, and prompts
/// the kernels that suit them.
struct Paged<'a>(&'a KvWrite, &'a Attend, HeadRegions<'a>);

pub(super) fn fuse<'a>(cx: &Matcher<'a>) -> Fusion<'a> {
    let before = cx
        .ops
        .iter()
        .take(3)
        .take_while(|op| matches!(op, Op::Fused(_)))
        .count();
    let (regions, [Op::KvWrite(write), Op::Attend(attend), ..]) = cx.ops.split_at(before) else {
        return None;
    };
    let takes_queries =
        (write.rotation.as_ref()).is_none_or(|q| q.out == attend.q && cx.has_one_reader(q.out));
    let reads_it = matches!(attend.keys, Keys::Paged(cache) if cache == write.cache);
    let regions = HeadRegions::of(cx, regions, write, attend)?;
    fused(Paged(write, attend, regions), before + 2).filter(|_| reads_it && takes_queries)
}

impl Lower for Paged<'_> {
    fn lower(&self, cx: &Lowering) -> Result<Vec<Launch>> {
        let Self(write, attend, regions) = *self;
        let prompts = |tokens| -> Result<_> {
            let kv_write = cx.kv_write(write.rotation.as_ref(), Some(write), tokens);
            Ok(Vec::from(
                [kv_write, cx.flash_paged(attend, write.cache, tokens)?].map(Launch::Kernel),
            ))
        };
        let decode = || match cx.suits_batch_decode(attend) {
            true => Ok(Launch::Kernel(cx.batch_decode(write, attend))),
            false => cx.decode(write, attend, regions).map(Launch::Kernel),
        };
        if cx.shape.decodes {
            Ok(vec![decode()?])
        } else if cx.shape.sequences == 1 {
            prompts(Tokens::All)
        } else if cx.attends_side_by_side(attend) {
            Ok(vec![
                Launch::Fork(prompts(Tokens::OfPrompts)?),
                decode()?,
                Launch::Join,
            ])
        } else {
            Ok([decode()?]
                .into_iter()
                .chain(prompts(Tokens::OfPrompts)?)
                .collect())
        }
    }

    fn candidate(&self, cx: &Lowering) -> Option<TuningCandidate> {
        if !cx.shape.decodes {
            return self.1.candidate(cx);
        }
        let splits = cx.shape.sequences * cx.record.caches[self.0.cache].heads * 2
            <= cx.target.multiprocessors;
        let others = [128, 64].map(Tactic::Split).into_iter().filter(|_| splits);
        Some(TuningCandidate::new(
            "decoding attention",
            cx.paged_shape(self.1),
            others,
        ))
    }

    fn resource(&self) -> Resource {
        Resource::Workspace
    }
}

impl Lower for Attend {
    fn lower(&self, cx: &Lowering) -> Result<Vec<Launch>> {
        match (self.keys, self.mask) {
            (Keys::Paged(cache), Mask::Causal | Mask::SlidingWindow(_)) => {
                Ok(vec![Launch::Kernel(cx.flash_paged(
                    self,
                    cache,
                    Tokens::All,
                )?)])
            }
            (Keys::Latent(keys), Mask::Causal) => Ok(cx
                .mla(self, keys)?
                .into_iter()
                .map(Launch::Kernel)
                .collect()),
            (Keys::Expanded(keys), Mask::Causal) => {
                Ok(vec![Launch::Kernel(cx.flash_expanded(self, keys)?)])
            }
            (Keys::Dense(keys), Mask::Bidirectional) => Ok(vec![cx.bidirectional(self, keys)?]),
            (_, mask) => Err(Error::Device(format!(
                "no attention kernel has the mask {mask:?} for these keys"
            ))),
        }
    }

    fn candidate(&self, cx: &Lowering) -> Option<TuningCandidate> {
        let (q, width) = (self.q, self.keys.shape(cx.record).head_width);
        let over = |k| format!("{} over {}, heads of {width}", cx.sized(q), cx.sized(k));
        Some(match self.keys {
            Keys::Paged(_) => {
                let others = match cx.suits_hopper_causal(self) {
                    // Between GEMVs, what counts is the room that it leaves them, which timing it by itself cannot show.
                    true if q.rows <= WARPGROUP_ROWS => Vec::new(),
                    true => vec![Tactic::WithoutTma],
                    false => cx.other_tilings(q, width),
                };
                TuningCandidate::new("causal attention", cx.paged_shape(self), others)
            }
            Keys::Latent(_) => {
                TuningCandidate::new("latent attention", cx.paged_shape(self), [Tactic::Keys(16)])
            }
            Keys::Expanded(keys) => TuningCandidate::new(
                "expanded attention",
                over(keys.k),
                cx.other_tilings(q, width),
            ),
            Keys::Dense(keys) => {
                let others = match (
                    cx.suits_hopper_bidirectional(self, keys),
                    cx.suits_cudnn(self, keys),
                ) {
                    (true, true) => vec![Tactic::Keys(PAGED_KEYS), Tactic::Cudnn],
                    (true, false) => vec![Tactic::Keys(PAGED_KEYS)],
                    (false, true) => vec![Tactic::WithoutCudnn],
                    (false, false) => cx.other_tilings(q, width),
                };
                let mut shape = over(keys.k);
                shape.extend(keys.tiles.map(|_| ", packed"));
                shape.extend(self.shaping.score.as_ref().map(|_| ", scored"));
                TuningCandidate::new("bidirectional attention", shape, others)
            }
        })
    }

    fn resource(&self) -> Resource {
        match self.keys {
            Keys::Paged(_) | Keys::Latent(_) | Keys::Dense(_) => Resource::Workspace,
            Keys::Expanded(_) => Resource::None,
        }
    }
}

impl Lowering<'_> {
    /// Whether decoding and prompts divide the SMs between them; see `side_by_side.cuh`.
    fn attends_side_by_side(&self, attend: &Attend) -> bool {
        let is_mixed = !self.shape.decodes && self.shape.sequences > 1;
        let uses_tma = self.suits_hopper_causal(attend) && self.tactic != Tactic::WithoutTma;
        is_mixed && self.target.overlaps && uses_tma && self.suits_batch_decode(attend)
    }

    /// The counts of keys that a block may read at once, from `most` down.
    fn key_counts(&self, most: usize) -> impl Iterator<Item = usize> {
        let most = match self.tactic {
            Tactic::Keys(keys) => keys,
            _ => most,
        };
        [PAGE_TOKENS, 32, 16]
            .into_iter()
            .filter(move |&keys| keys <= most)
    }

    /// The first choice whose shared memory this GPU has.
    fn first_that_fits<T: Copy>(
        &self,
        shape: CacheShape,
        choices: impl IntoIterator<Item = T>,
        shared_bytes: impl Fn(T) -> usize,
    ) -> Result<T> {
        let fits =
            |&choice: &T| shared_bytes(choice) + STATIC_SHARED_BYTES <= self.target.shared_bytes;
        let width = shape.head_width.max(shape.value_width);
        let choice = choices
            .into_iter()
            .find(fits)
            .filter(|_| width <= MAX_HEAD_WIDTH);
        choice.ok_or_else(|| {
            Error::Device(format!(
                "heads of width {width} are too wide for this GPU's attention kernels"
            ))
        })
    }

    fn other_tilings(&self, q: Matrix, head_width: usize) -> Vec<Tactic> {
        let size = self.record.dtype(q).size();
        let first = match self.target.has_wgmma_for(self.record.dtype(q)) {
            true => Tactic::WithoutWgmma,
            false => Tactic::Keys(32),
        };
        let single = (head_width * size <= 128).then_some(Tactic::Single);
        [first].into_iter().chain(single).collect()
    }

    fn paged_shape(&self, attend: &Attend) -> String {
        let cache = attend.keys.shape(self.record);
        let (heads, keys, values) = (cache.heads, cache.head_width, cache.value_width);
        let mut shape = format!(
            "{} over {heads} x ({keys} + {values})",
            self.sized(attend.q)
        );
        shape.extend(cache.exponents.map(|_| " fp8"));
        shape.extend(attend.reach().map(|window| format!(", window {window}")));
        shape
    }
}

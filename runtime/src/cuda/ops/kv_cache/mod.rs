//! Writing the paged KV cache, with RoPE on the way, and gathering its pages.

use super::gather::Indices;
use crate::core::{PAGE_TOKENS, Result};
use crate::cuda::compile::{File, KernelLaunch, Source, cuda_struct, files, params};
use crate::cuda::lower::{
    AttentionWork, Launch, Lower, Lowering, Resource, THREADS, Tile, TuningCandidate, lanes,
};
use crate::graph::Matrix;
use crate::graph::ops::{Angles, CacheShape, GatherKv, KvWrite, Rotary};

pub(crate) const KV_CACHE: File = files!["kv_cache.cuh"][0];
pub(crate) const ROPE: File = files!["rope.cuh"][0];

cuda_struct! {
    /// Powers of two that an FP8 cache is multiplied by.
    pub(crate) struct CacheScales {
        keys: f32,
        values: f32,
    }
}

params! {
    struct KvWriteParams {
        q: *const T,
        k: *const T,
        v: *const T,
        rotated: *mut T,
        keys: *mut Cached,
        values: *mut Cached,
        positions: *const i32,
        token_pages: *const i32,
        scales: CacheScales,
    }
}

/// Which of a step's tokens a launch is for.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Tokens {
    All,
    /// Those that decode have a launch of their own.
    OfPrompts,
}

impl Lower for KvWrite {
    fn lower(&self, cx: &Lowering) -> Result<Vec<Launch>> {
        Ok(vec![Launch::Kernel(cx.kv_write(
            self.rotation.as_ref(),
            Some(self),
            Tokens::All,
        ))])
    }

    fn candidate(&self, _: &Lowering) -> Option<TuningCandidate> {
        None
    }

    fn resource(&self) -> Resource {
        Resource::None
    }
}

impl Lower for GatherKv {
    fn lower(&self, cx: &Lowering) -> Result<Vec<Launch>> {
        // A page is one long row of a table.
        let (scales, tables) = (
            cx.record.caches[self.cache].scales(),
            cx.addresses.caches[self.cache],
        );
        let copy = |(side, out): (usize, Matrix)| {
            let width = PAGE_TOKENS * out.width;
            let pages = Matrix {
                rows: out.rows / PAGE_TOKENS,
                width,
                pitch: width,
                ..out
            };
            let table = (tables[side], scales.map(|scales| scales[side]));
            Launch::Kernel(cx.gather(
                table,
                0..i32::MAX.into(),
                [0, width],
                Indices::OfStep(cx.shape.layout().page_lists),
                pages,
            ))
        };
        Ok([self.keys, self.values]
            .into_iter()
            .enumerate()
            .map(copy)
            .collect())
    }

    fn candidate(&self, _: &Lowering) -> Option<TuningCandidate> {
        None
    }

    fn resource(&self) -> Resource {
        Resource::None
    }
}

impl Lowering<'_> {
    /// Rotates queries by their positions, or writes the cache, or both.
    pub fn kv_write(
        &self,
        rotary: Option<&Rotary>,
        write: Option<&KvWrite>,
        tokens: Tokens,
    ) -> KernelLaunch {
        let shape = match write {
            Some(write) => self.record.caches[write.cache],
            None => {
                let head_width = rotary.map_or(0, |rotary| rotary.head_width);
                CacheShape {
                    heads: 0,
                    head_width,
                    value_width: head_width,
                    exponents: None,
                    window: usize::MAX,
                }
            }
        };
        let inputs = [
            rotary.map(|rotary| rotary.x),
            write.map(|write| write.k),
            write.map(|write| write.v),
        ];
        let source = Source::new("kv_write", files![KV_CACHE, ROPE, "kv_write.cu"]);
        let source = self.with_new_tokens(source, shape, inputs, rotary).int(
            "Q_HEADS",
            rotary.map_or(0, |rotary| rotary.x.width / shape.head_width),
        );

        let at = self.pages_of(write.map(|write| write.cache));
        let address = |matrix: Option<Matrix>| matrix.map_or(0, |matrix| self.address(matrix));
        let [q, k, v] = inputs.map(address);
        let [keys, values] = write.map_or([0; 2], |write| self.addresses.caches[write.cache]);
        let params = KvWriteParams {
            q,
            k,
            v,
            rotated: address(rotary.map(|rotary| rotary.out)),
            keys,
            values,
            positions: self.step(self.shape.layout().positions),
            token_pages: self.step(match tokens {
                Tokens::All => at.token_pages,
                Tokens::OfPrompts => at.prompt_pages,
            }),
            scales: cache_scales(shape),
        };
        KernelLaunch::new(source, self.shape.bucket.tokens, THREADS, params)
    }

    /// The constants for reading new tokens' queries, keys and values, and for rotating them.
    pub fn with_new_tokens(
        &self,
        source: Source,
        shape: CacheShape,
        inputs: [Option<Matrix>; 3],
        rotary: Option<&Rotary>,
    ) -> Source {
        let first = inputs
            .into_iter()
            .flatten()
            .next()
            .expect("there are queries or keys");
        let mut source = with_cache(source.dtype("T", self.record.dtype(first)), shape);
        for (name, input) in ["Q_PITCH", "K_PITCH", "V_PITCH"].into_iter().zip(inputs) {
            source = source.int(name, input.map_or(0, |input| input.pitch));
        }
        let inputs: Vec<Matrix> = inputs.into_iter().flatten().collect();
        let starts = inputs.iter().flat_map(|input| [input.offset, input.pitch]);
        let (frequencies, magnitude) = match rotary.map(|rotary| &rotary.angles) {
            Some(Angles::Positions(it)) => (&it.of_pair[..], it.magnitude),
            Some(Angles::Tables(_)) => unreachable!("tables have kernels of their own"),
            None => (&[][..], 1.0),
        };
        let listed: String = frequencies
            .iter()
            .map(|frequency| format!("{frequency:e}f, "))
            .collect();
        source
            .int(
                "LANES",
                lanes(starts.chain([shape.head_width, shape.value_width, frequencies.len()])),
            )
            .int("PAIRS", frequencies.len())
            .flag(
                "INTERLEAVED",
                rotary.is_some_and(|rotary| rotary.interleaved),
            )
            .float("MAGNITUDE", magnitude)
            .line(format_args!(
                "__device__ const float FREQUENCIES[] = {{{listed}0.0f}};"
            ))
    }
}

pub(crate) fn cache_scales(shape: CacheShape) -> CacheScales {
    let [keys, values] = shape.scales().unwrap_or([1.0; 2]);
    CacheScales { keys, values }
}

/// The constants of `kv_cache.cuh`.
pub(crate) fn with_cache(source: Source, shape: CacheShape) -> Source {
    let [key_pitch, value_pitch] = shape.pitches();
    source
        .declare::<CacheScales>()
        .declare::<Tile>()
        .declare::<AttentionWork>()
        .cached("Cached", shape.exponents.is_some())
        .int("HEAD_WIDTH", shape.head_width)
        .int("VALUE_WIDTH", shape.value_width)
        .int("KV_HEADS", shape.heads)
        .int("PAGE_TOKENS", PAGE_TOKENS)
        .int("KEY_PITCH", key_pitch)
        .int("VALUE_PITCH", value_pitch)
}

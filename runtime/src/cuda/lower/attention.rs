//! Rotation, cache writes, and attention for decoding.

use super::launch::KernelLaunch;
use super::source::{Source, files};
use super::tactics::Tactic;
use super::target::Target;
use super::{Lowering, STATIC_SHARED_BYTES, THREADS, lanes};
use crate::core::{Error, PAGE_TOKENS, Result};
use crate::cuda::recurrence::MOST_TAILS;
use crate::graph::ops::{Attend, Rotary, Rotation, Store};
use crate::graph::{CacheShape, Matrix};

pub(crate) const MAX_HEAD_WIDTH: usize = 512;
/// The upper half of a tensor-core fragment.
const DECODE_HEADS: usize = 8;
/// One for each lane of the warp that merges them.
const MAX_SPLITS: usize = 32;
/// A shorter split usually spends more on merging than it saves.
const LEAST_SPLIT: usize = 256;

/// Room for the partial results of split attention, and for its counters. Positions are split only
/// while that leaves at most one block for each multiprocessor.
pub(crate) fn scratch_bytes(target: Target) -> [usize; 2] {
    let partials = target.multiprocessors * DECODE_HEADS * partial_bytes(MAX_HEAD_WIDTH);
    [
        partials.max(super::latent::scratch_bytes(target)),
        target.multiprocessors.max(MOST_TAILS) * size_of::<u32>(),
    ]
}

/// The size of `Partial` in `decode.cu`.
fn partial_bytes(width: usize) -> usize {
    (2 + width) * size_of::<f32>()
}

impl Lowering<'_> {
    pub(super) fn store(&self, rotation: Option<&Rotation>, store: Option<&Store>) -> KernelLaunch {
        let rotary = rotation.map(|rotation| &rotation.rotary);
        let shape = match store {
            Some(store) => self.record.caches[store.cache],
            None => {
                let head_width = rotary.map_or(0, |rotary| rotary.head_width);
                CacheShape {
                    heads: 0,
                    head_width,
                    value_width: head_width,
                    exponents: None,
                }
            }
        };
        let inputs = [
            rotation.map(|rotation| rotation.x),
            store.map(|store| store.k),
            store.map(|store| store.v),
        ];
        let source = Source::new(
            "store_heads",
            files!["attention.cuh", "rotary.cuh", "store.cu"],
        );
        let source = self.with_new_tokens(source, shape, inputs, rotary).int(
            "Q_HEADS",
            rotation.map_or(0, |rotation| rotation.x.width / shape.head_width),
        );

        let at = self.shape.layout();
        let address = |matrix: Option<Matrix>| matrix.map_or(0, |matrix| self.address(matrix));
        let [q, k, v] = inputs.map(address);
        let rotated = address(rotation.map(|rotation| rotation.out));
        let [keys, values] = store.map_or([0; 2], |store| self.addresses.caches[store.cache]);
        let arguments = [
            q,
            k,
            v,
            rotated,
            keys,
            values,
            self.step(at.positions),
            self.step(at.token_pages),
            cache_scales(shape),
        ];
        KernelLaunch::new(source, self.shape.bucket.tokens, THREADS, &arguments)
    }

    pub(super) fn decode(&self, store: &Store, attend: &Attend) -> Result<KernelLaunch> {
        let (shape, size) = (
            self.record.caches[attend.cache],
            self.record.dtype(attend.q).size(),
        );
        let group = attend.q.width / (shape.heads * shape.head_width);
        // Eight lanes read a chunk each of a value.
        let width = shape.head_width.next_multiple_of(8 * 16 / size);
        let shared_bytes =
            |heads: usize| (heads + 2) * width * size + THREADS / 32 * heads * partial_bytes(width);
        let heads =
            self.first_that_fits(shape, (1..=group.min(DECODE_HEADS)).rev(), shared_bytes)?;

        let rotation = store.rotation.as_ref();
        let inputs = [
            rotation.map_or(attend.q, |rotation| rotation.x),
            store.k,
            store.v,
        ];
        let files = files![
            "tensor_cores.cuh",
            "attention.cuh",
            "softmax.cuh",
            "rotary.cuh",
            "decode.cu"
        ];
        let least_split = match self.tactic {
            Tactic::Split(positions) => positions,
            _ => LEAST_SPLIT,
        };
        let source = self
            .with_new_tokens(
                Source::new("decode", files),
                shape,
                inputs.map(Some),
                rotation.map(|q| &q.rotary),
            )
            .int("GROUP", group)
            .int("HEADS", heads)
            .int("LEAST_SPLIT", least_split)
            .int("PADDED_WIDTH", width);

        let [q, k, v] = inputs.map(|matrix| self.address(matrix));
        let [keys, values] = self.addresses.caches[attend.cache];
        let (tiles, page_lists) = (self.step(0), self.step(self.shape.layout().page_lists));
        let (partials, counters) = (self.addresses.partials, self.addresses.counters);
        let units = self.shape.tiles * shape.heads * group.div_ceil(heads);
        let splits = (self.target.multiprocessors / units).clamp(1, MAX_SPLITS);
        let arguments = [
            q,
            k,
            v,
            keys,
            values,
            self.address(attend.out),
            tiles,
            page_lists,
            partials,
            counters,
            cache_scales(shape),
            units as u64,
            splits as u64,
        ];
        let blocks = units.max(self.target.multiprocessors);
        let launch = KernelLaunch::new(
            with_softmax(source, attend.scale, attend.window, attend.soft_cap),
            blocks,
            THREADS,
            &arguments,
        );
        Ok(launch.with_shared(shared_bytes(heads)))
    }

    /// The counts of keys that a block may read at once, from `most` down.
    pub(super) fn key_counts(&self, most: usize) -> impl Iterator<Item = usize> {
        let most = match self.tactic {
            Tactic::Keys(keys) => keys,
            _ => most,
        };
        [PAGE_TOKENS, 32, 16]
            .into_iter()
            .filter(move |&keys| keys <= most)
    }

    /// The first choice whose shared memory this GPU has.
    pub(super) fn first_that_fits<T: Copy>(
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

    /// The constants for reading new tokens' queries, keys and values, and for rotating them.
    fn with_new_tokens(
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
        let frequencies = rotary.map_or(&[][..], |rotary| &rotary.frequencies);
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
            .float("MAGNITUDE", rotary.map_or(1.0, |rotary| rotary.magnitude))
            .line(format_args!(
                "__device__ const float FREQUENCIES[] = {{{listed}0.0f}};"
            ))
    }
}

/// The memory of a `CacheScales`.
pub(crate) fn cache_scales(shape: CacheShape) -> u64 {
    bytemuck::cast(shape.scales().unwrap_or([1.0; 2]))
}

pub(crate) fn with_cache(source: Source, shape: CacheShape) -> Source {
    let [key_pitch, value_pitch] = shape.pitches();
    source
        .cached("Cached", shape.exponents.is_some())
        .int("HEAD_WIDTH", shape.head_width)
        .int("VALUE_WIDTH", shape.value_width)
        .int("KV_HEADS", shape.heads)
        .int("PAGE_TOKENS", PAGE_TOKENS)
        .int("KEY_PITCH", key_pitch)
        .int("VALUE_PITCH", value_pitch)
}

pub(crate) fn with_softmax(
    source: Source,
    scale: f32,
    window: Option<usize>,
    soft_cap: Option<f32>,
) -> Source {
    source
        .int(
            "WINDOW",
            window.map_or(0, |window| window.min(i32::MAX as usize)),
        )
        .float("SCALE", scale)
        .float("SOFT_CAP", soft_cap.unwrap_or(0.0))
}

//! Paged attention for decoding, split over positions as in Flash-Decoding.

use itertools::Itertools;

use super::MAX_HEAD_WIDTH;
use super::shaping::Shaping;
use crate::core::{Dtype, Result};
use crate::cuda::compile::{KernelLaunch, Source, TENSOR_CORES, files, params};
use crate::cuda::lower::{Lowering, Matcher, Tactic};
use crate::cuda::ops::kv_cache::{CacheScales, KV_CACHE, ROPE, cache_scales};
use crate::cuda::ops::region::{InputFrom, Operands};
use crate::cuda::sys::Target;
use crate::graph::ops::{Attend, CacheShape, KvWrite, Op, Region};
use crate::graph::{Matrix, Record};

/// Each has a head, and those fill the upper half of a tensor-core fragment.
const MOST_WARPS: usize = 8;
/// One for each lane of the warp that merges them.
const MAX_SPLITS: usize = 32;
/// For each warp. A shorter split usually spends more on merging than it saves.
const LEAST_POSITIONS: usize = 16;
/// A warp needs most of the registers that it can have for a wider head, so a block has half as many.
const NARROW_BYTES: usize = 256;

params! {
    struct DecodeParams {
        q: Operands<Queries>,
        k: Operands<Key>,
        v: Operands<Value>,
        keys: *mut Cached,
        values: *mut Cached,
        out: *mut T,
        tiles: *const Tile,
        work: *const AttentionWork,
        page_lists: *const i32,
        partials: *mut Partial,
        counters: *mut u32,
        scales: CacheScales,
        units: i64,
        most_splits: i64,
        shaping: Shaping,
    }
}

/// The regions that give each head of the queries, the keys and the values, such as their norms.
#[derive(Clone, Copy)]
pub(super) struct HeadRegions<'a>([Option<&'a Region>; 3]);

impl<'a> HeadRegions<'a> {
    /// `None` unless the kernel can run all of `ops`, whose results are then never stored.
    pub fn of(cx: &Matcher<'a>, ops: &'a [Op], write: &KvWrite, attend: &Attend) -> Option<Self> {
        let shape = cx.record.caches[write.cache];
        let inputs = new_tokens(write, attend, shape);
        let regions = inputs.map(|(rows, width)| {
            let gives_heads = |region: &&Region| {
                matches!(&region.outputs[..], [out] if out.buffer() == Some(rows.buffer) && region.is_contiguous(out))
                    && cx.record.is_whole(rows)
                    && (region.rows() * width, region.width()) == (rows.elements(), width)
                    && region.combine.is_none()
                    && cx.has_one_reader(rows)
            };
            ops.iter().find_map(|op| match op {
                Op::Fused(region) => Some(region).filter(gives_heads),
                _ => None,
            })
        });
        let are_apart = inputs
            .iter()
            .zip(regions)
            .filter_map(|((rows, _), it)| it.and(Some(rows.buffer)))
            .all_unique();
        let can_run =
            cx.decodes && has_few_heads(cx.record, attend, attend.q.rows, cx.target) && are_apart;
        (regions.iter().flatten().count() == ops.len() && (can_run || ops.is_empty()))
            .then_some(Self(regions))
    }
}

/// The queries before they are rotated, the keys and the values, each with the width of a head.
fn new_tokens(write: &KvWrite, attend: &Attend, shape: CacheShape) -> [(Matrix, usize); 3] {
    let q = write
        .rotation
        .as_ref()
        .map_or(attend.q, |rotation| rotation.x);
    [
        (q, shape.head_width),
        (write.k, shape.head_width),
        (write.v, shape.value_width),
    ]
}

/// A region that only reads the rows, head by head.
fn copy_of_heads((rows, width): (Matrix, usize)) -> Region {
    let mut region = Region::copy_of(rows);
    (region.outer, region.inner) = (vec![rows.rows, rows.width / width], vec![width]);
    for operand in region.inputs.iter_mut().chain(&mut region.outputs) {
        operand.outer_strides.push(width);
    }
    region
}

/// Where `decode.cu` has a block for each SM at most, it starts and ends sooner than `batch_decode.cu`.
pub(super) fn has_few_heads(
    record: &Record,
    attend: &Attend,
    sequences: usize,
    target: Target,
) -> bool {
    let shape = attend.keys.shape(record);
    let (_, warps) = width_and_warps(shape, record.dtype(attend.q));
    // A block with half the warps reads half as fast.
    let blocks =
        (attend.q.width / (shape.heads * shape.head_width)).div_ceil(warps) * (MOST_WARPS / warps);
    sequences * shape.heads * blocks <= target.multiprocessors
}

/// Of a head, as a block holds it.
fn width_and_warps(shape: CacheShape, dtype: Dtype) -> (usize, usize) {
    // Eight lanes read a chunk each of a value.
    let width = shape
        .head_width
        .max(shape.value_width)
        .next_multiple_of(8 * 16 / dtype.size());
    (
        width,
        if width * dtype.size() > NARROW_BYTES {
            MOST_WARPS / 2
        } else {
            MOST_WARPS
        },
    )
}

/// Positions are split only while that leaves at most one block for each SM.
pub(super) fn scratch_bytes(target: Target) -> usize {
    target.multiprocessors * MOST_WARPS * partial_bytes(MAX_HEAD_WIDTH)
}

/// The size of `Partial` in `decode.cu`.
fn partial_bytes(width: usize) -> usize {
    (2 + width) * size_of::<f32>()
}

impl Lowering<'_> {
    pub(super) fn decode(
        &self,
        write: &KvWrite,
        attend: &Attend,
        HeadRegions(regions): HeadRegions,
    ) -> Result<KernelLaunch> {
        let (shape, size) = (
            self.record.caches[write.cache],
            self.record.dtype(attend.q).size(),
        );
        let group = attend.q.width / (shape.heads * shape.head_width);
        let (width, warps) = width_and_warps(shape, self.record.dtype(attend.q));
        let shared_bytes =
            |heads: usize| (heads + 2) * width * size + warps * heads * partial_bytes(width);
        // In the end, a warp has one head.
        let heads = self.first_that_fits(shape, (1..=group.min(warps)).rev(), shared_bytes)?;

        let rotation = write.rotation.as_ref();
        let inputs = new_tokens(write, attend, shape);
        let files = files![TENSOR_CORES, KV_CACHE, "softmax.cuh", ROPE, "decode.cu"];
        let least_split = match self.tactic {
            Tactic::Split(positions) => positions,
            _ => warps * LEAST_POSITIONS,
        };
        let mut source = self
            .with_new_tokens(
                Source::new("decode", files),
                shape,
                inputs.map(|(rows, _)| Some(rows)),
                rotation,
            )
            .int("GROUP", group)
            .int("HEADS", heads)
            .int("LEAST_SPLIT", least_split)
            .int("PADDED_WIDTH", width);
        let regions = [0, 1, 2].map(|at| {
            regions[at]
                .cloned()
                .unwrap_or_else(|| copy_of_heads(inputs[at]))
        });
        for (name, region) in ["Queries", "Key", "Value"].into_iter().zip(&regions) {
            source = self.with_region(source, name, Some(region), 1, InputFrom::Memory);
        }

        let [q, k, v] = regions.each_ref().map(|region| self.operands(Some(region)));
        let [keys, values] = self.addresses.caches[write.cache];
        let units = self.shape.sequences * shape.heads * group.div_ceil(heads);
        let splits = (self.target.multiprocessors / units).clamp(1, MAX_SPLITS);
        let at = self.pages_of(Some(write.cache));
        let params = DecodeParams {
            q,
            k,
            v,
            keys,
            values,
            out: self.address(attend.out),
            tiles: self.step(at.tiles),
            work: self.step(at.work),
            page_lists: self.step(self.shape.layout().page_lists),
            partials: self.addresses.partials,
            counters: self.addresses.counters,
            scales: cache_scales(shape),
            units: units as i64,
            most_splits: splits as i64,
            shaping: self.shaping(attend),
        };
        let blocks = units.max(self.target.multiprocessors);
        let launch = KernelLaunch::new(
            self.with_softmax(source, attend),
            blocks,
            32 * warps,
            params,
        );
        Ok(launch.with_shared(shared_bytes(heads)))
    }
}

//! The launches of a selective scan: over many tokens of a sequence, or fused for one.

use super::{ScanInput, ScanUpdate, channel_lanes};
use crate::cuda::compile::{KernelLaunch, Source, TENSOR_CORES, cuda_struct, files, params};
use crate::cuda::lower::{Lowering, STATIC_SHARED_BYTES, SequenceRows, THREADS, lanes};
use crate::cuda::ops::causal_conv::HISTORY;
use crate::cuda::ops::region::{InputFrom, Operands, region_lanes};
use crate::cuda::sys::{Address, Argument};
use crate::graph::WeightId;
use crate::graph::ops::{SelectiveScan, Storage};

/// The channels that a block of `scan.cu` takes.
const WARP_CHANNELS: usize = 8;
/// One of its warps for each scheduler of an SM.
const LEAST_RESIDENT: usize = 4;
/// The fewest channels in a block of `scan_update.cu`.
const BLOCK_CHANNELS: usize = 32;
/// The tokens that a block of `chunked_scan.cu` takes at a time.
const CHUNK: usize = 64;
/// A head with fewer channels would fill less than half of a tensor-core fragment.
const LEAST_CHUNKED_DIM: usize = 8;

params! {
    struct ScanParams {
        x: *const T,
        dt: *const Step,
        b: *const T,
        c: *const T,
        a_log: *const Rate,
        d: *const Skip,
        states: *mut f32,
        out: *mut T,
        sequences: *const SequenceRows,
    }
}

params! {
    struct UpdateParams {
        a_log: *const Rate,
        d: *const Skip,
        states: *mut f32,
        out: *mut T,
        sequences: *const SequenceRows,
        counters: *mut u32,
        x: Feed<XSource>,
        dt: Feed<DtSource>,
        b: Feed<BSource>,
        c: Feed<CSource>,
        projection: Projection,
        tail: Operands<Tail>,
    }
}

cuda_struct! {
    struct Projection {
        x: *const T,
        weight: *const T,
        bias: *const T,
    }
}

/// As in `scan_update.cu`.
struct Feed {
    x: Address,
    weight: Address,
    bias: Address,
    history: Address,
    operands: Operands,
}

impl From<Feed> for Argument {
    fn from(feed: Feed) -> Self {
        Self::Struct(
            [
                &[feed.x, feed.weight, feed.bias, feed.history][..],
                &feed.operands.words(),
            ]
            .concat(),
        )
    }
}

/// The size of `Shared` in `scan.cu`.
fn scan_bytes(scan: &SelectiveScan) -> usize {
    32 * (96 + 8 * scan.state_width().div_ceil(16)) * size_of::<f32>()
}

impl Lowering<'_> {
    pub(super) fn scan(&self, scan: &SelectiveScan) -> KernelLaunch {
        let SelectiveScan { x, dt, b, c, .. } = *scan;
        let params = ScanParams {
            x: self.address(x),
            dt: self.address(dt),
            b: self.address(b),
            c: self.address(c),
            a_log: self.storage(scan.a_log).0,
            d: self.storage(scan.d).0,
            states: self.addresses.states[scan.state],
            out: self.address(scan.out),
            sequences: self.step(self.shape.layout().chunks),
        };
        let source = |name, files| {
            let vectors = [b.offset, b.pitch, c.offset, c.pitch, scan.state_width()];
            let source = self.with_scan(Source::new(name, files), scan);
            let pitches = [
                ("X_PITCH", x),
                ("DT_PITCH", dt),
                ("B_PITCH", b),
                ("C_PITCH", c),
            ];
            (pitches.into_iter())
                .fold(source, |source, (name, rows)| source.int(name, rows.pitch))
                .int("STATE_LANES", lanes(vectors))
        };
        let launch = match self.chunked_block(scan) {
            Some((channels, bytes)) => {
                let source = source(
                    "chunked_scan",
                    files![TENSOR_CORES, "scan.cuh", "chunked_scan.cu"],
                )
                .int("BLOCK_DIM", channels)
                .int("X_LANES", lanes([x.offset, x.pitch, scan.dim()]));
                let blocks = scan.heads() * scan.dim().div_ceil(channels);
                KernelLaunch::new(source, blocks, (CHUNK + channels) / 16 * 32, params)
                    .with_shared(bytes)
            }
            None => {
                let channels = x.width / scan.groups;
                let dt_lanes = if scan.dim() == 1 {
                    lanes([dt.offset, dt.pitch, channels])
                } else {
                    1
                };
                let source = source("scan", files!["scan.cuh", "scan.cu"])
                    .int("X_LANES", lanes([x.offset, x.pitch, channels]))
                    .int("DT_LANES", dt_lanes);
                // A kernel that starts early fills the first SMs that are free, unless it asks for more of each.
                let blocks = scan.groups * channels.div_ceil(WARP_CHANNELS);
                let resident = blocks
                    .div_ceil(self.target.multiprocessors)
                    .max(LEAST_RESIDENT);
                let bytes = (self.target.shared_bytes / resident)
                    .saturating_sub(1024)
                    .max(scan_bytes(scan));
                KernelLaunch::new(source, blocks, 32, params).with_shared(bytes)
            }
        };
        launch.with_height(self.shape.sequences)
    }

    /// The channels and the shared memory of a block of `chunked_scan.cu`, if that can run the scan.
    fn chunked_block(&self, scan: &SelectiveScan) -> Option<(usize, usize)> {
        let state = scan.state_width().next_multiple_of(16) + 8;
        let block = |channels: usize| {
            let elements = 2 * CHUNK * (channels + 8 + 2 * state) + channels * state;
            (channels, elements * self.record.dtype(scan.x).size())
        };
        let suits = |&(channels, bytes): &(usize, usize)| {
            channels < 2 * scan.dim().max(16)
                && bytes + STATIC_SHARED_BYTES <= self.target.shared_bytes
        };
        let found = [64, 32, 16].map(block).into_iter().find(suits);
        found.filter(|_| !scan.decays_apart && scan.dim() >= LEAST_CHUNKED_DIM)
    }

    pub(super) fn scan_update(
        &self,
        ScanUpdate {
            scan,
            feeds,
            projection,
            tail,
        }: &ScanUpdate,
    ) -> KernelLaunch {
        let tail_lanes = tail.map_or(1, region_lanes);
        let source = Source::new("scan_update", files![HISTORY, "scan.cuh", "scan_update.cu"]);
        let channel_lanes = channel_lanes(scan);
        // A second block on an SM would take the registers of the matmuls around it.
        let channels = (scan.x.width.div_ceil(self.target.multiprocessors))
            .clamp(BLOCK_CHANNELS, 2 * BLOCK_CHANNELS)
            .next_multiple_of(THREADS / channel_lanes);
        let source = self
            .with_scan(source, scan)
            .int("CHANNEL_LANES", channel_lanes)
            .int("BLOCK_CHANNELS", channels)
            .declare::<Projection>()
            .int("RANK", projection.map_or(0, |it| it.x.width))
            .int("RANK_PITCH", projection.map_or(0, |it| it.x.pitch))
            .int("RESIDENT_BLOCKS", if tail.is_some() { 2 } else { 3 });
        let mut source = self.with_region(source, "Tail", *tail, tail_lanes, InputFrom::Memory);
        for (
            name,
            &ScanInput {
                rows,
                convolution,
                region,
            },
        ) in ["X", "Dt", "B", "C"].into_iter().zip(feeds)
        {
            let fed = convolution
                .map(|op| op.out)
                .or(projection.filter(|_| name == "Dt").map(|it| it.out));
            let fed = fed.map_or(InputFrom::Memory, |out| InputFrom::Matmul(out.buffer));
            let (dtype, taps) = (self.record.dtype(rows), convolution.map_or(0, |op| op.taps));
            source = self
                .with_region(source, &format!("{name}Region"), region, 1, fed)
                .line(format_args!(
                    "struct {name}Source {{ using Input = {dtype}; using Region = {name}Region; \
                     static constexpr int WIDTH = {}, PITCH = {}, TAPS = {taps}; }};",
                    rows.width, rows.pitch
                ));
        }
        let weights = |id: Option<WeightId>| id.map_or(0, |id| self.addresses.weight_buffers[id]);
        let [x, dt, b, c] = feeds.map(
            |ScanInput {
                 rows,
                 convolution,
                 region,
             }| Feed {
                x: self.address(rows),
                weight: weights(convolution.map(|op| op.weight)),
                bias: weights(convolution.and_then(|op| op.bias)),
                history: convolution.map_or(0, |op| self.addresses.states[op.state]),
                operands: self.operands(region),
            },
        );
        let params = UpdateParams {
            a_log: self.storage(scan.a_log).0,
            d: self.storage(scan.d).0,
            states: self.addresses.states[scan.state],
            out: self.address(scan.out),
            sequences: self.step(self.shape.layout().chunks),
            counters: self.addresses.counters,
            x,
            dt,
            b,
            c,
            projection: projection.map_or_else(Projection::default, |it| Projection {
                x: self.address(it.x),
                weight: weights(Some(it.weight)),
                bias: weights(it.bias),
            }),
            tail: self.operands(*tail),
        };
        let blocks = scan.groups * (scan.x.width / scan.groups).div_ceil(channels);
        KernelLaunch::new(source, blocks, THREADS, params).with_height(scan.x.rows)
    }

    fn with_scan(&self, source: Source, scan: &SelectiveScan) -> Source {
        let is_stored = |weight: Storage| weight.buffer().is_none();
        source
            .declare::<SequenceRows>()
            .dtype("T", self.record.dtype(scan.x))
            .dtype("Step", self.record.dtype(scan.dt))
            .dtype("Rate", self.storage(scan.a_log).1)
            .dtype("Skip", self.storage(scan.d).1)
            .int("GROUPS", scan.groups)
            .int("HEADS", scan.heads())
            .int("DIM", scan.dim())
            .int("STATE", scan.state_width())
            .flag("DECAYS_APART", scan.decays_apart)
            .flag(
                "WEIGHTS_ARE_READY",
                is_stored(scan.a_log) && is_stored(scan.d),
            )
    }
}

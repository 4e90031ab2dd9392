//! Convolutions and scans: over many tokens of a sequence, or fused for one.

use super::launch::KernelLaunch;
use super::region::{self, region_lanes};
use super::source::{Source, files};
use super::{Lowering, STATIC_SHARED_BYTES, THREADS, lanes};
use crate::cuda::recurrence::{Convolution, Feed, Recurrence};
use crate::cuda::step::TILE_ROWS;
use crate::graph::Matrix;
use crate::graph::ops::{Convolve, Scan, Storage};

/// The tokens that a thread of `convolve.cu` takes. No convolution has more taps.
const SEGMENT_ROWS: usize = 16;
/// With fewer channels, threads that each took a vector of them would leave the GPU nearly empty.
const LEAST_VECTOR_CHANNELS: usize = 1024;
const CONVOLVE_THREADS: usize = 128;
/// The channels that a block of `scan.cu` takes, and the fewest for `recur.cu`.
const BLOCK_CHANNELS: usize = 32;
/// The tokens that a block of `chunked.cu` takes at a time.
const CHUNK: usize = 64;
/// A head with fewer channels would fill less than half of a tensor-core fragment.
const LEAST_CHUNKED_DIM: usize = 8;

impl Lowering<'_> {
    pub(super) fn convolve(&self, Convolution { op, epilogue }: Convolution) -> KernelLaunch {
        let Convolve { x, out, taps, .. } = *op;
        let (tiles, at) = (self.shape.tiles, self.shape.layout());
        let segments = if self.shape.decodes {
            1
        } else {
            TILE_ROWS / SEGMENT_ROWS
        };
        // A thread has a weight and an input for each tap of each lane.
        let lanes = match taps {
            ..=4 if x.width >= LEAST_VECTOR_CHANNELS => {
                lanes([x.offset, x.pitch, epilogue.map_or(x.width, region_lanes)])
            }
            _ => 1,
        };
        let feed = region::Feed::Product(out.buffer);
        let source = Source::new(
            "convolve",
            files!["history.cuh", "epilogue.cuh", "convolve.cu"],
        )
        .dtype("T", self.record.dtype(x))
        .dtype("Out", self.record.dtype(out))
        .int("COLUMNS", x.width)
        .int("PARTS", 1)
        .line(self.describe_any("Epilogue", epilogue, lanes, feed))
        .int("LANES", lanes)
        .int("X_PITCH", x.pitch)
        .int("TAPS", taps)
        .int("SEGMENTS", segments)
        .int("SEGMENT_ROWS", SEGMENT_ROWS);
        let lists = [0, at.spans, at.token_spans].map(|list| self.step(list));
        let arguments = [
            &self.feed_words(x, Some(op))[..],
            &[self.address(out)],
            &lists,
        ]
        .concat();
        let mut launch = KernelLaunch::new(source, tiles * segments, CONVOLVE_THREADS, &arguments);
        launch.grid.1 = (x.width / lanes).div_ceil(CONVOLVE_THREADS);
        launch.arguments.push(self.operands(epilogue));
        launch
    }

    pub(super) fn scan(&self, scan: &Scan) -> KernelLaunch {
        let Scan { x, dt, b, c, .. } = *scan;
        let rows = [x, dt, b, c].map(|rows| self.address(rows));
        let arguments = [&rows[..], &self.scan_words(scan)].concat();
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
        let mut launch = match self.chunked_block(scan) {
            Some((channels, bytes)) => {
                let source = source(
                    "chunked",
                    files!["tensor_cores.cuh", "scan.cuh", "chunked.cu"],
                )
                .int("BLOCK_DIM", channels)
                .int("X_LANES", lanes([x.offset, x.pitch, scan.dim()]));
                let blocks = scan.heads() * scan.dim().div_ceil(channels);
                KernelLaunch::new(source, blocks, (CHUNK + channels) / 16 * 32, &arguments)
                    .with_shared(bytes)
            }
            None => {
                let source = source("scan", files!["scan.cuh", "scan.cu"]);
                KernelLaunch::new(
                    source,
                    x.width.div_ceil(BLOCK_CHANNELS),
                    THREADS,
                    &arguments,
                )
            }
        };
        launch.grid.1 = self.shape.tiles;
        launch
    }

    /// The channels and the shared memory of a block of `chunked.cu`, if that can run the scan.
    fn chunked_block(&self, scan: &Scan) -> Option<(usize, usize)> {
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

    pub(super) fn recur(&self, Recurrence { scan, feeds, tail }: &Recurrence) -> KernelLaunch {
        let tail_lanes = tail.map_or(1, region_lanes);
        let source = Source::new("recur", files!["history.cuh", "scan.cuh", "recur.cu"]);
        let team = scan.state_width().next_power_of_two().clamp(8, 32);
        // A second block on a multiprocessor would take the registers of the products around it.
        let channels = (scan.x.width.div_ceil(self.target.multiprocessors))
            .clamp(BLOCK_CHANNELS, 2 * BLOCK_CHANNELS)
            .next_multiple_of(THREADS / team);
        let mut source = self
            .with_scan(source, scan)
            .int("TEAM", team)
            .int("BLOCK_CHANNELS", channels)
            .int("RESIDENT_BLOCKS", if tail.is_some() { 2 } else { 3 })
            .line(self.describe_any("Tail", *tail, tail_lanes, region::Feed::Memory));
        let mut arguments = Vec::new();
        for (
            name,
            &Feed {
                rows,
                convolution,
                region,
            },
        ) in ["X", "Dt", "B", "C"].into_iter().zip(feeds)
        {
            let fed = convolution.map_or(region::Feed::Memory, |op| {
                region::Feed::Product(op.out.buffer)
            });
            let (dtype, taps) = (self.record.dtype(rows), convolution.map_or(0, |op| op.taps));
            source = source
                .line(self.describe_any(&format!("{name}Region"), region, 1, fed))
                .line(format_args!(
                    "struct {name}Source {{ using Input = {dtype}; using Region = {name}Region; \
                     static constexpr int WIDTH = {}, PITCH = {}, TAPS = {taps}; }};",
                    rows.width, rows.pitch
                ));
            arguments.push(
                [
                    &self.feed_words(rows, convolution)[..],
                    &self.operands(region),
                ]
                .concat(),
            );
        }
        let blocks = scan.groups * (scan.x.width / scan.groups).div_ceil(channels);
        let words = [&self.scan_words(scan)[..], &[self.addresses.counters]].concat();
        let mut launch = KernelLaunch::new(source, blocks, THREADS, &words);
        launch.grid.1 = scan.x.rows;
        launch.arguments.extend(arguments);
        launch.arguments.push(self.operands(*tail));
        launch
    }

    /// The input, the weight, the bias and the history.
    fn feed_words(&self, rows: Matrix, convolution: Option<&Convolve>) -> [u64; 4] {
        let slab = |slab: Option<usize>| slab.map_or(0, |slab| self.addresses.slabs[slab]);
        [
            self.address(rows),
            slab(convolution.map(|op| op.weight)),
            slab(convolution.and_then(|op| op.bias)),
            convolution.map_or(0, |op| self.addresses.states[op.state]),
        ]
    }

    fn scan_words(&self, scan: &Scan) -> [u64; 5] {
        [
            self.storage(scan.a_log).0,
            self.storage(scan.d).0,
            self.addresses.states[scan.state],
            self.address(scan.out),
            self.step(self.shape.layout().spans),
        ]
    }

    fn with_scan(&self, source: Source, scan: &Scan) -> Source {
        let is_stored = |weight: Storage| weight.buffer().is_none();
        source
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

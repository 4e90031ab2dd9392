//! The gated delta rule: recurrent for the sequences that decode, and in chunks for prompts.

use crate::core::Result;
use crate::cuda::compile::{File, KernelLaunch, Source, TENSOR_CORES, files, params};
use crate::cuda::lower::{
    AttentionWork, Launch, Lower, Lowering, Resource, SPARE_TILES, STATIC_SHARED_BYTES,
    SequenceRows, TILE_ROWS, Tile, TuningCandidate, VECTOR_LANES,
};
use crate::graph::ops::DeltaScan;

const THREADS: usize = 128;
/// The rows of a head's state that a block of the recurrent kernel has.
const RECURRENT_ROWS: usize = THREADS / 8;

params! {
    struct DeltaParams {
        q: *const T,
        k: *const T,
        v: *const T,
        decay: *const Decay,
        beta: *const Beta,
        states: *mut f32,
        prepared: *mut Prepared,
        out: *mut T,
        sequences: *const SequenceRows,
        token_sequences: *const i32,
        tiles: *const Tile,
        work: *const AttentionWork,
        takes_prompts: i32,
    }
}

impl Lower for DeltaScan {
    fn lower(&self, cx: &Lowering) -> Result<Vec<Launch>> {
        let chunked = cx.chunked_delta_scan(self);
        let blocks = self.heads() * self.value_width().div_ceil(RECURRENT_ROWS);
        let source = Source::new("delta_recurrent", files!["delta_scan.cuh", "recurrent.cu"]);
        let recurrent = cx
            .delta_launch(self, source, [blocks, THREADS], chunked.is_none())
            .with_height(cx.shape.sequences);
        Ok(chunked
            .into_iter()
            .flatten()
            .chain([recurrent])
            .map(Launch::Kernel)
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
    /// `None` unless the step has prompts, the inputs lie in whole vectors, and shared memory has room.
    fn chunked_delta_scan(&self, scan: &DeltaScan) -> Option<[KernelLaunch; 2]> {
        let in_vectors = [scan.q, scan.k, scan.v]
            .iter()
            .all(|rows| rows.is_aligned())
            && [scan.key_width, scan.value_width()]
                .iter()
                .all(|width| width % VECTOR_LANES == 0);
        let (chunk, size, width) = (
            DeltaScan::CHUNK,
            self.record.dtype(scan.q).size(),
            scan.key_width.next_multiple_of(16),
        );
        let decays = scan.decays().next_multiple_of(16);
        // Smaller blocks end sooner, as long as each has an SM to itself.
        let has_room = self.shape.sequences * scan.v.width <= 32 * self.target.multiprocessors;
        let rows = if has_room { 32 } else { 64 };
        // A warp multiplies for each 16 rows, and the others copy.
        let threads = rows / 16 * 32 + THREADS;
        // The sizes of `Shared` in `prepare.cu` and of `Stage` in `chunked.cu`.
        let preparing =
            chunk * (2 * (width + 8) * size + (2 * (chunk + 4) + decays + 2) * size_of::<f32>());
        let stage = chunk * (3 * width + 2 * chunk + rows + 8) * size + decays * size_of::<f32>();
        let room = self.target.shared_bytes - STATIC_SHARED_BYTES;
        let stages = (room / stage).min(4);
        if self.shape.decodes || !in_vectors || stages < 2 || preparing > room {
            return None;
        }
        let launch = |name, files: &[File], blocks: [usize; 2], tiles: usize| {
            let source = Source::new(name, files![TENSOR_CORES, "delta_scan.cuh"])
                .then(files)
                .int("STAGES", stages)
                .int("ROWS", rows);
            self.delta_launch(scan, source, blocks, true)
                .with_height(tiles.min(self.shape.tiles()))
        };
        let tiles = scan.q.rows.div_ceil(TILE_ROWS) + SPARE_TILES;
        let blocks = scan.heads() * scan.value_width().div_ceil(rows);
        Some([
            launch(
                "delta_prepare",
                files!["prepare.cu"],
                [scan.heads() * TILE_ROWS / chunk, THREADS],
                tiles,
            )
            .with_shared(preparing),
            launch(
                "delta_chunked",
                files!["chunked.cu"],
                [blocks, threads],
                self.shape.sequences.min(2 * SPARE_TILES),
            )
            .with_shared(stages * stage),
        ])
    }

    fn delta_launch(
        &self,
        scan: &DeltaScan,
        source: Source,
        [blocks, threads]: [usize; 2],
        takes_prompts: bool,
    ) -> KernelLaunch {
        let DeltaScan {
            q,
            k,
            v,
            decay,
            beta,
            ..
        } = *scan;
        let pitches = [
            ("Q_PITCH", q),
            ("K_PITCH", k),
            ("V_PITCH", v),
            ("DECAY_PITCH", decay),
            ("BETA_PITCH", beta),
        ];
        let source = (pitches.into_iter())
            .fold(source, |source, (name, rows)| source.int(name, rows.pitch))
            .declare::<SequenceRows>()
            .declare::<Tile>()
            .declare::<AttentionWork>()
            .dtype("T", self.record.dtype(q))
            .dtype("Decay", self.record.dtype(decay))
            .dtype("Beta", self.record.dtype(beta))
            .int("HEADS", scan.heads())
            .int("GROUP", scan.group())
            .int("KEY_WIDTH", scan.key_width)
            .int("VALUE_WIDTH", scan.value_width())
            .int("DECAYS", scan.decays())
            .int("CHUNK", DeltaScan::CHUNK)
            .int("TILE_ROWS", TILE_ROWS)
            .int("PREPARED_WIDTH", scan.prepared.width / scan.heads());
        let (at, pages) = (self.shape.layout(), self.pages_of(None));
        let params = DeltaParams {
            q: self.address(q),
            k: self.address(k),
            v: self.address(v),
            decay: self.address(decay),
            beta: self.address(beta),
            states: self.addresses.states[scan.state],
            prepared: self.address(scan.prepared),
            out: self.address(scan.out),
            sequences: self.step(at.chunks),
            token_sequences: self.step(at.token_chunks),
            tiles: self.step(pages.tiles),
            work: self.step(pages.work),
            takes_prompts: takes_prompts.into(),
        };
        KernelLaunch::new(source, blocks, threads, params)
    }
}

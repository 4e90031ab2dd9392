//! Collectives on our own kernels; see `peers.cuh`.

use super::launch::{KernelLaunch, Launch, Run};
use super::region::{Feed, region_lanes};
use super::source::{Source, files};
use super::tactics::Tactic;
use super::{Lowering, THREADS};
use crate::core::Dtype;
use crate::cuda::driver::Address;
use crate::cuda::placement::PeerTurn;
use crate::graph::Matrix;
use crate::graph::ops::Region;
use crate::graph::passes::Quantize;

/// The most ranks that meet on our kernels.
pub(crate) const MOST_PEERS: usize = 16;
/// How long a kernel waits for the other ranks.
pub(crate) const PATIENCE_SECONDS: usize = 30;
/// The room for `Meetings`, before the slots.
const HEAD_BYTES: usize = 4096;
/// Blocks that wait for each other must all be resident, so they are few.
const MOST_BLOCKS: usize = 32;
const BLOCK_BYTES: usize = 4096;
const MOST_THREADS: usize = 512;

/// The memory that the ranks of a stage share, as one of them sees it.
#[derive(Clone, Default)]
pub(crate) struct PeerMemory {
    pub of_rank: Vec<Address>,
    pub own: usize,
    pub slot_bytes: usize,
    pub given_up: Address,
    /// Whether the ranks' kernels run side by side on one GPU.
    pub shares_gpu: bool,
}

impl PeerMemory {
    pub fn bytes(slot_bytes: usize) -> usize {
        HEAD_BYTES + 2 * slot_bytes.next_multiple_of(HEAD_BYTES)
    }

    pub fn slot(&self, slot: usize) -> Address {
        let offset = HEAD_BYTES + slot * self.slot_bytes.next_multiple_of(HEAD_BYTES);
        self.of_rank[self.own] + offset as u64
    }

    /// Adds up, or lays out, every rank's `count` elements from `first` on in `x`.
    pub fn exchange(
        &self,
        x: Run,
        [first, count]: [usize; 2],
        gathers: bool,
        out: Address,
    ) -> KernelLaunch {
        let source = Source::new("exchange", files!["peers.cuh", "exchange.cu"]);
        let dtype = match x.dtype {
            Dtype::F32 => 0,
            Dtype::Bf16 => 1,
            Dtype::F16 => 2,
        };
        let from = x.address + (first * x.dtype.size()) as u64;
        self.launch(
            source,
            x,
            THREADS,
            &[from, count as u64, gathers.into(), dtype, out],
        )
    }

    /// A meeting that moves nothing.
    pub fn meeting(&self) -> KernelLaunch {
        let nothing = Run {
            address: 0,
            len: 0,
            dtype: Dtype::F32,
        };
        self.exchange(nothing, [0, 0], false, 0)
    }

    /// The grid depends on `x` alone, which is the same size on every rank.
    fn launch(&self, source: Source, x: Run, threads: usize, arguments: &[u64]) -> KernelLaunch {
        let source = source
            .int("RANKS", self.of_rank.len())
            .int("MOST_BLOCKS", MOST_BLOCKS)
            .int("HEAD_BYTES", HEAD_BYTES)
            .int("PATIENCE_SECONDS", PATIENCE_SECONDS)
            .flag("SHARES_GPU", self.shares_gpu);
        let blocks = x.bytes().div_ceil(BLOCK_BYTES).clamp(1, MOST_BLOCKS);
        let mut launch = KernelLaunch::new(source, blocks, threads, arguments);
        let peers = [&self.of_rank[..], &[self.given_up, self.own as u64]].concat();
        launch.arguments.insert(0, peers);
        launch
    }
}

impl Lowering<'_> {
    pub(super) fn between_peers(&self, turn: &PeerTurn) -> Vec<Launch> {
        if self.tactic == Tactic::Nccl {
            return self.over_nccl(turn);
        }
        let PeerTurn {
            first,
            exchange,
            x,
            out,
            then,
            quantize,
            slot,
            is_in_place,
        } = *turn;
        let input = Run {
            address: self.addresses.peers.slot(slot),
            ..self.run(x)
        };
        let mut launches = Vec::new();
        if !is_in_place {
            let kernels = self.copy(x.flat(), input.address);
            launches.extend(kernels.into_iter().map(Launch::Kernel));
        }
        launches.push(match then {
            Some(region) => Launch::Kernel(self.reduce(first, input, out, region, quantize)),
            None => Launch::BetweenPeers(exchange.map(|_| input, |out| self.run(out))),
        });
        launches
    }

    /// The buffers stay in the slot, where an all-reduce may so be in place. No rank ends a collective
    /// before all have started it, so it stands for the meeting that frees the other slot.
    fn over_nccl(&self, turn: &PeerTurn) -> Vec<Launch> {
        let run = |matrix| self.run(matrix);
        let first = turn.first.map(|region| self.region(region));
        let then = match turn.quantize {
            Some(quantize) => Some(self.quantized(turn.then, quantize)),
            None => turn.then.map(|region| self.region(region)),
        };
        let [first, then] = [first, then].map(|kernel| kernel.map(Launch::Kernel));
        let exchange = Launch::Nccl(turn.exchange.map(run, run));
        first.into_iter().chain([exchange]).chain(then).collect()
    }

    fn reduce(
        &self,
        first: Option<&Region>,
        x: Run,
        sum: Matrix,
        region: &Region,
        quantize: Option<&Quantize>,
    ) -> KernelLaunch {
        let lanes = region_lanes(region);
        let threads = (region.width() / lanes)
            .next_power_of_two()
            .clamp(32, MOST_THREADS);
        let source = Source::new("reduce", files!["peers.cuh", "quantizer.cuh", "reduce.cu"]);
        let keeps_plain = quantize.is_some_and(|op| self.schedule.readers[op.x.buffer] > 1);
        let source = self
            .with_quantizer(source, region, quantize, keeps_plain)
            .line(self.describe("Region", region, lanes, Feed::Ranks(sum.buffer)))
            .line(self.describe_any("First", first, first.map_or(1, region_lanes), Feed::Memory));
        let mut launch = self
            .addresses
            .peers
            .launch(source, x, threads, &[region.rows() as u64]);
        let operands = [first, Some(region)].map(|region| self.operands(region));
        launch.arguments.splice(
            1..1,
            operands
                .into_iter()
                .chain(self.quantizer_arguments(quantize)),
        );
        launch
    }
}

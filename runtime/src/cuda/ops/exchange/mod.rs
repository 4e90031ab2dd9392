//! Collectives: through NCCL, or if they are small, one-shot on our own kernels; see `peers.cuh`.

use crate::core::mapping::CommGroup;
use crate::core::{Dtype, Result};
use crate::cuda::compile::{KernelLaunch, Params, Source, files, params};
use crate::cuda::lower::{
    Fusion, Group, HEAD_BYTES, Kind, Launch, Lower, Lowering, Matcher, PeerMemory, PeerSlot,
    Resource, THREADS, Tactic, TuningCandidate, fused,
};
use crate::cuda::ops::quantize::{PackedRows, QUANTIZER, quantizes};
use crate::cuda::ops::region::{InputFrom, Operands, region_lanes};
use crate::cuda::sys::{Address, Argument, DeviceSlice};
use crate::graph::Matrix;
use crate::graph::ops::{AllToAll, Exchange, Op, QuantizeInput, Region};

/// How long a kernel waits for the other ranks.
pub(crate) const PATIENCE_SECONDS: usize = 30;
/// Blocks that wait for each other must all be resident, so they are few.
const MOST_BLOCKS: usize = 32;
const BLOCK_BYTES: usize = 4096;
const MOST_THREADS: usize = 512;

params! {
    struct ExchangeParams {
        peers: PeerTable,
        x: *const void,
        count: i64,
        gathers: i32,
        dtype: i32,
        out: *mut void,
    }
}

params! {
    struct AllReduceParams {
        peers: PeerTable,
        first: Operands<First>,
        operands: Operands<Region>,
        quantized: PackedRows,
        static_scale: *const f32,
        rows: i64,
    }
}

/// As in `peers.cuh`.
struct PeerTable {
    of: Vec<Address>,
    given_up: Address,
    rank: usize,
}

impl From<PeerTable> for Argument {
    fn from(PeerTable { of, given_up, rank }: PeerTable) -> Self {
        Self::Struct([&of[..], &[given_up, rank as u64]].concat())
    }
}

/// A small collective on our own kernels, with what is fused into it.
struct OneShot<'a> {
    /// The MoE combine that gives `x`.
    first: Option<&'a Region>,
    exchange: Exchange,
    x: Matrix,
    out: Matrix,
    /// The only reader of an all-reduce.
    then: Option<&'a Region>,
    /// Of what that gives.
    quantize: Option<&'a QuantizeInput>,
    slot: PeerSlot,
}

pub(super) fn fuse<'a>(cx: &Matcher<'a>) -> Fusion<'a> {
    let (first, rest) = match cx.ops {
        [Op::Fused(region), rest @ ..] if region.only_combines() => (Some(region), rest),
        all => (None, all),
    };
    let [Op::Exchange(exchange), others @ ..] = rest else {
        return None;
    };
    let (exchange, x, out) = (*exchange, exchange.input()?, exchange.output()?);
    if exchange.comm_group() != Some(CommGroup::Tp) || cx.record.bytes(x) > cx.target.peer_bytes {
        return None;
    }
    let then = match (exchange, others) {
        (Exchange::AllReduce { .. }, [next @ Op::Fused(region), ..])
            if cx.has_one_reader(out) && next.reads().contains(&out.buffer) =>
        {
            Some(region)
        }
        _ => None,
    };
    let slot_of = |group: &Group| match group.kernels.resource() {
        Resource::PeerSlot(slot) => Some(slot.index),
        _ => None,
    };
    // Until the last one-shot collective, peers may have been reading the slot.
    let since = cx
        .groups
        .iter()
        .rev()
        .take_while(|group| slot_of(group).is_none());
    let mut since = since
        .flat_map(|group| group.ops)
        .chain(&cx.ops[..first.iter().len()]);
    let is_in_place = since.any(|op| op.writes().contains(&x.buffer))
        && cx.record.is_whole(x)
        && cx.has_one_reader(x);
    let feeds_rows = |first: &Region| {
        let reads_rows = |then: &Region| {
            let mut sums = then
                .inputs
                .iter()
                .filter(|input| input.buffer() == Some(out.buffer));
            sums.all(|sum| then.lies_in_rows(sum, out))
        };
        is_in_place && first.outputs[0].buffer() == Some(x.buffer) && then.is_some_and(reads_rows)
    };
    if !first.is_none_or(feeds_rows) {
        return None;
    }
    let quantize = then.and_then(|region| quantizes(region, &others[1..]));
    let slot = PeerSlot {
        index: cx
            .groups
            .iter()
            .rev()
            .find_map(slot_of)
            .map_or(0, |last| 1 - last),
        input: is_in_place.then_some(x),
        sum: then.map(|_| out.buffer),
    };
    let len = 1 + first.iter().len() + then.iter().len() + quantize.iter().len();
    fused(
        OneShot {
            first,
            exchange,
            x,
            out,
            then,
            quantize,
            slot,
        },
        len,
    )
}

impl Lower for Exchange {
    fn lower(&self, cx: &Lowering) -> Result<Vec<Launch>> {
        let run = |matrix| cx.slice(matrix);
        Ok(vec![Launch::Nccl(self.map(run, run))])
    }

    fn candidate(&self, _: &Lowering) -> Option<TuningCandidate> {
        None
    }

    fn resource(&self) -> Resource {
        Resource::None
    }
}

impl Lower for AllToAll {
    fn lower(&self, cx: &Lowering) -> Result<Vec<Launch>> {
        let [sends, receives] = [&self.sends, &self.receives]
            .map(|all| all.iter().map(|&rows| cx.slice(rows)).collect());
        Ok(vec![Launch::AllToAll(AllToAll { sends, receives })])
    }

    fn candidate(&self, _: &Lowering) -> Option<TuningCandidate> {
        None
    }

    fn resource(&self) -> Resource {
        Resource::None
    }
}

impl Lower for OneShot<'_> {
    fn lower(&self, cx: &Lowering) -> Result<Vec<Launch>> {
        if cx.tactic == Tactic::Nccl {
            return Ok(self.over_nccl(cx));
        }
        let input = DeviceSlice {
            address: cx.addresses.peers.slot(self.slot.index),
            ..cx.slice(self.x)
        };
        let mut launches = Vec::new();
        if self.slot.input.is_none() {
            launches.extend(
                cx.copy(self.x.flat(), input.address)
                    .into_iter()
                    .map(Launch::Kernel),
            );
        }
        launches.push(match self.then {
            Some(region) => Launch::Kernel(self.fused_all_reduce(cx, input, region)),
            None => Launch::BetweenPeers(self.exchange.map(|_| input, |out| cx.slice(out))),
        });
        Ok(launches)
    }

    fn candidate(&self, cx: &Lowering) -> Option<TuningCandidate> {
        // Nothing here depends on the rank's slices, since all the group's ranks must find one key.
        let operation = match self.exchange {
            Exchange::AllGather { .. } => "all-gather",
            Exchange::ReduceScatter { .. } => "reduce-scatter",
            _ => "all-reduce",
        };
        let (dtype, ranks) = (cx.record.dtype(self.x), cx.addresses.peers.of_rank.len());
        let shape = format!("{} {dtype} among {ranks}", self.x.elements());
        cx.target.has_nccl.then(|| TuningCandidate {
            kind: Kind::Collective,
            ..TuningCandidate::new(operation, shape, [Tactic::Nccl])
        })
    }

    fn resource(&self) -> Resource {
        Resource::PeerSlot(self.slot)
    }
}

impl OneShot<'_> {
    /// The buffers stay in the slot, where an all-reduce may so be in place. No rank ends a collective
    /// before all have started it, so it stands for the barrier that frees the other slot.
    fn over_nccl(&self, cx: &Lowering) -> Vec<Launch> {
        let run = |matrix| cx.slice(matrix);
        let first = self.first.map(|region| cx.region(region));
        let then = match self.quantize {
            Some(quantize) => Some(cx.quantized(self.then, quantize)),
            None => self.then.map(|region| cx.region(region)),
        };
        let [first, then] = [first, then].map(|kernel| kernel.map(Launch::Kernel));
        let exchange = Launch::Nccl(self.exchange.map(run, run));
        first.into_iter().chain([exchange]).chain(then).collect()
    }

    fn fused_all_reduce(&self, cx: &Lowering, x: DeviceSlice, region: &Region) -> KernelLaunch {
        let Self {
            first, quantize, ..
        } = *self;
        let lanes = region_lanes(region);
        let threads = (region.width() / lanes)
            .next_power_of_two()
            .clamp(32, MOST_THREADS);
        let source = Source::new(
            "fused_all_reduce",
            files!["peers.cuh", QUANTIZER, "fused_all_reduce.cu"],
        );
        let keeps_plain = quantize.is_some_and(|op| cx.schedule.readers[op.x.buffer] > 1);
        let source = cx.with_quantizer(source, region, quantize, keeps_plain);
        let source = cx.with_region(
            source,
            "Region",
            Some(region),
            lanes,
            InputFrom::Peers(self.out.buffer),
        );
        let source = cx.with_region(
            source,
            "First",
            first,
            first.map_or(1, region_lanes),
            InputFrom::Memory,
        );
        let params = AllReduceParams {
            peers: cx.addresses.peers.table(),
            first: cx.operands(first),
            operands: cx.operands(Some(region)),
            quantized: quantize
                .map(|op| cx.quantizer_output(op))
                .unwrap_or_default(),
            static_scale: quantize.and_then(|op| cx.static_scale(op)).unwrap_or(0),
            rows: region.rows() as i64,
        };
        cx.addresses.peers.launch(source, x, threads, params)
    }
}

impl PeerMemory {
    /// Adds up, or lays out, every rank's `count` elements from `first` on in `x`.
    pub fn exchange(
        &self,
        x: DeviceSlice,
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
            ExchangeParams {
                peers: self.table(),
                x: from,
                count: count as i64,
                gathers: gathers.into(),
                dtype,
                out,
            },
        )
    }

    /// A meeting that moves nothing.
    pub fn barrier(&self) -> KernelLaunch {
        let nothing = DeviceSlice {
            address: 0,
            len: 0,
            dtype: Dtype::F32,
        };
        self.exchange(nothing, [0, 0], false, 0)
    }

    /// The grid depends on `x` alone, which is the same size on every rank.
    fn launch(
        &self,
        source: Source,
        x: DeviceSlice,
        threads: usize,
        params: impl Params,
    ) -> KernelLaunch {
        let source = source
            .int("RANKS", self.of_rank.len())
            .int("MOST_BLOCKS", MOST_BLOCKS)
            .int("HEAD_BYTES", HEAD_BYTES)
            .int("PATIENCE_SECONDS", PATIENCE_SECONDS)
            .flag("SHARES_GPU", self.shares_gpu);
        let blocks = x.bytes().div_ceil(BLOCK_BYTES).clamp(1, MOST_BLOCKS);
        KernelLaunch::new(source, blocks, threads, params)
    }

    fn table(&self) -> PeerTable {
        PeerTable {
            of: self.of_rank.clone(),
            given_up: self.given_up,
            rank: self.own,
        }
    }
}

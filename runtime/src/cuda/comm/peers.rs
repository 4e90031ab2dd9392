//! The transport between GPUs that can read each other's memory; see `ops/exchange/peers.cuh`.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::thread;
use std::time::{Duration, Instant};

use crate::core::mapping::{CommGroup, Rank};
use crate::core::{Dtype, Error, Result};
use crate::cuda::compile::cubins;
use crate::cuda::lower::PeerMemory;
use crate::cuda::ops::exchange::PATIENCE_SECONDS;
use crate::cuda::sys::{DeviceSlice, Function, Gpu, Mapped, Memory, Pinned, Simulated};
use crate::exec::{Channel, Collectives};

const TEST_DEADLINE: Duration = Duration::from_secs(3);

pub(crate) struct Peers {
    pub memory: PeerMemory,
    gpu: Arc<Gpu>,
    exchange: Function,
    given_up: Pinned,
    _mapped: Vec<Mapped>,
    _own: Memory,
}

impl Peers {
    /// Shares memory among a group's ranks, all on one machine. Either all succeed or none does,
    /// and the inner error says why. Between processes, the memory must also pass a test.
    pub fn open(
        gpu: &Arc<Gpu>,
        rank: &Rank,
        channel: &Channel,
        slot_bytes: usize,
        in_one_process: bool,
    ) -> Result<Result<Self, String>> {
        let own = Memory::zeroed(gpu, PeerMemory::bytes(slot_bytes))?;
        gpu.synchronize()?;
        let mut mapped = Vec::new();
        let of_rank = if in_one_process {
            channel.gather(rank.group_ranks(), &own.address)?
        } else {
            let handle = own.export().map_err(|error| error.to_string());
            let mut open = |(tp_rank, handle): (usize, Result<Vec<u8>, String>)| {
                if tp_rank == rank.tp_rank {
                    return Ok(own.address);
                }
                mapped.push(Mapped::open(gpu, &handle?).map_err(|error| error.to_string())?);
                Ok(mapped[mapped.len() - 1].address)
            };
            let handles = channel
                .gather(rank.group_ranks(), &handle)?
                .into_iter()
                .enumerate();
            let opened: Result<Vec<_>, String> = handles.map(&mut open).collect();
            let mut outcomes = channel.gather(rank.group_ranks(), &opened)?;
            let worst = outcomes
                .iter()
                .position(Result::is_err)
                .unwrap_or(rank.tp_rank);
            match outcomes.swap_remove(worst) {
                Ok(addresses) => addresses,
                Err(cause) => return Ok(Err(cause)),
            }
        };
        let given_up = Pinned::zeroed(gpu, size_of::<u32>())?;
        let memory = PeerMemory {
            of_rank,
            own: rank.tp_rank,
            slot_bytes,
            given_up: given_up.address(),
            shares_gpu: in_one_process,
        };
        let source = memory.barrier().source;
        let cubin = cubins::cubin(&source, gpu.card.target.sm)?;
        let peers = Self {
            memory,
            gpu: gpu.clone(),
            exchange: Function::load(gpu, &cubin, source.name)?,
            given_up,
            _mapped: mapped,
            _own: own,
        };
        if in_one_process {
            return Ok(Ok(peers));
        }
        let fault = peers.test(|| channel.gather(rank.group_ranks(), &()).map(drop))?;
        let faults = channel.gather(rank.group_ranks(), &fault)?;
        Ok(faults.into_iter().flatten().next().map_or(Ok(peers), Err))
    }

    /// Sums known values over the ranks, and gives what went wrong. A driver can map memory that the
    /// bus then fails to carry. Each slot is used twice, so that stale values show too.
    fn test(&self, meet: impl FnOnce() -> Result<()>) -> Result<Option<String>> {
        const ROUNDS: usize = 4;
        let PeerMemory {
            own, slot_bytes, ..
        } = self.memory;
        let (ranks, len) = (self.memory.of_rank.len(), slot_bytes / size_of::<f32>());
        // Whole numbers, whose sums are exact.
        let term = |rank: usize, at: usize| ((rank + 1) * (at % 8191 + 1)) as f32;
        let mut terms = Pinned::zeroed(&self.gpu, ROUNDS * len * size_of::<f32>())?;
        (0..)
            .zip(terms.as_mut())
            .for_each(|(at, value)| *value = term(own, at));
        let sums = Memory::zeroed(&self.gpu, ROUNDS * len * size_of::<f32>())?;
        let simulates = |fault: Simulated| own == 1 && fault.is_on();
        if simulates(Simulated::CorruptPeer) {
            terms.as_mut()[ROUNDS * len - 1] = 0f32;
        }

        meet()?;
        let started = Instant::now();
        for round in (0..ROUNDS).filter(|_| !simulates(Simulated::SilentPeer)) {
            let run = |address| DeviceSlice {
                address,
                len,
                dtype: Dtype::F32,
            };
            let x = run(self.memory.slot(round % 2));
            terms.start_upload(round * x.bytes()..(round + 1) * x.bytes(), x.address)?;
            self.all_reduce(x, run(sums.address + (round * x.bytes()) as u64))?;
        }
        while !self.gpu.is_idle()? {
            if started.elapsed() > TEST_DEADLINE {
                self.abort();
                self.gpu.synchronize()?;
                return Ok(Some(format!(
                    "a test of peer access did not end within {TEST_DEADLINE:?}"
                )));
            }
            thread::yield_now();
        }
        let mut found = vec![0f32; ROUNDS * len];
        self.gpu.download(sums.address, &mut found)?;
        let is_right = (0..)
            .zip(found)
            .all(|(at, sum)| sum == (0..ranks).map(|rank| term(rank, at)).sum::<f32>());
        Ok((!is_right).then(|| "a test of peer access gave wrong sums".into()))
    }

    /// Whether a kernel has stopped waiting, which spoils its result.
    pub fn check(&self) -> Result<()> {
        if self.given_up.flag().load(Ordering::Relaxed) != 0 {
            return Err(Error::Device(format!(
                "a peer GPU did not come to a collective within {PATIENCE_SECONDS}s; \
                 `--all-reduce nccl` does without peer access"
            )));
        }
        Ok(())
    }

    pub fn abort(&self) {
        self.given_up.flag().store(1, Ordering::Relaxed);
    }

    fn launch(
        &self,
        x: DeviceSlice,
        elements: [usize; 2],
        gathers: bool,
        out: DeviceSlice,
    ) -> Result<()> {
        let launch = self.memory.exchange(x, elements, gathers, out.address);
        launch.start(&self.exchange, self.gpu.stream, false)
    }
}

/// It serves the tp ranks of one group only. Each input must lie in the slot whose turn it is.
impl Collectives<DeviceSlice, DeviceSlice> for Peers {
    fn all_reduce(&self, x: DeviceSlice, out: DeviceSlice) -> Result<()> {
        self.launch(x, [0, x.len], false, out)
    }

    fn all_gather(&self, _: CommGroup, x: DeviceSlice, out: DeviceSlice) -> Result<()> {
        self.launch(x, [0, x.len], true, out)
    }

    fn reduce_scatter(&self, _: CommGroup, x: DeviceSlice, out: DeviceSlice) -> Result<()> {
        self.launch(x, [self.memory.own * out.len, out.len], false, out)
    }

    fn send(&self, _: DeviceSlice) -> Result<()> {
        Err(within_a_stage())
    }

    fn receive(&self, _: DeviceSlice) -> Result<()> {
        Err(within_a_stage())
    }
}

fn within_a_stage() -> Error {
    Error::Device("peers share memory only within a group".into())
}

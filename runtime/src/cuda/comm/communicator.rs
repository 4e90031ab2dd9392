//! How one rank's GPU is joined to the others', and how it waits for them without hanging.

use std::convert::identity;
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use serde::{Deserialize, Serialize};

use super::peers::Peers;
use crate::core::mapping::Rank;
use crate::core::{AllReduce, Error, Options, Result};
use crate::cuda::lower::PeerMemory;
use crate::cuda::state::Needs;
use crate::cuda::sys::nccl;
use crate::cuda::sys::{DeviceSlice, Gpu, MOST_PEERS, Nccl, Simulated, nvml, one_shot_bytes};
use crate::exec::{CacheCapacity, CapacityBounds, Channel, Collectives};
use crate::graph::Record;
use crate::graph::ops::{AllToAll, Exchange, Op};

/// The longest that a step may take, waiting for other stages included.
const STEP_DEADLINE: Duration = Duration::from_secs(120);
/// How long a wait leaves NCCL's own threads to report an error before it asks them.
const CHECK_EVERY: Duration = Duration::from_millis(50);

/// Where a rank runs.
#[derive(PartialEq, Serialize, Deserialize)]
struct Seat {
    machine: String,
    gpu: [u8; 16],
}

pub(crate) struct Communicator {
    pub gpu: Arc<Gpu>,
    pub rank: Rank,
    pub channel: Channel,
    seats: Vec<Seat>,
    peers: Option<Peers>,
    nccl: Option<Nccl>,
}

impl Communicator {
    /// Returns once every rank has called it. `largest` is the record of the largest step.
    pub fn open(
        gpu: &Arc<Gpu>,
        rank: &Rank,
        channel: Channel,
        options: &Options,
        largest: &Record,
    ) -> Result<Self> {
        let seat = Seat {
            machine: machine(),
            gpu: gpu.card.uuid,
        };
        let mut comm = Self {
            gpu: gpu.clone(),
            rank: rank.clone(),
            seats: channel.gather(channel.world(), &seat)?,
            channel,
            peers: None,
            nccl: None,
        };
        if options.all_reduce != AllReduce::Streams {
            comm.join_nccl(!options.devices.is_empty())?;
            comm.warm_up(largest)?;
        }
        comm.peers = comm.open_peers(options.all_reduce, largest)?;
        Ok(comm)
    }

    fn join_nccl(&mut self, may_share: bool) -> Result<()> {
        let (seats, index) = (&self.seats, self.rank.index());
        let first_sharer = |rank: usize| seats[..rank].iter().position(|seat| *seat == seats[rank]);
        if let Some(other) = first_sharer(index) {
            if !may_share {
                return Err(Error::Request(format!(
                    "it has the same GPU as rank {other}; name each rank's with `--devices` if that is meant"
                )));
            }
            // NCCL takes one rank for each GPU, so this one poses as another machine.
            nccl::suggest(
                "NCCL_HOSTID",
                &format!("{} rank {index}", seats[index].machine),
            );
        }
        let is_one_machine = seats.iter().all(|seat| seat.machine == seats[0].machine);
        if is_one_machine {
            nccl::suggest("NCCL_SOCKET_IFNAME", "lo");
        }
        if is_one_machine
            && self
                .channel
                .world()
                .any(|rank| first_sharer(rank).is_some())
        {
            nccl::suggest("NCCL_IB_DISABLE", "1");
        }
        // Registered buffers must lie at the same offset on every rank, and uneven ones do not.
        nccl::suggest("NCCL_GRAPH_REGISTER", "0");
        self.nccl = Some(Nccl::join(&self.gpu, &self.rank, &self.channel)?);
        Ok(())
    }

    fn open_peers(&self, choice: AllReduce, largest: &Record) -> Result<Option<Peers>> {
        let seats = &self.seats[self.rank.group_ranks()];
        let are_distinct =
            (0..seats.len()).all(|tp_rank| !seats[..tp_rank].contains(&seats[tp_rank]));
        let slot_bytes = match choice {
            _ if seats.len() == 1 => return Ok(None),
            AllReduce::Nccl => return Ok(None),
            // Processes take turns at a shared GPU, so there a kernel that spins only wastes its turn.
            AllReduce::Auto if !are_distinct && !Simulated::Peers.is_on() => return Ok(None),
            AllReduce::Auto | AllReduce::Peer => one_shot_bytes(seats.len()),
            AllReduce::Streams => largest_input(largest),
        };
        let peers = if seats.len() > MOST_PEERS {
            Err(format!("there are more than {MOST_PEERS}"))
        } else if seats.iter().any(|seat| seat.machine != seats[0].machine) {
            Err("they are on several machines".into())
        } else if choice == AllReduce::Auto
            && let Some(cause) = self.doubt_about_peers(seats)?
        {
            Err(cause)
        } else {
            Peers::open(
                &self.gpu,
                &self.rank,
                &self.channel,
                slot_bytes,
                choice == AllReduce::Streams,
            )?
        };
        match peers {
            Ok(peers) => Ok(Some(peers)),
            Err(cause) if choice == AllReduce::Auto => {
                tracing::info!(cause, "small collectives go through NCCL");
                Ok(None)
            }
            Err(cause) => Err(Error::Device(format!(
                "the group's ranks cannot share memory: {cause}"
            ))),
        }
    }

    /// What any rank of the group has against peer access. By now NCCL has put the settings of its
    /// files into the environment.
    fn doubt_about_peers(&self, seats: &[Seat]) -> Result<Option<String>> {
        let own = self.gpu.card.uuid;
        let others = Vec::from_iter(seats.iter().map(|seat| seat.gpu).filter(|&gpu| gpu != own));
        let has_nvlink = || nvml::has_nvlink(own, &others) == Some(true);
        let doubt = doubt(seats.len(), |name| env::var(name).ok(), has_nvlink);
        let doubts = self
            .channel
            .gather(self.rank.group_ranks(), &doubt.map(str::to_owned))?;
        Ok(doubts.into_iter().flatten().next())
    }

    pub fn peer_memory(&self) -> PeerMemory {
        self.peers
            .as_ref()
            .map(|peers| peers.memory.clone())
            .unwrap_or_default()
    }

    /// The cache capacity that every rank has room for, with those that share a GPU counted together.
    pub fn agree_on_capacity(&self, own: Needs, bounds: CapacityBounds) -> Result<CacheCapacity> {
        // Nobody allocates between these two rounds.
        let all = self.channel.gather(self.channel.world(), &own)?;
        let on_this_gpu = all
            .into_iter()
            .zip(&self.seats)
            .filter(|(_, seat)| **seat == self.seats[self.rank.index()]);
        let together = on_this_gpu
            .map(|(needs, _)| needs)
            .fold(Needs::default(), Needs::and);
        let capacity = together.capacity_that_fits(&self.gpu, bounds)?;
        Ok(self
            .channel
            .gather(self.channel.world(), &capacity)?
            .into_iter()
            .fold(capacity, CacheCapacity::common))
    }

    /// Waits for the stage's other ranks, so that no kernel spins while one of them compiles.
    pub fn meet(&self) -> Result<()> {
        self.channel.gather(self.rank.stage_ranks(), &()).map(drop)
    }

    pub fn meet_group(&self) -> Result<()> {
        self.channel.gather(self.rank.group_ranks(), &()).map(drop)
    }

    /// Whether another rank runs on this GPU.
    pub fn shares_gpu(&self) -> bool {
        let own = &self.seats[self.rank.index()];
        self.seats.iter().filter(|&seat| seat == own).count() > 1
    }

    pub fn has_nccl(&self) -> bool {
        self.nccl.is_some()
    }

    pub fn over_nccl(&self, exchange: Exchange<DeviceSlice>) -> Result<()> {
        self.nccl()?.exchange(exchange, identity, identity)
    }

    pub fn all_to_all(&self, all: &AllToAll<DeviceSlice>) -> Result<()> {
        self.nccl()?.all_to_all(all)
    }

    fn nccl(&self) -> Result<&Nccl> {
        (self.nccl.as_ref()).ok_or_else(|| Error::Device("ranks on streams have no NCCL".into()))
    }

    pub fn between_peers(&self, exchange: Exchange<DeviceSlice>) -> Result<()> {
        let peers = self
            .peers
            .as_ref()
            .expect("without peers, no collective is one-shot");
        peers.exchange(exchange, identity, identity)
    }

    /// Waits for the stream. If that fails, kernels that wait for other ranks give up.
    pub fn wait(&self) -> Result<()> {
        self.watch().inspect_err(|_| self.abort())
    }

    fn watch(&self) -> Result<()> {
        let (started, mut next_check) = (Instant::now(), CHECK_EVERY);
        while !self.gpu.is_idle()? {
            self.channel.check()?;
            if started.elapsed() > next_check {
                if next_check > STEP_DEADLINE {
                    return Err(Error::Device(format!(
                        "a step did not end within {STEP_DEADLINE:?}"
                    )));
                }
                self.nccl.iter().try_for_each(Nccl::check)?;
                next_check += CHECK_EVERY;
            }
            thread::yield_now();
        }
        self.nccl.iter().try_for_each(Nccl::check)?;
        self.peers.iter().try_for_each(Peers::check)
    }

    pub fn abort(&self) {
        self.nccl.iter().for_each(Nccl::abort);
        self.peers.iter().for_each(Peers::abort);
    }
}

impl Drop for Communicator {
    /// An orderly end would wait for the ranks that have failed.
    fn drop(&mut self) {
        if self.channel.check().is_err() {
            self.abort();
        }
    }
}

/// Why so many ranks should leave their small collectives to NCCL, whatever a test would show.
fn doubt(
    ranks: usize,
    variable: impl Fn(&str) -> Option<String>,
    has_nvlink: impl FnOnce() -> bool,
) -> Option<&'static str> {
    let setting = |name| {
        variable(name)
            .map(|value| value.trim().to_ascii_uppercase())
            .filter(|it| !it.is_empty())
    };
    let level = setting("NCCL_P2P_LEVEL");
    match level.as_deref() {
        _ if setting("NCCL_P2P_DISABLE").is_some_and(|value| value != "0") => {
            Some("NCCL_P2P_DISABLE is set")
        }
        Some("LOC" | "0") => Some("NCCL_P2P_LEVEL forbids peer access"),
        None | Some("SYS") if ranks == 2 => None,
        // Over PCIe, each rank reading all the others is slower than a ring.
        _ => (!has_nvlink()).then_some("the GPUs are not all joined by NVLink"),
    }
}

fn largest_input(record: &Record) -> usize {
    let bytes = |op: &Op| match op {
        Op::Exchange(exchange) => exchange
            .input()
            .map(|x| x.elements() * record.dtype(x).size()),
        _ => None,
    };
    record.ops.iter().filter_map(bytes).max().unwrap_or(0)
}

/// Machines may share a name, and containers a boot.
fn machine() -> String {
    let read = |name| fs::read_to_string(format!("/proc/sys/kernel/{name}")).unwrap_or_default();
    ["hostname", "random/boot_id"]
        .map(|name| read(name).trim().to_owned())
        .join(" ")
}

#[cfg(test)]
mod tests {
    #[test]
    fn peer_access_follows_nccls_settings_and_needs_nvlink_beyond_two_ranks() {
        for (ranks, setting, has_nvlink, is_tried) in [
            (2, "=", false, true),
            (3, "=", false, false),
            (8, "=", true, true),
            (2, "NCCL_P2P_DISABLE=1", true, false),
            (2, "NCCL_P2P_DISABLE=0", false, true),
            (2, "NCCL_P2P_LEVEL=loc", true, false),
            (2, "NCCL_P2P_LEVEL=NVL", false, false),
            (2, "NCCL_P2P_LEVEL=NVL", true, true),
            (2, "NCCL_P2P_LEVEL=SYS", false, true),
        ] {
            let (name, value) = setting.split_once('=').unwrap();
            let variable = |asked: &str| (asked == name).then(|| value.to_owned());
            let doubt = super::doubt(ranks, variable, || has_nvlink);
            assert_eq!(doubt.is_none(), is_tried, "{ranks} {setting} {has_nvlink}");
        }
    }
}

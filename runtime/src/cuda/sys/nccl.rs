//! Collectives through NCCL, inside CUDA graphs too.
//!
//! The types are cudarc's. Its loader does not look for `libnccl.so.2`, the only name that NCCL has
//! outside development packages, so the functions are found here.
#![allow(unsafe_code)]

use std::cell::OnceCell;
use std::ffi::{CStr, c_char, c_int, c_void};
use std::sync::{Arc, OnceLock};
use std::thread::{self, JoinHandle};
use std::{env, ptr};

use cudarc::nccl::sys::{
    cudaStream_t as Stream, ncclComm_t as Comm, ncclDataType_t as Type, ncclRedOp_t as Reduction,
    ncclUniqueId as Id,
};
use libloading::Library;

use super::driver::{Address, Gpu, missing_library};
use super::memory::DeviceSlice;
use super::releases::{Release, of_number};
use super::symbols::functions;
use crate::core::mapping::{CommGroup, Rank};
use crate::core::{Dtype, Error, Result};
use crate::exec::{Channel, Collectives};
use crate::graph::ops::AllToAll;

/// Newer releases have more results than an enum could list.
type Status = c_int;
const SUCCESS: Status = 0;

functions! {
    version = "ncclGetVersion" (*mut c_int) -> Status;
    meaning = "ncclGetErrorString" (Status) -> *const c_char;
    last_error = "ncclGetLastError" (Comm) -> *const c_char;
    async_error = "ncclCommGetAsyncError" (Comm, *mut Status) -> Status;
    new_id = "ncclGetUniqueId" (*mut Id) -> Status;
    join = "ncclCommInitRank" (*mut Comm, c_int, Id, c_int) -> Status;
    split = "ncclCommSplit" (Comm, c_int, c_int, *mut Comm, *mut c_void) -> Status;
    destroy = "ncclCommDestroy" (Comm) -> Status;
    abort = "ncclCommAbort" (Comm) -> Status;
    all_reduce = "ncclAllReduce" (Address, Address, usize, Type, Reduction, Comm, Stream) -> Status;
    reduce_scatter = "ncclReduceScatter" (Address, Address, usize, Type, Reduction, Comm, Stream) -> Status;
    all_gather = "ncclAllGather" (Address, Address, usize, Type, Comm, Stream) -> Status;
    start_group = "ncclGroupStart" () -> Status;
    end_group = "ncclGroupEnd" () -> Status;
    send = "ncclSend" (Address, usize, Type, c_int, Comm, Stream) -> Status;
    receive = "ncclRecv" (Address, usize, Type, c_int, Comm, Stream) -> Status;
}

impl Api {
    fn get() -> Result<&'static Self> {
        static API: OnceLock<Option<Result<Api, libloading::Error>>> = OnceLock::new();
        // SAFETY: this only loads NVIDIA's library.
        let open = |name| unsafe { Library::new(name) }.ok();
        match API.get_or_init(|| {
            open("libnccl.so.2")
                .or_else(|| open("libnccl.so"))
                .map(Self::find)
        }) {
            Some(Ok(api)) => Ok(api),
            Some(Err(error)) => Err(Error::Device(format!(
                "NCCL 2.18 or later is needed: {error}"
            ))),
            None => Err(missing_library(
                "libnccl.so.2",
                "NCCL, or pip's nvidia-nccl-cu12 or -cu13",
            )),
        }
    }

    fn check(&self, status: Status) -> Result<()> {
        if status == SUCCESS {
            return Ok(());
        }
        // SAFETY: both return C strings that NCCL keeps, and the second ignores its argument.
        let [meaning, detail] = unsafe {
            [(self.meaning)(status), (self.last_error)(ptr::null_mut())]
                .map(|text| CStr::from_ptr(text).to_string_lossy())
        };
        Err(Error::Device(
            format!("NCCL failed: {meaning}. {detail}")
                .trim_end()
                .into(),
        ))
    }
}

/// The library's version, as major and minor.
pub(crate) fn version() -> Result<Release> {
    let (api, mut version) = (Api::get()?, 0);
    // SAFETY: the pointer is to a live integer.
    api.check(unsafe { (api.version)(&mut version) })?;
    Ok(of_number(version as usize))
}

/// Sets one of NCCL's options, which it takes only from the environment, unless the user has.
pub(crate) fn suggest(name: &str, value: &str) {
    if env::var_os(name).is_none() {
        // SAFETY: NCCL has not started, and the ranks' other threads only wait for messages. A
        // program whose own threads call C's `getenv` can set these variables itself.
        unsafe { env::set_var(name, value) };
    }
}

pub(crate) struct Nccl {
    api: &'static Api,
    gpu: Arc<Gpu>,
    rank: Rank,
    channel: Channel,
    /// That of all ranks, then that of each kind of group that needs its own.
    comms: Vec<Comm>,
    /// Which of those serves each kind of [`CommGroup`].
    places: [usize; 2],
    /// Set once the communicators are being aborted.
    aborts: OnceCell<Vec<JoinHandle<Status>>>,
}

// SAFETY: a communicator may be used from any thread, one at a time.
unsafe impl Send for Nccl {}

impl Nccl {
    /// Returns once every rank has called it.
    pub fn join(gpu: &Arc<Gpu>, rank: &Rank, channel: &Channel) -> Result<Self> {
        let api = Api::get()?;
        let mut id = Id { internal: [0; _] };
        if rank.index() == 0 {
            // SAFETY: the id is ours to fill.
            api.check(unsafe { (api.new_id)(&mut id) })?;
            channel.send(channel.world(), &id.internal[..].to_vec())?;
        }
        let damaged = |_| Error::Device("rank 0 sent a damaged NCCL id".into());
        id.internal = channel
            .receive::<Vec<c_char>>(0)?
            .try_into()
            .map_err(damaged)?;

        let mut nccl = Self {
            api,
            gpu: gpu.clone(),
            rank: rank.clone(),
            channel: channel.clone(),
            comms: Vec::new(),
            places: [0; 2],
            aborts: OnceCell::new(),
        };
        let [world, index] = [channel.world().len(), rank.index()].map(|n| n as c_int);
        let mut comm = ptr::null_mut();
        // SAFETY: the context is bound, and the pointer is to a live handle.
        nccl.call(|| unsafe { (api.join)(&mut comm, world, id, index) })?;
        nccl.comms.push(comm);
        for comm_group in [CommGroup::Tp, CommGroup::Dp] {
            let partners = Vec::from_iter(rank.partners(comm_group));
            if (2..channel.world().len()).contains(&partners.len()) {
                let colour = partners[0] as c_int;
                // SAFETY: as above; a null config inherits the parent's.
                nccl.call(|| unsafe {
                    (api.split)(nccl.all(), colour, index, &mut comm, ptr::null_mut())
                })?;
                nccl.places[comm_group as usize] = nccl.comms.len();
                nccl.comms.push(comm);
            }
        }
        Ok(nccl)
    }

    /// Runs of any lengths, to and from this tp rank of each group.
    pub fn all_to_all(&self, AllToAll { sends, receives }: &AllToAll<DeviceSlice>) -> Result<()> {
        let (api, comm, stream) = (self.api, self.comm_group(CommGroup::Dp), self.stream());
        // SAFETY: it takes no arguments.
        self.call(|| unsafe { (api.start_group)() })?;
        let queued = (0..)
            .zip(sends.iter().zip(receives))
            .try_for_each(|(peer, (&x, &out))| {
                // SAFETY: the run is allocated, and as long as its receiver expects.
                self.call(|| unsafe {
                    (api.send)(x.address, x.len, type_of(x), peer, comm, stream)
                })?;
                // SAFETY: as above.
                self.call(|| unsafe {
                    (api.receive)(out.address, out.len, type_of(out), peer, comm, stream)
                })
            });
        // SAFETY: it takes no arguments.
        queued.and(self.call(|| unsafe { (api.end_group)() }))
    }

    /// Any error that has arisen in the background.
    pub fn check(&self) -> Result<()> {
        self.comms.iter().try_for_each(|&comm| {
            let mut status = SUCCESS;
            // SAFETY: `call` has checked that the communicator is alive.
            self.call(|| unsafe { (self.api.async_error)(comm, &mut status) })?;
            self.call(|| status)
        })
    }

    /// Makes NCCL's kernels give up. Each abort then waits until the graphs that use its
    /// communicator are gone, so it gets a thread.
    pub fn abort(&self) {
        let abort = |&comm: &Comm| {
            let (abort, comm) = (self.api.abort, comm as usize);
            // SAFETY: the communicator is alive, and from now on nothing else uses it.
            thread::Builder::new()
                .spawn(move || unsafe { abort(comm as Comm) })
                .ok()
        };
        self.aborts
            .get_or_init(|| self.comms.iter().filter_map(abort).collect());
    }

    fn call(&self, function: impl FnOnce() -> Status) -> Result<()> {
        if self.aborts.get().is_some() {
            return Err(Error::Device("NCCL was stopped after a failure".into()));
        }
        // NCCL may notice that a rank has died before the control channel does, and cannot say which.
        self.api
            .check(function())
            .inspect_err(|_| self.channel.wait_for_first_cause())
    }

    fn all(&self) -> Comm {
        self.comms[0]
    }

    fn comm_group(&self, comm_group: CommGroup) -> Comm {
        self.comms[self.places[comm_group as usize]]
    }

    fn stream(&self) -> Stream {
        self.gpu.stream.cast()
    }
}

impl Collectives<DeviceSlice, DeviceSlice> for Nccl {
    fn all_reduce(&self, x: DeviceSlice, out: DeviceSlice) -> Result<()> {
        // SAFETY: the runs are allocated, with the lengths that the exchange needs.
        self.call(|| unsafe {
            (self.api.all_reduce)(
                x.address,
                out.address,
                x.len,
                type_of(x),
                Reduction::ncclSum,
                self.comm_group(CommGroup::Tp),
                self.stream(),
            )
        })
    }

    fn all_gather(&self, comm_group: CommGroup, x: DeviceSlice, out: DeviceSlice) -> Result<()> {
        // SAFETY: as above.
        self.call(|| unsafe {
            (self.api.all_gather)(
                x.address,
                out.address,
                x.len,
                type_of(x),
                self.comm_group(comm_group),
                self.stream(),
            )
        })
    }

    fn reduce_scatter(
        &self,
        comm_group: CommGroup,
        x: DeviceSlice,
        out: DeviceSlice,
    ) -> Result<()> {
        // SAFETY: as above.
        self.call(|| unsafe {
            (self.api.reduce_scatter)(
                x.address,
                out.address,
                out.len,
                type_of(x),
                Reduction::ncclSum,
                self.comm_group(comm_group),
                self.stream(),
            )
        })
    }

    fn send(&self, x: DeviceSlice) -> Result<()> {
        let next = (self.rank.index() + self.rank.mapping.stage_size()) as c_int;
        // SAFETY: as above.
        self.call(|| unsafe {
            (self.api.send)(
                x.address,
                x.len,
                type_of(x),
                next,
                self.all(),
                self.stream(),
            )
        })
    }

    fn receive(&self, out: DeviceSlice) -> Result<()> {
        let previous = (self.rank.index() - self.rank.mapping.stage_size()) as c_int;
        // SAFETY: as above.
        self.call(|| unsafe {
            (self.api.receive)(
                out.address,
                out.len,
                type_of(out),
                previous,
                self.all(),
                self.stream(),
            )
        })
    }
}

impl Drop for Nccl {
    fn drop(&mut self) {
        match self.aborts.take() {
            // They use the context, which may be released next.
            Some(aborts) => aborts.into_iter().for_each(|abort| drop(abort.join())),
            None => self.comms.iter().rev().for_each(|&comm| {
                // SAFETY: the communicator is ours, and the graphs that used it are gone.
                unsafe { (self.api.destroy)(comm) };
            }),
        }
    }
}

fn type_of(run: DeviceSlice) -> Type {
    match run.dtype {
        Dtype::F32 => Type::ncclFloat32,
        Dtype::Bf16 => Type::ncclBfloat16,
        Dtype::F16 => Type::ncclFloat16,
    }
}

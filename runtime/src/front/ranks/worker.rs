//! The life of a rank: load, then run each step that the engine posts.

use std::io::{self, Write};
use std::panic::{self, AssertUnwindSafe};
use std::sync::{Arc, Once};
use std::thread::{self, JoinHandle};
use std::time::Duration;
use std::{env, process};

use super::identity::Identity;
use super::join::{self, Patience};
use super::key::{KEY, Key};
use super::launcher::{ADDRESS, CHILD, Launcher};
use crate::checkpoint::Checkpoint;
use crate::core::{Device, Error, Options, Result};
use crate::exec::{Backend, Channel, Connection, Inbox, Job, Route, Router, Step, wait_briefly};
use crate::graph::{Architecture, Program};

const POLL: Duration = Duration::from_millis(20);

static SERVES: Once = Once::new();

/// Call this first in `main`, if the program loads mappings of several GPUs without a launcher.
///
/// Each of those ranks needs a process, so [`crate::Engine::load`] starts the program again. In such
/// a process this serves the rank and never returns. In any other it does nothing.
pub fn serve_if_rank(architectures: &[&Architecture]) {
    SERVES.call_once(|| {
        let [Ok(place), Ok(address), Ok(secret)] = [CHILD, ADDRESS, KEY].map(env::var) else {
            return;
        };
        let Some((Ok(rank), Ok(world))) =
            place.split_once('/').map(|(a, b)| (a.parse(), b.parse()))
        else {
            return;
        };
        let key = Key::new(secret.as_bytes(), "");
        let outcome = join_rank_zero(&address, &key, rank, world, Device::Cuda).and_then(
            |(channel, connection)| {
                let (source, options): (String, Options) = channel.receive(channel.engine())?;
                let (job, mut programs) = Checkpoint::open(&source)
                    .and_then(|checkpoint| Job::new(&checkpoint, architectures, &options))
                    .inspect_err(|error| channel.fail(error))?;
                serve(&channel, &connection, job, programs.swap_remove(rank))
            },
        );
        // The parent shows the cause.
        process::exit(outcome.is_err().into())
    });
}

pub(super) fn check_children_would_serve() -> Result<()> {
    if !SERVES.is_completed() {
        return Err(Error::Request(
            "ranks on GPUs are processes: call `serve_if_rank` first in `main`, or use a launcher"
                .into(),
        ));
    }
    Ok(())
}

pub(super) fn serve_under(launcher: &Launcher, job: Job, program: Program) -> ! {
    let outcome = Key::of_user(&launcher.job)
        .and_then(|key| {
            join_rank_zero(
                &launcher.address,
                &key,
                launcher.rank,
                launcher.world,
                job.device,
            )
        })
        .and_then(|(channel, connection)| serve(&channel, &connection, job, program))
        .inspect_err(|error| drop(writeln!(io::stderr(), "error: {error}")));
    process::exit(outcome.is_err().into())
}

fn join_rank_zero(
    address: &str,
    key: &Key,
    rank: usize,
    world: usize,
    device: Device,
) -> Result<(Channel, Arc<Connection>)> {
    let connection = join::connect(address, key, rank, Patience::from_env()?)?;
    let mut routes = Vec::from_iter((0..=world).map(|_| Route::Away(connection.clone())));
    routes[rank] = Route::Here(Inbox::default());
    let router = Router::new(routes, device);
    connection.listen(0, &router);
    Ok((router.channel(rank), connection))
}

/// Watches the rank's thread from this one, since a library may hold that one after a failure.
fn serve(channel: &Channel, connection: &Connection, mut job: Job, program: Program) -> Result<()> {
    channel.send([channel.engine()], &Identity::of(&job, &program))?;
    // Rank 0 schedules, so its sizes hold for all.
    let (first, own): (Options, _) = (channel.receive(channel.engine())?, &mut job.options);
    job.cache_groups = channel.receive(channel.engine())?;
    (own.max_batch, own.max_length) = (first.max_batch, first.max_length);
    (own.token_budget, own.warm_up) = (first.token_budget, first.warm_up);
    let thread = spawn(job, program, channel.clone());
    let has_ended = || thread.iter().all(JoinHandle::is_finished);
    while !has_ended() && channel.check().is_ok() {
        thread::sleep(POLL);
    }
    wait_briefly(has_ended);
    channel.check().inspect(|()| connection.close())
}

/// Starts a rank's thread. Any failure, that of starting included, is reported through the control channel.
pub(super) fn spawn(job: Job, program: Program, channel: Channel) -> Option<JoinHandle<()>> {
    let own_channel = channel.clone();
    let live = move || {
        // It outlives the report, so that the cause gets out before its consequences.
        let mut backend = None;
        let run = || {
            run_steps(
                backend.insert(job.load(program, Some(own_channel.clone()))?),
                &own_channel,
            )
        };
        match panic::catch_unwind(AssertUnwindSafe(run)) {
            Ok(Ok(())) => {}
            Ok(Err(error)) => own_channel.fail(error),
            Err(_) => own_channel.fail("its thread panicked"),
        }
    };
    let thread = thread::Builder::new()
        .name(format!("rank {}", channel.address))
        .spawn(live);
    thread
        .inspect_err(|error| channel.fail(format!("cannot start a thread: {error}")))
        .ok()
}

fn run_steps(backend: &mut Box<dyn Backend>, channel: &Channel) -> Result<()> {
    channel.send([channel.engine()], &backend.capacity())?;
    while let Some(mut step) = channel.receive::<Option<Step>>(channel.engine())? {
        if step.awaits_edits {
            backend.start(&step)?;
            let edits: Vec<_> = channel.receive(channel.engine())?;
            (step.chunks.iter_mut().zip(edits)).for_each(|(chunk, edits)| chunk.edits = edits);
        }
        channel.send([channel.engine()], &backend.run(&step)?)?;
    }
    Ok(())
}

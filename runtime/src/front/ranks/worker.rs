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
use crate::exec::{Backend, Inbox, Job, Office, Post, Route, Step, Wire, wait_briefly};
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
        let outcome =
            join_rank_zero(&address, &key, rank, world, Device::Cuda).and_then(|(post, wire)| {
                let (source, options): (String, Options) = post.receive(post.engine())?;
                let (job, mut programs) = Checkpoint::open(&source)
                    .and_then(|checkpoint| Job::new(&checkpoint, architectures, &options))
                    .inspect_err(|error| post.fail(error))?;
                serve(&post, &wire, job, programs.swap_remove(rank))
            });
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
        .and_then(|(post, wire)| serve(&post, &wire, job, program))
        .inspect_err(|error| drop(writeln!(io::stderr(), "error: {error}")));
    process::exit(outcome.is_err().into())
}

fn join_rank_zero(
    address: &str,
    key: &Key,
    rank: usize,
    world: usize,
    device: Device,
) -> Result<(Post, Arc<Wire>)> {
    let wire = join::connect(address, key, rank, Patience::from_env()?)?;
    let mut routes = Vec::from_iter((0..=world).map(|_| Route::Away(wire.clone())));
    routes[rank] = Route::Here(Inbox::default());
    let office = Office::new(routes, device);
    wire.listen(0, &office);
    Ok((office.post(rank), wire))
}

/// Watches the rank's thread from this one, since a library may hold that one after a failure.
fn serve(post: &Post, wire: &Wire, job: Job, program: Program) -> Result<()> {
    post.send([post.engine()], &Identity::of(&job, &program))?;
    post.receive::<()>(post.engine())?;
    let thread = spawn(job, program, post.clone());
    let has_ended = || thread.iter().all(JoinHandle::is_finished);
    while !has_ended() && post.check().is_ok() {
        thread::sleep(POLL);
    }
    wait_briefly(has_ended);
    post.check().inspect(|()| wire.close())
}

/// Starts a rank's thread. Any failure, that of starting included, is reported through the post.
pub(super) fn spawn(job: Job, program: Program, post: Post) -> Option<JoinHandle<()>> {
    let own_post = post.clone();
    let live = move || {
        // It outlives the report, so that the cause gets out before its consequences.
        let mut backend = None;
        let run = || {
            run_steps(
                backend.insert(job.load(program, Some(own_post.clone()))?),
                &own_post,
            )
        };
        match panic::catch_unwind(AssertUnwindSafe(run)) {
            Ok(Ok(())) => {}
            Ok(Err(error)) => own_post.fail(error),
            Err(_) => own_post.fail("its thread panicked"),
        }
    };
    let thread = thread::Builder::new()
        .name(format!("rank {}", post.address))
        .spawn(live);
    thread
        .inspect_err(|error| post.fail(format!("cannot start a thread: {error}")))
        .ok()
}

fn run_steps(backend: &mut Box<dyn Backend>, post: &Post) -> Result<()> {
    post.send([post.engine()], &backend.places())?;
    while let Some(step) = post.receive::<Option<Step>>(post.engine())? {
        post.send([post.engine()], &backend.run(&step)?)?;
    }
    Ok(())
}

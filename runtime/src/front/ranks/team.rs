//! Several ranks, as the engine sees them.

use std::net::TcpListener;
use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::thread::JoinHandle;
use std::{env, io};

use super::identity::Identity;
use super::join::{self, Patience};
use super::key::{KEY, Key, new_secret};
use super::launcher::{ADDRESS, CHILD, Launcher};
use super::worker;
use crate::core::{Error, Result};
use crate::exec::{
    Inbox, Job, Office, Places, Post, Ranks, Reply, Route, Step, Wire, wait_briefly,
};
use crate::graph::Program;

pub(super) struct Team {
    post: Post,
    places: Places,
    unfinished: usize,
    threads: Vec<JoinHandle<()>>,
    /// To ranks 1 and up, if they are processes.
    wires: Vec<Arc<Wire>>,
    children: Children,
}

impl Team {
    pub fn of_threads(job: Job, programs: Vec<Program>) -> Result<Self> {
        Self::new(&job, programs.len(), Vec::new(), Children::default()).load(&job, programs)
    }

    /// Rank 0, with the ranks that the launcher started.
    pub fn under(launcher: &Launcher, job: Job, program: Program) -> Result<Self> {
        let acceptor = join::listen(&launcher.address, Key::of_user(&launcher.job)?)?;
        let wires = join::accept(acceptor, launcher.world, Patience::from_env()?, |_| Ok(()))?;
        Self::new(&job, 1, wires, Children::default()).load(&job, vec![program])
    }

    /// Rank 0, with a new process of this program for each other rank.
    pub fn of_children(job: Job, program: Program, world: usize) -> Result<Self> {
        worker::check_children_would_serve()?;
        let secret = new_secret().map_err(|error| Error::Device(error.to_string()))?;
        let acceptor = join::listen("127.0.0.1:0", Key::new(secret.as_bytes(), ""))?;
        let mut children = Children::default();
        for rank in 1..world {
            let refuse = |error| Error::Device(format!("cannot start rank {rank}: {error}"));
            children
                .0
                .push(spawn(rank, world, &acceptor.listener, &secret).map_err(refuse)?);
        }
        let wires = join::accept(acceptor, world, Patience::from_env()?, |_| children.check())?;
        let team = Self::new(&job, 1, wires, children);
        team.post
            .send(1..world, &(job.checkpoint.source(), &job.options))?;
        team.load(&job, vec![program])
    }

    /// The first `here` ranks will be threads of this process.
    fn new(job: &Job, here: usize, wires: Vec<Arc<Wire>>, children: Children) -> Self {
        let inbox = || Route::Here(Inbox::default());
        let mut routes = Vec::from_iter((0..here).map(|_| inbox()));
        routes.extend(wires.iter().cloned().map(Route::Away).chain([inbox()]));
        let office = Office::new(routes, job.device);
        for (rank, wire) in (here..).zip(&wires) {
            wire.listen(rank, &office);
        }
        Self {
            post: office.post(here + wires.len()),
            places: Places::default(),
            unfinished: 0,
            threads: Vec::new(),
            wires,
            children,
        }
    }

    fn load(mut self, job: &Job, programs: Vec<Program>) -> Result<Self> {
        let (office, others) = (self.post.office.clone(), programs.len()..self.post.engine());
        if !others.is_empty() {
            let own = Identity::of(job, &programs[0]);
            for rank in others.clone() {
                let difference = own.difference(rank, &self.post.receive(rank)?);
                difference.inspect(|cause| office.fail(cause));
            }
            // They read no weight until they hear that all agree.
            self.post.send(others, &())?;
        }
        for program in programs {
            let post = office.post(program.rank.index());
            self.threads
                .extend(worker::spawn(job.clone(), program, post));
        }
        self.places = job.capacity.most;
        for rank in self.post.world() {
            self.places = self.places.common(self.post.receive(rank)?);
        }
        Ok(self)
    }

    fn replies(&mut self) -> Result<Vec<Reply>> {
        self.unfinished -= 1;
        self.post
            .world()
            .map(|rank| self.post.receive(rank))
            .collect()
    }
}

impl Ranks for Team {
    fn places(&self) -> Places {
        self.places
    }

    fn start(&mut self, step: &Step) -> Result<()> {
        self.unfinished += 1;
        tracing::trace!(
            spans = step.spans.len(),
            under_way = self.unfinished,
            "step posted"
        );
        self.post.send(self.post.world(), &Some(step))
    }

    fn finish(&mut self, _: &Step) -> Result<Vec<Reply>> {
        self.replies()
    }
}

impl Drop for Team {
    /// A thread that is stuck in a library is left behind, and a child process is killed.
    fn drop(&mut self) {
        while self.unfinished > 0 && self.replies().is_ok() {}
        if self.post.send(self.post.world(), &None::<Step>).is_ok() {
            self.wires.iter().for_each(|wire| wire.close());
        }
        wait_briefly(|| {
            let has_ended = |child: &mut Child| !matches!(child.try_wait(), Ok(None));
            self.threads.iter().all(JoinHandle::is_finished)
                && self.children.0.iter_mut().all(has_ended)
        });
    }
}

/// Ranks 1 and up.
#[derive(Default)]
struct Children(Vec<Child>);

impl Children {
    fn check(&mut self) -> Result<()> {
        for (rank, child) in (1..).zip(&mut self.0) {
            if let Ok(Some(status)) = child.try_wait() {
                return Err(Error::Device(format!(
                    "rank {rank} ended as it started ({status})"
                )));
            }
        }
        Ok(())
    }
}

impl Drop for Children {
    fn drop(&mut self) {
        for child in &mut self.0 {
            let _ = child.kill().and_then(|()| child.wait());
        }
    }
}

fn spawn(rank: usize, world: usize, listener: &TcpListener, secret: &str) -> io::Result<Child> {
    Command::new(env::current_exe()?)
        .args(env::args_os().skip(1))
        .env(CHILD, format!("{rank}/{world}"))
        .env(ADDRESS, listener.local_addr()?.to_string())
        .env(KEY, secret)
        .stdin(Stdio::null())
        .stdout(Stdio::null())
        .spawn()
}

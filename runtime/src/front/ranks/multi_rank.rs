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
    CacheCapacity, Channel, Connection, Executor, Inbox, Job, Reply, Route, Router, Step,
    wait_briefly,
};
use crate::graph::Program;

pub(super) struct MultiRankExecutor {
    channel: Channel,
    capacity: CacheCapacity,
    unfinished: usize,
    threads: Vec<JoinHandle<()>>,
    /// To ranks 1 and up, if they are processes.
    connections: Vec<Arc<Connection>>,
    children: Children,
}

impl MultiRankExecutor {
    pub fn of_threads(job: Job, programs: Vec<Program>) -> Result<Self> {
        Self::new(&job, programs.len(), Vec::new(), Children::default()).load(&job, programs)
    }

    /// Rank 0, with the ranks that the launcher started.
    pub fn under(launcher: &Launcher, job: Job, program: Program) -> Result<Self> {
        let acceptor = join::listen(&launcher.address, Key::of_user(&launcher.job)?)?;
        let connections =
            join::accept(acceptor, launcher.world, Patience::from_env()?, |_| Ok(()))?;
        Self::new(&job, 1, connections, Children::default()).load(&job, vec![program])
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
        let connections =
            join::accept(acceptor, world, Patience::from_env()?, |_| children.check())?;
        let executor = Self::new(&job, 1, connections, children);
        executor
            .channel
            .send(1..world, &(job.checkpoint.source(), &job.options))?;
        executor.load(&job, vec![program])
    }

    /// The first `here` ranks will be threads of this process.
    fn new(job: &Job, here: usize, connections: Vec<Arc<Connection>>, children: Children) -> Self {
        let inbox = || Route::Here(Inbox::default());
        let mut routes = Vec::from_iter((0..here).map(|_| inbox()));
        routes.extend(
            connections
                .iter()
                .cloned()
                .map(Route::Away)
                .chain([inbox()]),
        );
        let router = Router::new(routes, job.device);
        for (rank, connection) in (here..).zip(&connections) {
            connection.listen(rank, &router);
        }
        Self {
            channel: router.channel(here + connections.len()),
            capacity: CacheCapacity::default(),
            unfinished: 0,
            threads: Vec::new(),
            connections,
            children,
        }
    }

    fn load(mut self, job: &Job, programs: Vec<Program>) -> Result<Self> {
        let (router, others) = (
            self.channel.router.clone(),
            programs.len()..self.channel.engine(),
        );
        if !others.is_empty() {
            let own = Identity::of(job, &programs[0]);
            for rank in others.clone() {
                let difference = own.difference(rank, &self.channel.receive(rank)?);
                difference.inspect(|cause| router.fail(cause));
            }
            // They read no weight until they hear that all agree.
            self.channel.send(others.clone(), &job.options)?;
            self.channel.send(others, &job.cache_groups)?;
        }
        for program in programs {
            let channel = router.channel(program.rank.index());
            self.threads
                .extend(worker::spawn(job.clone(), program, channel));
        }
        self.capacity = job.bounds.most;
        for rank in self.channel.world() {
            self.capacity = self.capacity.common(self.channel.receive(rank)?);
        }
        Ok(self)
    }

    fn replies(&mut self) -> Result<Vec<Reply>> {
        self.unfinished -= 1;
        self.channel
            .world()
            .map(|rank| self.channel.receive(rank))
            .collect()
    }
}

impl Executor for MultiRankExecutor {
    fn capacity(&self) -> CacheCapacity {
        self.capacity
    }

    fn check(&self) -> Result<()> {
        self.channel.check()
    }

    fn start(&mut self, step: &Step) -> Result<()> {
        self.unfinished += 1;
        tracing::trace!(
            chunks = step.chunks.len(),
            in_flight = self.unfinished,
            "step sent"
        );
        self.channel.send(self.channel.world(), &Some(step))
    }

    fn sample(&mut self, step: &Step) -> Result<()> {
        let edits = Vec::from_iter(step.chunks.iter().map(|chunk| &chunk.edits));
        self.channel.send(self.channel.world(), &edits)
    }

    fn finish(&mut self, _: &Step) -> Result<Vec<Reply>> {
        self.replies()
    }
}

impl Drop for MultiRankExecutor {
    /// A thread that is stuck in a library is left behind, and a child process is killed.
    fn drop(&mut self) {
        while self.unfinished > 0 && self.replies().is_ok() {}
        if self
            .channel
            .send(self.channel.world(), &None::<Step>)
            .is_ok()
        {
            self.connections
                .iter()
                .for_each(|connection| connection.close());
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

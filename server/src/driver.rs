//! The engine's thread. It only steps and passes events on, so that no client can hold it up.

use std::collections::{HashMap, VecDeque};
use std::sync::mpsc::Receiver;
use std::time::{Duration, Instant};

use shardwright_runtime::{Engine, Event, Request, Result, SequenceId};
use tokio::sync::mpsc::UnboundedSender;

use crate::metrics::Metrics;

/// How often an idle engine looks for a rank that has failed.
pub const POLL: Duration = Duration::from_millis(50);

pub enum Command {
    Add(Box<Submission>),
    Cancel(Key),
}

/// Names a sequence before the engine has.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Key {
    pub request: u64,
    pub choice: usize,
}

pub struct Submission {
    pub key: Key,
    pub request: Request,
    /// It closes without a last event if the engine fails.
    pub updates: UnboundedSender<Update>,
    /// Others with this prompt. They start when the prefix cache has it.
    pub followers: Vec<Submission>,
}

pub struct Update {
    pub choice: usize,
    pub event: Event,
    /// When the sequence left the queue, and when this step ended.
    pub started: Instant,
    pub at: Instant,
}

struct Open {
    key: Key,
    updates: UnboundedSender<Update>,
    followers: Vec<Submission>,
    started: Option<Instant>,
}

pub struct Driver<'a> {
    engine: &'a mut Engine,
    open: HashMap<SequenceId, Open>,
    ids: HashMap<Key, SequenceId>,
    /// Those that have not been seen to start, oldest first.
    queued: VecDeque<SequenceId>,
}

impl<'a> Driver<'a> {
    pub fn new(engine: &'a mut Engine) -> Self {
        Self {
            engine,
            open: HashMap::new(),
            ids: HashMap::new(),
            queued: VecDeque::new(),
        }
    }

    pub fn run(
        mut self,
        commands: Receiver<Command>,
        metrics: &Metrics,
        is_over: impl Fn() -> bool,
    ) -> Result<()> {
        while !is_over() {
            let mut first = None;
            if self.engine.is_idle() {
                self.engine.check()?;
                first = commands.recv_timeout(POLL).ok();
            }
            for command in first.into_iter().chain(commands.try_iter()) {
                match command {
                    Command::Add(submission) => self.add(*submission)?,
                    Command::Cancel(key) => self.cancel(key)?,
                }
            }
            self.step(metrics)?;
        }
        Ok(())
    }

    /// The request has passed [`Request::check`].
    fn add(
        &mut self,
        Submission {
            key,
            request,
            updates,
            followers,
        }: Submission,
    ) -> Result<()> {
        if !updates.is_closed() {
            let id = self.engine.add(request)?;
            self.open.insert(
                id,
                Open {
                    key,
                    updates,
                    followers,
                    started: None,
                },
            );
            self.ids.insert(key, id);
            self.queued.push_back(id);
        }
        Ok(())
    }

    fn cancel(&mut self, key: Key) -> Result<()> {
        let Some(id) = self.ids.remove(&key) else {
            return Ok(());
        };
        self.open.remove(&id);
        self.engine.cancel(id)
    }

    fn step(&mut self, metrics: &Metrics) -> Result<()> {
        let before = Instant::now();
        let (events, at) = (self.engine.step()?, Instant::now());
        metrics.observe_engine(self.engine);
        while let Some(id) = self.queued.pop_front_if(|id| !self.engine.is_waiting(*id)) {
            self.open
                .entry(id)
                .and_modify(|open| open.started = Some(before));
        }
        let mut followers = Vec::new();
        for event in events {
            let (id, is_last) = (event.sequence, event.finish.is_some());
            let open = self
                .open
                .get_mut(&id)
                .expect("a cancelled sequence has no more events");
            if is_last || event.token.is_some() {
                followers.append(&mut open.followers);
            }
            let update = Update {
                choice: open.key.choice,
                event,
                started: open.started.unwrap_or(before),
                at,
            };
            // If nobody listens, the command to cancel is on its way.
            open.updates.send(update).ok();
            if is_last {
                self.ids.remove(&open.key);
                self.open.remove(&id);
            }
        }
        followers
            .into_iter()
            .try_for_each(|follower| self.add(follower))
    }
}

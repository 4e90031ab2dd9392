//! Messages between the ranks and the engine, wherever they run, and the news that one has failed.
//!
//! Messages from one address to another stay in order. After a failure, every wait ends with its
//! cause.

use std::collections::{HashMap, VecDeque};
use std::fmt::Display;
use std::ops::Range;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, OnceLock, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::connection::{Connection, Frame};
use crate::core::{Device, Error, Result};

/// Beside a GPU, a wait spins for this long first: waking a thread takes as long as a small layer.
const SPIN: Duration = Duration::from_millis(20);

pub(crate) type Message = Arc<Vec<u8>>;

/// One process's part of the control channel. Ranks have their numbers as addresses, and the engine the next.
pub(crate) struct Router {
    routes: Vec<Route>,
    first_cause: OnceLock<String>,
    spins: bool,
}

pub(crate) enum Route {
    Here(Inbox),
    Away(Arc<Connection>),
}

#[derive(Default)]
pub(crate) struct Inbox {
    by_sender: Mutex<HashMap<usize, VecDeque<Message>>>,
    changed: Condvar,
}

impl Inbox {
    fn lock(&self) -> MutexGuard<'_, HashMap<usize, VecDeque<Message>>> {
        self.by_sender
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
    }
}

impl Router {
    pub fn new(routes: Vec<Route>, device: Device) -> Arc<Self> {
        Arc::new(Self {
            routes,
            first_cause: OnceLock::new(),
            spins: device == Device::Cuda,
        })
    }

    pub fn channel(self: &Arc<Self>, address: usize) -> Channel {
        Channel {
            router: self.clone(),
            address,
        }
    }

    pub fn deliver(&self, from: usize, to: usize, message: Message) {
        match self.routes.get(to) {
            Some(Route::Here(inbox)) => {
                inbox.lock().entry(from).or_default().push_back(message);
                inbox.changed.notify_all();
            }
            Some(Route::Away(connection)) => connection.write(&Frame::Message {
                from,
                to,
                body: &message,
            }),
            None => self.fail(&format!(
                "rank {from} wrote to rank {to}, which does not exist"
            )),
        }
    }

    /// Stops every rank, unless an earlier cause has.
    pub fn fail(&self, cause: &str) {
        if self.first_cause.set(cause.to_owned()).is_err() {
            return;
        }
        for route in &self.routes {
            match route {
                Route::Here(inbox) => {
                    let _messages = inbox.lock();
                    inbox.changed.notify_all();
                }
                Route::Away(connection) => connection.write(&Frame::Failed(cause)),
            }
        }
    }

    pub fn check(&self) -> Result<()> {
        match self.first_cause.get() {
            Some(cause) => Err(Error::Device(cause.clone())),
            None => Ok(()),
        }
    }
}

/// The control channel, as one rank or the engine uses it.
#[derive(Clone)]
pub(crate) struct Channel {
    pub router: Arc<Router>,
    pub address: usize,
}

impl Channel {
    /// A channel for each of so many ranks in this process.
    #[cfg(test)]
    pub fn of_threads(world: usize) -> Vec<Self> {
        let routes = (0..=world).map(|_| Route::Here(Inbox::default()));
        let router = Router::new(routes.collect(), Device::Cpu);
        (0..world).map(|rank| router.channel(rank)).collect()
    }

    /// Stops every rank, and blames this one.
    pub fn fail(&self, cause: impl Display) {
        self.router.fail(&format!("rank {}: {cause}", self.address));
    }

    /// The numbers of all ranks.
    pub fn world(&self) -> Range<usize> {
        0..self.engine()
    }

    pub(crate) fn engine(&self) -> usize {
        self.router.routes.len() - 1
    }

    /// The first cause, once any rank has failed.
    pub fn check(&self) -> Result<()> {
        self.router.check()
    }

    /// Gives the news of another rank's failure a moment to arrive, before this one reports what may
    /// be its consequence.
    pub fn wait_for_first_cause(&self) {
        wait_briefly(|| self.check().is_err());
    }

    pub fn send(&self, to: impl IntoIterator<Item = usize>, value: &impl Serialize) -> Result<()> {
        let message = Arc::new(postcard::to_stdvec(value).map_err(unreadable)?);
        for address in to {
            self.router.deliver(self.address, address, message.clone());
        }
        self.check()
    }

    pub fn receive<T: DeserializeOwned>(&self, from: usize) -> Result<T> {
        let Route::Here(inbox) = &self.router.routes[self.address] else {
            unreachable!("a channel is made only for an address in this process");
        };
        let (started, mut messages) = (Instant::now(), inbox.lock());
        loop {
            self.check()?;
            if let Some(message) = messages.get_mut(&from).and_then(VecDeque::pop_front) {
                drop(messages);
                return postcard::from_bytes(&message).map_err(unreadable);
            }
            if self.router.spins && started.elapsed() < SPIN {
                drop(messages);
                thread::yield_now();
                messages = inbox.lock();
            } else {
                messages = (inbox.changed.wait(messages)).unwrap_or_else(PoisonError::into_inner);
            }
        }
    }

    /// What each of these ranks, this one among them, has to say. None goes on before all have.
    pub fn gather<T>(&self, ranks: impl Iterator<Item = usize> + Clone, own: &T) -> Result<Vec<T>>
    where
        T: Serialize + DeserializeOwned,
    {
        self.send(ranks.clone(), own)?;
        ranks.map(|rank| self.receive(rank)).collect()
    }
}

fn unreadable(error: postcard::Error) -> Error {
    Error::Device(format!(
        "the ranks disagree about what to exchange: {error}"
    ))
}

/// How long ranks get to stop by themselves.
const GRACE: Duration = Duration::from_secs(5);

pub(crate) fn wait_briefly(mut is_done: impl FnMut() -> bool) {
    let started = Instant::now();
    while !is_done() && started.elapsed() < GRACE {
        thread::sleep(Duration::from_millis(2));
    }
}

//! Letters between the ranks and the engine, wherever they run, and the news that one has failed.
//!
//! Letters from one address to another stay in order. After a failure, every wait ends with its
//! cause.

use std::collections::{HashMap, VecDeque};
use std::fmt::Display;
use std::ops::Range;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, OnceLock, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::connection::{Frame, Wire};
use crate::core::{Device, Error, Result};

/// Beside a GPU, a wait spins for this long first: waking a thread takes as long as a small layer.
const SPIN: Duration = Duration::from_millis(20);

pub(crate) type Letter = Arc<Vec<u8>>;

/// One process's part of the post. Ranks have their numbers as addresses, and the engine the next.
pub(crate) struct Office {
    routes: Vec<Route>,
    first_cause: OnceLock<String>,
    spins: bool,
}

pub(crate) enum Route {
    Here(Inbox),
    Away(Arc<Wire>),
}

#[derive(Default)]
pub(crate) struct Inbox {
    by_sender: Mutex<HashMap<usize, VecDeque<Letter>>>,
    changed: Condvar,
}

impl Inbox {
    fn lock(&self) -> MutexGuard<'_, HashMap<usize, VecDeque<Letter>>> {
        self.by_sender
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
    }
}

impl Office {
    pub fn new(routes: Vec<Route>, device: Device) -> Arc<Self> {
        Arc::new(Self {
            routes,
            first_cause: OnceLock::new(),
            spins: device == Device::Cuda,
        })
    }

    pub fn post(self: &Arc<Self>, address: usize) -> Post {
        Post {
            office: self.clone(),
            address,
        }
    }

    pub fn deliver(&self, from: usize, to: usize, letter: Letter) {
        match self.routes.get(to) {
            Some(Route::Here(inbox)) => {
                inbox.lock().entry(from).or_default().push_back(letter);
                inbox.changed.notify_all();
            }
            Some(Route::Away(wire)) => wire.write(&Frame::Letter {
                from,
                to,
                body: &letter,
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
                    let _letters = inbox.lock();
                    inbox.changed.notify_all();
                }
                Route::Away(wire) => wire.write(&Frame::Failed(cause)),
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

/// The post, as one rank or the engine uses it.
#[derive(Clone)]
pub(crate) struct Post {
    pub office: Arc<Office>,
    pub address: usize,
}

impl Post {
    /// A post for each of so many ranks in this process.
    #[cfg(test)]
    pub fn of_threads(world: usize) -> Vec<Self> {
        let routes = (0..=world).map(|_| Route::Here(Inbox::default()));
        let office = Office::new(routes.collect(), Device::Cpu);
        (0..world).map(|rank| office.post(rank)).collect()
    }

    pub fn address(&self) -> usize {
        self.address
    }

    /// Stops every rank, and blames this one.
    pub fn fail(&self, cause: impl Display) {
        self.office.fail(&format!("rank {}: {cause}", self.address));
    }

    /// The numbers of all ranks.
    pub fn world(&self) -> Range<usize> {
        0..self.engine()
    }

    pub(crate) fn engine(&self) -> usize {
        self.office.routes.len() - 1
    }

    /// The first cause, once any rank has failed.
    pub fn check(&self) -> Result<()> {
        self.office.check()
    }

    /// Gives the news of another rank's failure a moment to arrive, before this one reports what may
    /// be its consequence.
    pub fn wait_for_first_cause(&self) {
        wait_briefly(|| self.check().is_err());
    }

    pub fn send(&self, to: impl IntoIterator<Item = usize>, value: &impl Serialize) -> Result<()> {
        let letter = Arc::new(postcard::to_stdvec(value).map_err(unreadable)?);
        for address in to {
            self.office.deliver(self.address, address, letter.clone());
        }
        self.check()
    }

    pub fn receive<T: DeserializeOwned>(&self, from: usize) -> Result<T> {
        let Route::Here(inbox) = &self.office.routes[self.address] else {
            unreachable!("a post is made only for an address in this process");
        };
        let (started, mut letters) = (Instant::now(), inbox.lock());
        loop {
            self.check()?;
            if let Some(letter) = letters.get_mut(&from).and_then(VecDeque::pop_front) {
                drop(letters);
                return postcard::from_bytes(&letter).map_err(unreadable);
            }
            if self.office.spins && started.elapsed() < SPIN {
                drop(letters);
                thread::yield_now();
                letters = inbox.lock();
            } else {
                letters = (inbox.changed.wait(letters)).unwrap_or_else(PoisonError::into_inner);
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

//! How the processes of a job find each other: rank 0 listens, and the others connect to it.

use std::io::{self, ErrorKind};
use std::net::{TcpListener, TcpStream, ToSocketAddrs};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};
use std::{env, thread};

use super::handshake::{Acceptor, Peer, Status, TIMEOUT, greet};
use super::key::{FILE, KEY, Key};
use super::launcher::{ADDRESS, Launcher};
use crate::core::{Error, Result};
use crate::exec::{Connection, Frame};

const PATIENCE: &str = "SHARDWRIGHT_JOIN_SECONDS";
const USUAL_PATIENCE: Duration = Duration::from_secs(60);
/// How long a rank that has failed stays to tell the others why.
const LAST_WORDS: Duration = Duration::from_secs(5);
/// How often a busy rank says that it is.
const HEARTBEAT: Duration = Duration::from_millis(250);
const POLL: Duration = Duration::from_millis(10);

/// Whether this process has looked for the others, which then learn of failures without help.
static HAS_LOOKED: AtomicBool = AtomicBool::new(false);

/// How long a rank waits for the others.
pub(super) struct Patience {
    limit: Duration,
    since: Instant,
    /// Whether the time starts again when another rank says that it is busy.
    renews: bool,
}

impl Patience {
    pub fn from_env() -> Result<Self> {
        let parse = |text: String| {
            let refuse = |_| Error::Request(format!("{PATIENCE} is {text:?}, not a number"));
            text.parse::<u32>()
                .map(|seconds| Duration::from_secs(seconds.into()))
                .map_err(refuse)
        };
        let limit = env::var(PATIENCE).map_or(Ok(USUAL_PATIENCE), parse)?;
        Ok(Self {
            limit,
            since: Instant::now(),
            renews: true,
        })
    }

    fn renew(&mut self) {
        if self.renews {
            self.since = Instant::now();
        }
    }

    fn lasts(&self) -> bool {
        self.since.elapsed() < self.limit
    }
}

pub(super) fn listen(address: &str, key: Key) -> Result<Acceptor> {
    let acceptor = TcpListener::bind(address).and_then(|listener| Acceptor::new(listener, key));
    acceptor.map_err(|error| {
        Error::Device(format!(
            "rank 0 cannot listen at {address}: {error}; {ADDRESS} sets another"
        ))
    })
}

/// The wires to ranks 1 and up. While it waits, `watch` may give up.
pub(super) fn accept(
    mut acceptor: Acceptor,
    world: usize,
    mut patience: Patience,
    mut watch: impl FnMut(&[Option<Arc<Connection>>]) -> Result<()>,
) -> Result<Vec<Arc<Connection>>> {
    HAS_LOOKED.store(true, Ordering::SeqCst);
    let mut connections = vec![None; world];
    while let Some(absent) = (1..world).find(|&rank| connections[rank].is_none()) {
        let mut outcome = match patience.lasts() {
            true => Ok(()),
            false => Err(absence(absent, &acceptor, &patience)),
        };
        thread::sleep(POLL);
        for peer in acceptor.poll(Status::Ready) {
            match peer.status {
                Status::Ready => outcome = outcome.and(admit(peer, world, &mut connections)),
                Status::Busy => patience.renew(),
            }
        }
        if let Err(error) = outcome.and_then(|()| watch(&connections)) {
            tell(&connections, &error.to_string());
            return Err(error);
        }
    }
    Ok(connections.into_iter().flatten().collect())
}

fn admit(
    Peer { stream, rank, .. }: Peer,
    world: usize,
    connections: &mut Vec<Option<Arc<Connection>>>,
) -> Result<()> {
    let connection = Connection::new(stream).ok();
    if (1..world).contains(&rank) && connections[rank].is_none() {
        connections[rank] = connection;
        return Ok(());
    }
    connections.push(connection);
    Err(Error::Device(format!(
        "a job of {world} ranks has no room for another rank {rank}"
    )))
}

fn absence(rank: usize, acceptor: &Acceptor, patience: &Patience) -> Error {
    let place = acceptor.listener.local_addr();
    let place = place
        .map(|place| format!(" at {place}"))
        .unwrap_or_default();
    let advice = match acceptor.has_refused {
        true => format!("a process came with another key: {}", key_advice()),
        false => format!("{PATIENCE} sets a longer wait, and {ADDRESS} another address"),
    };
    Error::Device(format!(
        "rank {rank} did not join{place} within {:?}; {advice}",
        patience.limit
    ))
}

fn key_advice() -> String {
    format!("give every rank the same {KEY}, or every machine the same ~/{FILE}")
}

/// The connection to rank 0, which may not be listening yet.
pub(super) fn connect(
    address: &str,
    key: &Key,
    rank: usize,
    mut patience: Patience,
) -> Result<Arc<Connection>> {
    HAS_LOOKED.store(true, Ordering::SeqCst);
    let cause = loop {
        let error = match call(address, key, rank, Status::Ready) {
            Ok((stream, Some(Status::Ready))) => match Connection::new(stream) {
                Ok(connection) => return Ok(connection),
                Err(error) => error,
            },
            Ok((_, Some(Status::Busy))) => {
                patience.renew();
                ErrorKind::ResourceBusy.into()
            }
            Ok((_, None)) => {
                break format!(
                    ": it has another key, or is of another job; {}",
                    key_advice()
                );
            }
            Err(error) => error,
        };
        if !patience.lasts() || error.kind() == ErrorKind::InvalidInput {
            break format!(" within {:?}: {error}", patience.limit);
        }
        thread::sleep(if error.kind() == ErrorKind::ResourceBusy {
            HEARTBEAT
        } else {
            5 * POLL
        });
    };
    Err(Error::Device(format!(
        "rank {rank} cannot reach rank 0 at {address}{cause}"
    )))
}

fn call(
    address: &str,
    key: &Key,
    rank: usize,
    status: Status,
) -> io::Result<(TcpStream, Option<Status>)> {
    let mut outcome = Err(ErrorKind::AddrNotAvailable.into());
    for place in address.to_socket_addrs()? {
        outcome = outcome.or_else(|_| TcpStream::connect_timeout(&place, TIMEOUT));
    }
    let stream = outcome?;
    greet(&stream, key, rank, status).map(|answer| (stream, answer))
}

/// The launcher and the key of a process that has yet to meet the other ranks.
fn before_joining() -> Option<(Launcher, Key)> {
    let launcher = Launcher::from_env()
        .ok()?
        .filter(|_| !HAS_LOOKED.load(Ordering::SeqCst))?;
    Key::of_user(&launcher.job).ok().map(|key| (launcher, key))
}

/// Does slow work, such as a download, that comes before the ranks of a launcher meet. The others
/// wait for as long as it takes.
pub fn while_busy<T>(work: impl FnOnce() -> T) -> T {
    let Some((Launcher { rank, address, .. }, key)) = before_joining() else {
        return work();
    };
    let (working, done) = mpsc::channel::<()>();
    let goes_on = move |pause| done.recv_timeout(pause) == Err(RecvTimeoutError::Timeout);
    let say_so = move || {
        if rank > 0 {
            while goes_on(HEARTBEAT) {
                let _ = call(&address, &key, rank, Status::Busy);
            }
        } else if let Ok(mut acceptor) = listen(&address, key) {
            while goes_on(POLL) {
                acceptor.poll(Status::Busy);
            }
        }
    };
    thread::scope(|scope| {
        let _working = working;
        scope.spawn(say_so);
        work()
    })
}

/// For a process under a launcher that fails before it has met the others: tells them why, so that
/// they need not wait for it.
pub fn tell_other_ranks(cause: &str) {
    let Some((
        Launcher {
            world,
            rank,
            address,
            ..
        },
        key,
    )) = before_joining()
    else {
        return;
    };
    let cause = format!("rank {rank}: {cause}");
    let patience = Patience {
        limit: LAST_WORDS,
        since: Instant::now(),
        renews: false,
    };
    if rank > 0 {
        tell(&[connect(&address, &key, rank, patience).ok()], &cause);
    } else if let Ok(acceptor) = listen(&address, key) {
        let _ = accept(acceptor, world, patience, |connections| {
            tell(connections, &cause);
            Ok(())
        });
    }
}

fn tell(connections: &[Option<Arc<Connection>>], cause: &str) {
    for connection in connections.iter().flatten() {
        connection.write(&Frame::Failed(cause));
    }
}

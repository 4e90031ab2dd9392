//! How the processes of a job find each other: rank 0 listens, and the others connect to it.

use std::io::{self, ErrorKind};
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, TcpStream, ToSocketAddrs};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};
use std::{env, thread};

use super::launcher::{ADDRESS, Launcher};
use super::wire::{Frame, Wire, read_frame};
use crate::{Error, Result};

const PATIENCE: &str = "SHARDWRIGHT_JOIN_SECONDS";
const USUAL_PATIENCE: Duration = Duration::from_secs(60);
/// How long a rank that has failed stays to tell the others why.
const LAST_WORDS: Duration = Duration::from_secs(5);
const GREETING: Duration = Duration::from_secs(2);
const GREETING_BYTES: u64 = 4096;
const POLL: Duration = Duration::from_millis(10);

/// Whether this process has looked for the others, which then learn of failures without help.
static HAS_LOOKED: AtomicBool = AtomicBool::new(false);

pub(super) fn patience() -> Result<Duration> {
    let Ok(text) = env::var(PATIENCE) else {
        return Ok(USUAL_PATIENCE);
    };
    let refuse = |_| Error::Request(format!("{PATIENCE} is {text:?}, not a number"));
    Ok(Duration::from_secs(
        text.parse::<u32>().map_err(refuse)?.into(),
    ))
}

/// Listens on every interface, unless the address can only mean this machine.
pub(super) fn listen(address: &str) -> Result<TcpListener> {
    let bind = || {
        // A machine's own name may resolve to loopback there, and still be reached from outside.
        let is_private = address.starts_with("localhost:")
            || address
                .parse()
                .is_ok_and(|it: SocketAddr| it.ip().is_loopback());
        let mut places = Vec::from_iter(address.to_socket_addrs()?);
        for place in places.iter_mut().filter(|_| !is_private) {
            place.set_ip(match place {
                SocketAddr::V4(_) => Ipv4Addr::UNSPECIFIED.into(),
                SocketAddr::V6(_) => Ipv6Addr::UNSPECIFIED.into(),
            });
        }
        let listener = TcpListener::bind(&places[..])?;
        listener.set_nonblocking(true).map(|()| listener)
    };
    bind().map_err(|error: io::Error| {
        Error::Device(format!(
            "rank 0 cannot listen at {address}: {error}; {ADDRESS} sets another"
        ))
    })
}

/// The wires to ranks 1 and up. While it waits, `watch` may give up.
pub(super) fn accept(
    listener: &TcpListener,
    key: &str,
    world: usize,
    patience: Duration,
    mut watch: impl FnMut(&[Option<Arc<Wire>>]) -> Result<()>,
) -> Result<Vec<Arc<Wire>>> {
    HAS_LOOKED.store(true, Ordering::SeqCst);
    let (started, mut wires) = (Instant::now(), vec![None; world]);
    while let Some(absent) = (1..world).find(|&rank| wires[rank].is_none()) {
        let outcome = match listener.accept().and_then(|(stream, _)| greet(stream, key)) {
            Ok((rank, wire)) if rank > 0 && wires.get(rank).is_some_and(Option::is_none) => {
                wires[rank] = Some(wire);
                watch(&wires)
            }
            Ok((rank, wire)) => {
                wires.push(Some(wire));
                Err(Error::Device(format!(
                    "a job of {world} ranks has no room for another rank {rank}"
                )))
            }
            Err(_) if started.elapsed() < patience => {
                thread::sleep(POLL);
                watch(&wires)
            }
            Err(_) => Err(Error::Device(format!(
                "rank {absent} did not join within {patience:?}; {PATIENCE} sets a longer wait"
            ))),
        };
        if let Err(error) = outcome {
            tell(&wires, &error.to_string());
            return Err(error);
        }
    }
    Ok(wires.into_iter().flatten().collect())
}

fn greet(stream: TcpStream, key: &str) -> io::Result<(usize, Arc<Wire>)> {
    stream.set_nonblocking(false)?;
    stream.set_read_timeout(Some(GREETING))?;
    match read_frame(&stream, GREETING_BYTES, &mut Vec::new())? {
        Frame::Hello { key: given, rank } if given == key => Ok((rank, Wire::new(stream)?)),
        _ => Err(ErrorKind::InvalidData.into()),
    }
}

/// The wire to rank 0, which may not be listening yet.
pub(super) fn connect(
    address: &str,
    key: &str,
    rank: usize,
    patience: Duration,
) -> Result<Arc<Wire>> {
    HAS_LOOKED.store(true, Ordering::SeqCst);
    let attempt = || {
        let mut outcome = Err(ErrorKind::AddrNotAvailable.into());
        for place in address.to_socket_addrs()? {
            outcome = outcome.or_else(|_| TcpStream::connect_timeout(&place, GREETING));
        }
        Wire::new(outcome?)
    };
    let started = Instant::now();
    loop {
        match attempt() {
            Ok(wire) => {
                wire.write(&Frame::Hello { key, rank });
                return Ok(wire);
            }
            Err(error)
                if started.elapsed() < patience && error.kind() != ErrorKind::InvalidInput =>
            {
                thread::sleep(5 * POLL);
            }
            Err(error) => {
                return Err(Error::Device(format!(
                    "rank {rank} cannot reach rank 0 at {address} within {patience:?}: {error}"
                )));
            }
        }
    }
}

/// For a process under a launcher that fails before it has met the others: tells them why, so that
/// they need not wait for it.
pub fn tell_other_ranks(cause: &str) {
    let launcher = Launcher::from_env().ok().flatten();
    let Some(Launcher {
        world,
        rank,
        address,
        key,
        ..
    }) = launcher.filter(|_| !HAS_LOOKED.load(Ordering::SeqCst))
    else {
        return;
    };
    let cause = format!("rank {rank}: {cause}");
    if rank > 0 {
        tell(&[connect(&address, &key, rank, LAST_WORDS).ok()], &cause);
    } else if let Ok(listener) = listen(&address) {
        let _ = accept(&listener, &key, world, LAST_WORDS, |wires| {
            tell(wires, &cause);
            Ok(())
        });
    }
}

fn tell(wires: &[Option<Arc<Wire>>], cause: &str) {
    for wire in wires.iter().flatten() {
        wire.write(&Frame::Failed(cause));
    }
}

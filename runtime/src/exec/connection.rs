//! The connection between rank 0's process and another's.
//!
//! Both ends send a pulse, so a process that is frozen or cut off is noticed like one that died.

use std::io::{self, BufReader, ErrorKind, Read, Write};
use std::net::{Shutdown, TcpStream};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::channel::Router;

const PULSE: Duration = Duration::from_secs(1);
const SILENCE: Duration = Duration::from_secs(10);

#[derive(Serialize, Deserialize)]
pub(crate) enum Frame<'a> {
    Message {
        from: usize,
        to: usize,
        #[serde(serialize_with = "as_block")]
        body: &'a [u8],
    },
    Pulse,
    Failed(&'a str),
    /// The connection is about to close, and nothing is wrong.
    Farewell,
}

fn as_block<S: serde::Serializer>(bytes: &[u8], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_bytes(bytes)
}

pub(crate) struct Connection {
    stream: TcpStream,
    /// Keeps frames whole.
    writing: Mutex<()>,
    closed: AtomicBool,
}

impl Connection {
    pub fn new(stream: TcpStream) -> io::Result<Arc<Self>> {
        stream.set_nonblocking(false)?;
        stream.set_nodelay(true)?;
        stream.set_read_timeout(Some(SILENCE))?;
        stream.set_write_timeout(Some(SILENCE))?;
        let connection = Arc::new(Self {
            stream,
            writing: Mutex::new(()),
            closed: AtomicBool::new(false),
        });
        let weak = Arc::downgrade(&connection);
        thread::Builder::new().spawn(move || {
            thread::sleep(PULSE);
            while weak
                .upgrade()
                .map(|connection| connection.write(&Frame::Pulse))
                .is_some()
            {
                thread::sleep(PULSE);
            }
        })?;
        Ok(connection)
    }

    /// A failure shuts the connection, and the reading thread reports that.
    pub fn write(&self, frame: &Frame) {
        const HEADER: usize = size_of::<u64>();
        let mut bytes = postcard::to_extend(frame, vec![0; HEADER]).expect("a vector has room");
        let len = (bytes.len() - HEADER) as u64;
        bytes[..HEADER].copy_from_slice(&len.to_le_bytes());
        let _turn = self.writing.lock().unwrap_or_else(PoisonError::into_inner);
        if (&self.stream).write_all(&bytes).is_err() {
            let _ = self.stream.shutdown(Shutdown::Write);
        }
    }

    /// Passes what arrives on to the router, from a new thread. `rank` is at the other end.
    pub fn listen(self: &Arc<Self>, rank: usize, router: &Arc<Router>) {
        let (connection, own_router) = (self.clone(), router.clone());
        let listen = move || {
            let Err(error) = connection.relay(&own_router) else {
                return;
            };
            if !connection.closed.load(Ordering::SeqCst) {
                own_router.fail(&match error.kind() {
                    ErrorKind::WouldBlock | ErrorKind::TimedOut => {
                        format!("rank {rank} has not answered for {SILENCE:?}")
                    }
                    ErrorKind::InvalidData => format!("rank {rank} sent {error}"),
                    _ => {
                        format!("rank {rank} has gone: its process ended, or the connection broke")
                    }
                });
            }
            // Frees whoever is writing to it.
            let _ = connection.stream.shutdown(Shutdown::Both);
        };
        if let Err(error) = thread::Builder::new().spawn(listen) {
            router.fail(&format!("cannot start a thread: {error}"));
        }
    }

    fn relay(&self, router: &Router) -> io::Result<()> {
        let (mut reader, mut bytes) = (BufReader::new(&self.stream), Vec::new());
        loop {
            match read_frame(&mut reader, &mut bytes)? {
                Frame::Message { from, to, body } => {
                    router.deliver(from, to, Arc::new(body.into()))
                }
                Frame::Failed(cause) => router.fail(cause),
                Frame::Farewell => return Ok(()),
                Frame::Pulse => {}
            }
        }
    }

    /// Ends the connection in good order.
    pub fn close(&self) {
        self.closed.store(true, Ordering::SeqCst);
        self.write(&Frame::Farewell);
        let _ = self.stream.shutdown(Shutdown::Write);
    }
}

fn read_frame<'a>(mut reader: impl Read, bytes: &'a mut Vec<u8>) -> io::Result<Frame<'a>> {
    let nonsense = || io::Error::new(ErrorKind::InvalidData, "a message that cannot be read");
    let mut header = [0; size_of::<u64>()];
    reader.read_exact(&mut header)?;
    let len = u64::from_le_bytes(header);
    bytes.clear();
    if (reader.take(len).read_to_end(bytes)? as u64) < len {
        return Err(ErrorKind::UnexpectedEof.into());
    }
    postcard::from_bytes(bytes).map_err(|_| nonsense())
}

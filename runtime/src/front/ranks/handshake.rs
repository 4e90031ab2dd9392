//! How rank 0 and a rank that connects to it prove to each other that they have the key, without
//! sending it.
//!
//! Rank 0 sends a nonce. The other sends its own nonce, its rank and its status, and rank 0 answers
//! with its status. Each of those two ends in an HMAC of all that went before it.

use std::collections::VecDeque;
use std::io::{self, ErrorKind, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::time::Duration;

use super::key::{Block, Key, nonce};

/// How long a rank waits for each answer before it connects again.
pub(super) const TIMEOUT: Duration = Duration::from_secs(2);
/// Beyond so many unfinished handshakes, the oldest is dropped.
const MAX_PENDING: usize = 256;

const BLOCK: usize = size_of::<Block>();
/// Two nonces, a rank and a status.
const CLAIM: usize = 2 * BLOCK + size_of::<u32>() + 1;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Status {
    Ready,
    /// It is downloading, say, and will come later.
    Busy,
}

impl Status {
    fn of(byte: u8) -> Self {
        if byte == Self::Ready as u8 {
            Self::Ready
        } else {
            Self::Busy
        }
    }
}

/// The connecting side. It gives rank 0's status, or `None` if that has another key.
pub(super) fn greet(
    mut stream: &TcpStream,
    key: &Key,
    rank: usize,
    status: Status,
) -> io::Result<Option<Status>> {
    stream.set_read_timeout(Some(TIMEOUT))?;
    let mut transcript = vec![0; BLOCK];
    stream.read_exact(&mut transcript)?;
    transcript.extend(nonce()?);
    transcript.extend((rank as u32).to_le_bytes());
    transcript.push(status as u8);
    transcript.extend(key.sign(&transcript));
    stream.write_all(&transcript[BLOCK..])?;

    let mut answer = [0; 1 + BLOCK];
    stream.read_exact(&mut answer)?;
    transcript.push(answer[0]);
    Ok(key
        .has_signed(&transcript, &answer[1..])
        .then(|| Status::of(answer[0])))
}

/// A rank that has proved itself.
pub(super) struct Peer {
    pub stream: TcpStream,
    pub rank: usize,
    pub status: Status,
}

/// Rank 0's side. It never blocks, so a connection that says nothing delays no other.
pub(super) struct Acceptor {
    pub listener: TcpListener,
    /// Whether any connection has had another key.
    pub has_refused: bool,
    key: Key,
    /// With what each has exchanged so far.
    pending: VecDeque<(TcpStream, Vec<u8>)>,
}

impl Acceptor {
    pub fn new(listener: TcpListener, key: Key) -> io::Result<Self> {
        listener.set_nonblocking(true)?;
        Ok(Self {
            listener,
            has_refused: false,
            key,
            pending: VecDeque::new(),
        })
    }

    /// Takes each handshake as far as it goes, and gives those that have succeeded.
    pub fn poll(&mut self, own: Status) -> Vec<Peer> {
        let arrivals = self
            .listener
            .incoming()
            .map_while(Result::ok)
            .take(MAX_PENDING / 4);
        self.pending.extend(arrivals.flat_map(challenge));
        self.pending
            .drain(..self.pending.len().saturating_sub(MAX_PENDING));

        let mut peers = Vec::new();
        for (stream, mut transcript) in std::mem::take(&mut self.pending) {
            let lacking = CLAIM + BLOCK - transcript.len();
            match (&stream).take(lacking as u64).read_to_end(&mut transcript) {
                Ok(read) if read == lacking => peers.extend(self.answer(stream, transcript, own)),
                Err(error) if error.kind() == ErrorKind::WouldBlock => {
                    self.pending.push_back((stream, transcript))
                }
                _ => {}
            }
        }
        peers
    }

    fn answer(
        &mut self,
        mut stream: TcpStream,
        mut transcript: Vec<u8>,
        own: Status,
    ) -> Option<Peer> {
        let (claim, tag) = transcript.split_at(CLAIM);
        if !self.key.has_signed(claim, tag) {
            self.has_refused = true;
            let _ = stream.write_all(&[0; 1 + BLOCK]);
            return None;
        }
        let rank = u32::from_le_bytes(*claim[2 * BLOCK..].first_chunk()?) as usize;
        let status = Status::of(claim[CLAIM - 1]);
        transcript.push(own as u8);
        transcript.extend(self.key.sign(&transcript));
        stream.write_all(&transcript[CLAIM + BLOCK..]).ok()?;
        Some(Peer {
            stream,
            rank,
            status,
        })
    }
}

fn challenge(mut stream: TcpStream) -> io::Result<(TcpStream, Vec<u8>)> {
    let nonce = nonce()?;
    stream.set_nonblocking(true)?;
    stream.write_all(&nonce)?;
    Ok((stream, nonce.to_vec()))
}

#[cfg(test)]
mod tests {
    use std::thread;

    use super::*;

    fn acceptor() -> Acceptor {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        Acceptor::new(listener, Key::new(b"secret", "job")).unwrap()
    }

    fn connect(acceptor: &Acceptor) -> TcpStream {
        TcpStream::connect(acceptor.listener.local_addr().unwrap()).unwrap()
    }

    /// What the connecting side learns, and the ranks that are let in.
    fn meet(acceptor: &mut Acceptor, key: Key) -> (Option<Status>, Vec<(usize, Status)>) {
        let stream = connect(acceptor);
        let rank = thread::spawn(move || greet(&stream, &key, 7, Status::Ready).unwrap());
        let mut peers = Vec::new();
        while !rank.is_finished() {
            peers.extend(
                acceptor
                    .poll(Status::Busy)
                    .iter()
                    .map(|peer| (peer.rank, peer.status)),
            );
        }
        (rank.join().unwrap(), peers)
    }

    #[test]
    fn only_the_same_secret_and_job_get_in() {
        let mut acceptor = acceptor();
        let met = meet(&mut acceptor, Key::new(b"secret", "job"));
        assert_eq!(met, (Some(Status::Busy), vec![(7, Status::Ready)]));
        assert!(!acceptor.has_refused);
        for key in [Key::new(b"guess", "job"), Key::new(b"secret", "other")] {
            assert_eq!(meet(&mut acceptor, key), (None, Vec::new()));
        }
        assert!(acceptor.has_refused);
    }

    #[test]
    fn idle_connections_are_bounded_and_keep_no_rank_out() {
        let mut acceptor = acceptor();
        let idle =
            (0..MAX_PENDING + 20).map(|_| (connect(&acceptor), acceptor.poll(Status::Ready)));
        let _idle = Vec::from_iter(idle);
        assert_eq!(acceptor.pending.len(), MAX_PENDING);
        assert_eq!(meet(&mut acceptor, Key::new(b"secret", "job")).1.len(), 1);
    }

    #[test]
    fn a_recorded_greeting_opens_no_other_connection() {
        let mut acceptor = acceptor();
        let claim = [[0; BLOCK], [1; BLOCK]]
            .concat()
            .into_iter()
            .chain([1, 0, 0, 0, 0]);
        let mut recorded = Vec::from_iter(claim);
        recorded.extend(acceptor.key.sign(&recorded));
        let mut stream = connect(&acceptor);
        stream.write_all(&recorded[BLOCK..]).unwrap();
        while !acceptor.has_refused {
            assert!(acceptor.poll(Status::Ready).is_empty());
        }
    }
}

//! The channels between ranks, made anew for each step.
//!
//! A rank owns its ends and drops them when it stops, so whoever waits for it stops too.

use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, channel};

use crate::Error;

/// Why a rank stopped.
#[derive(Debug)]
pub(super) enum Failure {
    Own(Error),
    PeerGone,
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Own(error)
    }
}

type Parcel = Arc<[f32]>;

/// One end of a channel in both directions.
pub(super) struct Link {
    sender: Sender<Parcel>,
    receiver: Receiver<Parcel>,
}

impl Link {
    fn pair() -> (Self, Self) {
        let ((to_right, from_left), (to_left, from_right)) = (channel(), channel());
        (
            Self {
                sender: to_right,
                receiver: from_right,
            },
            Self {
                sender: to_left,
                receiver: from_left,
            },
        )
    }

    fn send(&self, parcel: Parcel) -> Result<(), Failure> {
        self.sender.send(parcel).map_err(|_| Failure::PeerGone)
    }

    fn receive(&self) -> Result<Parcel, Failure> {
        self.receiver.recv().map_err(|_| Failure::PeerGone)
    }
}

/// A stage is a star around its first rank.
#[derive(Default)]
pub(super) struct Links {
    tp: usize,
    leader: Option<Link>,
    followers: Vec<Link>,
    previous_stage: Option<Link>,
    next_stage: Option<Link>,
}

impl Links {
    /// The links of `world` ranks in stages of `tp`.
    pub fn connect(world: usize, tp: usize) -> Vec<Self> {
        let mut all: Vec<Self> = (0..world)
            .map(|_| Self {
                tp,
                ..Self::default()
            })
            .collect();
        for rank in 0..world {
            if rank % tp > 0 {
                let (down, up) = Link::pair();
                all[rank - rank % tp].followers.push(down);
                all[rank].leader = Some(up);
            }
            if rank >= tp {
                let (forward, back) = Link::pair();
                all[rank - tp].next_stage = Some(forward);
                all[rank].previous_stage = Some(back);
            }
        }
        all
    }

    /// What each rank of the stage contributes, in rank order.
    pub fn exchange(&self, own: Parcel) -> Result<Vec<Parcel>, Failure> {
        if let Some(leader) = &self.leader {
            leader.send(own)?;
            return (0..self.tp).map(|_| leader.receive()).collect();
        }
        let received = self.followers.iter().map(Link::receive);
        let parts: Vec<_> = [Ok(own)]
            .into_iter()
            .chain(received)
            .collect::<Result<_, _>>()?;
        for follower in &self.followers {
            parts
                .iter()
                .try_for_each(|part| follower.send(part.clone()))?;
        }
        Ok(parts)
    }

    pub fn send(&self, parcel: Parcel) -> Result<(), Failure> {
        self.next_stage
            .as_ref()
            .ok_or(Failure::PeerGone)?
            .send(parcel)
    }

    pub fn receive(&self) -> Result<Parcel, Failure> {
        self.previous_stage
            .as_ref()
            .ok_or(Failure::PeerGone)?
            .receive()
    }
}

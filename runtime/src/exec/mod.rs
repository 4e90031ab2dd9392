//! What every back end shares: steps and replies, weight loading, the control channel and the tuner.

mod backend;
mod capacity;
mod channel;
mod collectives;
mod connection;
mod job;
pub(crate) mod launch;
mod reply;
pub(crate) mod step;
mod timing;
pub(crate) mod tune;
pub(crate) mod weights;

pub(crate) use self::backend::{Backend, Ranks};
pub(crate) use self::capacity::{Capacity, Places};
pub(crate) use self::channel::{Inbox, Office, Post, Route, wait_briefly};
pub(crate) use self::collectives::Collectives;
pub(crate) use self::connection::{Frame, Wire};
pub(crate) use self::job::Job;
pub(crate) use self::launch::slabs_of;
pub use self::launch::{Call, Collective, Launch, Packing, StepSize};
pub(crate) use self::reply::{Answer, Floats, Reply, Vote, answers};
pub(crate) use self::step::{Sample, Span, Step, wanted_rows};
pub use self::timing::Timing;

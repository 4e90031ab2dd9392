//! What every back end shares: steps and replies, weight loading, the control channel and the tuner.

mod backend;
mod capacity;
mod channel;
mod collectives;
mod connection;
mod job;
pub(crate) mod launch;
mod reply;
mod step;
mod timing;
pub(crate) mod tune;
pub(crate) mod weights;

pub(crate) use self::backend::{Backend, Executor};
pub(crate) use self::capacity::{
    CacheCapacity, CacheCosts, CacheGroup, CacheGroups, CapacityBounds,
};
pub(crate) use self::channel::{Channel, Inbox, Route, Router, wait_briefly};
pub(crate) use self::collectives::Collectives;
pub(crate) use self::connection::{Connection, Frame};
pub(crate) use self::job::Job;
pub use self::launch::Launch;
pub(crate) use self::reply::{ChunkOutput, Floats, RankOutput, Reply, answers};
pub(crate) use self::step::{BlockTable, LogitRow, Sample, SequenceChunk, Step, logit_row_indices};
pub use self::timing::Timing;

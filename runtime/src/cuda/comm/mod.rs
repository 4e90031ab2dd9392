//! Collectives between GPUs: NCCL, and our one-shot kernels between peers.

mod communicator;
mod peers;
mod warm_up;

pub(crate) use self::communicator::Communicator;

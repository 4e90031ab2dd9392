//! What the engine asks of the executor, and the executor of each rank's back end.

use super::capacity::CacheCapacity;
use super::reply::Reply;
use super::step::Step;
use crate::core::Result;

/// Every rank of one model. They own the weights and the cache's memory; the engine says which
/// pages and slots each sequence has.
pub(crate) trait Executor: Send {
    /// The engine uses the lowest numbers first.
    fn capacity(&self) -> CacheCapacity;

    /// Fails if a rank has.
    fn check(&self) -> Result<()> {
        Ok(())
    }

    /// Whether a step may be started while its chunks still [follow](super::SequenceChunk::follows) the last.
    fn fills_in_tokens(&self) -> bool {
        false
    }

    /// Hands over a step. Each rank runs its steps in order.
    fn start(&mut self, step: &Step) -> Result<()>;

    /// Hands over the edits of the newest step, which is `step`, if it [`Step::awaits_edits`].
    fn sample(&mut self, step: &Step) -> Result<()>;

    /// Waits for the oldest unfinished step, which is `step`, and returns each rank's reply.
    fn finish(&mut self, step: &Step) -> Result<Vec<Reply>>;
}

/// One rank, on one kind of device.
pub(crate) trait Backend: Send {
    fn capacity(&self) -> CacheCapacity;

    /// As for [`Executor`], if it is the only rank.
    fn fills_in_tokens(&self) -> bool {
        false
    }

    /// May get a step going, for which `run` then only waits.
    fn start(&mut self, _step: &Step) -> Result<()> {
        Ok(())
    }

    /// May go on with a step that `start` got, now that it has its edits.
    fn sample(&mut self, _step: &Step) -> Result<()> {
        Ok(())
    }

    fn run(&mut self, step: &Step) -> Result<Reply>;
}

//! What the engine asks of the executor, and the executor of each rank's back end.

use super::capacity::Places;
use super::reply::Reply;
use super::step::Step;
use crate::core::Result;

/// Every rank of one model. They own the weights and the cache's memory; the engine says which
/// places each sequence has.
pub(crate) trait Ranks: Send {
    /// The engine uses the lowest numbers first.
    fn places(&self) -> Places;

    /// Whether a step that [`Step::follows`] may be started.
    fn runs_ahead(&self) -> bool {
        false
    }

    /// Hands over a step. Each rank runs its steps in order.
    fn start(&mut self, step: &Step) -> Result<()>;

    /// Waits for the oldest unfinished step, which is `step`, and returns each rank's reply.
    fn finish(&mut self, step: &Step) -> Result<Vec<Reply>>;
}

/// One rank, on one kind of device.
pub(crate) trait Backend: Send {
    fn places(&self) -> Places;

    /// As for [`Ranks`], if it is the only rank.
    fn runs_ahead(&self) -> bool {
        false
    }

    /// May get a step going, for which `run` then only waits.
    fn start(&mut self, _step: &Step) -> Result<()> {
        Ok(())
    }

    fn run(&mut self, step: &Step) -> Result<Reply>;
}

//! What a rank needs to load, beside its program.

use super::capacity::{CacheGroups, CapacityBounds};
use super::channel::Channel;
use crate::checkpoint::Checkpoint;
use crate::core::{Device, Options, Result};
use crate::exec::weights::WeightSource;
use crate::graph::Record;

#[derive(Clone)]
pub(crate) struct Job {
    pub checkpoint: Checkpoint,
    pub options: Options,
    pub device: Device,
    pub bounds: CapacityBounds,
    pub cache_groups: CacheGroups,
    /// The most positions in a sequence.
    pub context: usize,
    /// As in [`Record::short_context`].
    pub short_context: Option<usize>,
}

impl Job {
    /// Where a rank's weight buffers come from. Only the first rank shows its progress.
    pub fn weights(&self, outline: &Record, channel: Option<&Channel>) -> Result<WeightSource<'_>> {
        let shows = self.options.progress && channel.is_none_or(|channel| channel.address == 0);
        WeightSource::new(
            &self.checkpoint,
            &Vec::from_iter(&outline.weight_buffers),
            shows,
        )
    }
}

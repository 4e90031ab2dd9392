//! What a rank needs to load, beside its program.

use super::capacity::Capacity;
use super::channel::Post;
use crate::checkpoint::Checkpoint;
use crate::core::{Device, Options, Result};
use crate::exec::weights::WeightSource;
use crate::graph::Record;

#[derive(Clone)]
pub(crate) struct Job {
    pub checkpoint: Checkpoint,
    pub options: Options,
    pub device: Device,
    pub capacity: Capacity,
}

impl Job {
    /// Where a rank's slabs come from. Only the first rank shows its progress.
    pub fn weights(&self, outline: &Record, post: Option<&Post>) -> Result<WeightSource<'_>> {
        let shows = self.options.progress && post.is_none_or(|post| post.address == 0);
        WeightSource::new(&self.checkpoint, &Vec::from_iter(&outline.slabs), shows)
    }
}

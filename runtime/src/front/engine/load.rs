//! From a checkpoint and options to a running back end.

use super::Engine;
use crate::checkpoint::Checkpoint;
use crate::core::{Error, Options, Result};
use crate::front::load::start_ranks;
use crate::graph::Architecture;

impl Engine {
    /// Loads a checkpoint with whichever of `architectures` serves its `model_type`.
    ///
    /// Under a launcher, every process calls this with the same mapping. It returns on rank 0, and
    /// on the others it serves that rank's engine and then ends the process.
    pub fn load(
        checkpoint: &Checkpoint,
        architectures: &[&Architecture],
        options: &Options,
    ) -> Result<Self> {
        let architecture = Architecture::serving(checkpoint.config(), architectures)?;
        architecture.expect_kind(checkpoint.config(), &["causal_lm"], "generates no text")?;
        if options.role.is_headless && options.drafts > 0 {
            return Err(Error::Request(
                "a model that gives hidden states cannot draft".into(),
            ));
        }
        let (executor, summary, groups) = start_ranks(checkpoint, architectures, options)?;
        let generation = checkpoint.generation_config();
        Ok(Self {
            processors: generation
                .map(|it| it.processors)
                .map_err(|error| error.to_string()),
            ..Self::new(executor, summary, &groups, options)
        })
    }
}

//! Chooses among an operation's tactics by measuring them, across ranks. It knows no device.

pub(crate) mod cache;
mod choices;
mod round;
mod task;
#[cfg(test)]
mod tests;

use indicatif::ProgressBar;

use crate::core::{Result, Tuned, Tuning, progress};
use crate::exec::{Executor, Step};

pub use self::cache::check_tuning_cache;
pub(crate) use self::choices::{Choices, Key, Platform};
pub(crate) use self::round::{Subject, tune};
pub(crate) use self::task::Operation;

/// The first of every operation's tactics: what runs without a cache.
pub(crate) const DEFAULT: &str = "default";

/// Runs a model's steps for tuning, and collects what the ranks report.
pub(crate) struct TuningRun<'a> {
    pub executor: &'a mut dyn Executor,
    tuning: Tuning,
    progress: ProgressBar,
    found: Vec<Tuned>,
}

impl<'a> TuningRun<'a> {
    pub fn new(executor: &'a mut dyn Executor, tuning: Tuning, steps: usize, shows: bool) -> Self {
        Self {
            executor,
            tuning,
            progress: progress::bar("tuning {wide_bar} {pos}/{len} {msg}", steps, shows),
            found: Vec::new(),
        }
    }

    pub fn visit(&mut self, label: String, step: Step) -> Result<()> {
        self.progress.set_message(label);
        let step = Step {
            tuning: Some(self.tuning),
            ..step
        };
        // Later steps may use what this one measures.
        self.tuning.again = false;
        self.executor.start(&step)?;
        for tuned in self
            .executor
            .finish(&step)?
            .into_iter()
            .flat_map(|it| it.tuned)
        {
            let is_known = |known: &Tuned| {
                (&known.operation, &known.shape) == (&tuned.operation, &tuned.shape)
                    && known.ranks == tuned.ranks
            };
            if !self.found.iter().any(is_known) {
                self.found.push(tuned);
            }
        }
        self.progress.inc(1);
        Ok(())
    }

    pub fn finish(self) -> Vec<Tuned> {
        self.found
    }
}

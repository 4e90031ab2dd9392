//! A compiled `.model` file, and what its generated code implements.

use super::program::Program;
use super::recorder::Recorder;
use crate::checkpoint::{Checkpoint, ConfigFile};
use crate::core::{Error, Options, Result};
use crate::graph::model::{Loader, TokenAxis};

/// A compiled `.model` file.
#[derive(Clone)]
pub struct Architecture {
    /// The name after `model`.
    pub name: &'static str,
    /// The `model_type` in the `config.json` of its checkpoints, or diffusers' `_class_name`.
    pub model_type: &'static str,
    /// Those after the first, where the `model` line names several.
    #[doc(hidden)]
    pub other_types: &'static [&'static str],
    /// As on the `model` line.
    #[doc(hidden)]
    pub kind: &'static str,
    /// The names of its preset's entries.
    #[doc(hidden)]
    pub entries: &'static [&'static str],
    /// Only a model of dense batches has the list.
    #[doc(hidden)]
    pub token_axes: Option<&'static [TokenAxis]>,
    #[doc(hidden)]
    pub load: fn(&ConfigFile, &Loader) -> Result<Box<dyn Model>>,
}

/// One rank's model, at one config's sizes.
pub trait Model: Send + Sync {
    fn record(&self, entry: &str, cx: &Recorder) -> Result<()>;

    fn schedule(&self, _: Arguments) -> Result<Schedule> {
        Ok(Schedule::default())
    }
}

/// Those of the sampling loop.
#[derive(Clone, Copy)]
pub struct Arguments {
    pub steps: i64,
    pub height: i64,
    pub width: i64,
    pub frames: i64,
}

/// What they mean for a diffusion model.
#[derive(Default, PartialEq)]
pub struct Schedule {
    /// Of token axes.
    pub lengths: Vec<(&'static str, i64)>,
    /// Where Euler's evenly spaced sigmas end, if not at the scheduler's least.
    pub last_sigma: Option<f64>,
    /// What dynamic shifting shifts by, if not by the scheduler's line through the token counts.
    pub mu: Option<f64>,
}

impl Architecture {
    /// The one among `architectures` that a config asks for.
    #[doc(hidden)]
    pub fn serving<'a>(config: &ConfigFile, architectures: &[&'a Self]) -> Result<&'a Self> {
        let found = config.first::<String>(&["model_type", "_class_name"])?;
        let (key, name) = found.ok_or_else(|| config.missing("model_type", &[]))?;
        let found = architectures
            .iter()
            .find(|known| known.model_types().any(|it| it == name));
        let found = found.copied().ok_or_else(|| {
            let known: Vec<_> = architectures
                .iter()
                .flat_map(|known| known.model_types())
                .collect();
            let cause =
                format!("no architecture serves the {key} {name:?}; this build has {known:?}");
            Error::file(config.path(), cause)
        })?;
        // transformers reads this key for any language model, and lets tokens see later ones.
        if !found.is_dense() && config.get("text_config?.is_causal")? == Some(false) {
            return Err(config
                .text()?
                .mismatch("is_causal", "true, since only causal attention is run"));
        }
        Ok(found)
    }

    /// Refuses a config that none of `architectures` can run, without a look at any weight.
    #[doc(hidden)]
    pub fn check_config(checkpoint: &Checkpoint, architectures: &[&Self]) -> Result<()> {
        Program::whole(checkpoint, architectures, &Options::default()).map(drop)
    }

    /// Each `model_type` or `_class_name` that it serves.
    pub fn model_types(&self) -> impl Iterator<Item = &'static str> {
        [self.model_type]
            .into_iter()
            .chain(self.other_types.iter().copied())
    }

    /// The `complaint` says what the other kinds fail to do.
    pub(crate) fn expect_kind(
        &self,
        config: &ConfigFile,
        kinds: &[&str],
        complaint: &str,
    ) -> Result<()> {
        match kinds.contains(&self.kind) {
            true => Ok(()),
            false => Err(Error::file(
                config.path(),
                format!(
                    "{} is of the kind `{}`, which {complaint}",
                    self.name, self.kind
                ),
            )),
        }
    }

    /// Whether a [`crate::Denoiser`] runs it.
    pub fn is_diffusion(&self) -> bool {
        self.kind == "diffusion"
    }

    /// Whether a [`crate::Runner`] runs it, and not an [`crate::Engine`].
    pub fn is_dense(&self) -> bool {
        self.token_axes.is_some()
    }
}

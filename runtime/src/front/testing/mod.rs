//! Checks for a model or a layer of your own, on random weights. `docs/rust.md` is the guide.

mod trial;

use crate::checkpoint::{Checkpoint, ConfigFile};
use crate::core::mapping::Mapping;
use crate::core::{Device, Error, Result};
use crate::graph::model::Loader;
use crate::graph::{Architecture, Model};

pub(crate) use self::trial::Trial;

/// The tokens of each step: a prompt, then decoding.
const STEPS: [usize; 4] = [13, 1, 1, 1];
/// Each `(tp, pp)` that is tried. Few sizes are multiples of both 3 and 4.
const DEGREES: [(usize, usize); 5] = [(2, 1), (3, 1), (4, 1), (1, 2), (2, 2)];
/// The relative L2 error that another order of additions may cause in f32.
const TOLERANCE: f64 = 1e-4;

/// What can be checked: an [`Architecture`] or a [`Block`](crate::layer::Block).
pub trait Subject {
    #[doc(hidden)]
    fn model(&self, config: &ConfigFile, at: Loader) -> Result<Box<dyn Model>>;
}

impl Subject for Architecture {
    fn model(&self, config: &ConfigFile, at: Loader) -> Result<Box<dyn Model>> {
        (self.load)(config, &at)
    }
}

/// Compares runs with that of one CPU rank. Each is a prompt of 13 tokens and three steps of
/// decoding in f32, and may differ by a relative L2 error of 1e-4.
pub struct Check {
    checkpoint: Checkpoint,
    device: Device,
}

impl Check {
    /// Checks at the sizes in this text of a `config.json`.
    pub fn new(config: &str) -> Result<Self> {
        Ok(Self {
            checkpoint: Checkpoint::random(config)?,
            device: Device::Cpu,
        })
    }

    /// Makes the runs that are compared on this device. Ranks share one GPU, as one stage.
    pub fn on(self, device: Device) -> Self {
        Self { device, ..self }
    }

    /// Fails unless splitting leaves the output as it is. It tries 2, 3 and 4 tensor-parallel
    /// ranks, and 2 stages of 1 and of 2 ranks, and returns the mappings that the subject allows.
    pub fn split(&self, subject: &dyn Subject) -> Result<Vec<Mapping>> {
        let expected = self.expected(subject)?;
        let (mut checked, mut refusal) = (Vec::new(), None);
        for (tp, pp) in DEGREES {
            if pp > 1 && self.device != Device::Cpu {
                continue;
            }
            let mapping = Mapping::default().with_degrees(tp, pp);
            match Trial::new(subject, &self.checkpoint, &mapping) {
                // Too many ranks for an axis or for the layers.
                Err(error @ Error::Request(_)) => _ = refusal.get_or_insert(error),
                trial => {
                    let what = format!("the output at tp={tp} pp={pp}");
                    let found = trial.and_then(|trial| trial.run(self.device, &STEPS));
                    let failed = |cause| Error::Model(format!("at tp={tp} pp={pp}: {cause}"));
                    self.compare(&what, &found.map_err(failed)?, &expected)?;
                    checked.push(mapping);
                }
            }
        }
        refusal
            .filter(|_| checked.is_empty())
            .map_or(Ok(checked), Err)
    }

    /// Fails unless `subject` gives what `reference` gives, both unsplit. The reference is an
    /// unfused twin, another way to write the same maths, or for a GPU the subject itself.
    pub fn same(&self, subject: &dyn Subject, reference: &dyn Subject) -> Result<()> {
        let found = self.unsplit(subject, self.device)?;
        self.compare("the output", &found, &self.expected(reference)?)
    }

    fn unsplit(&self, subject: &dyn Subject, device: Device) -> Result<Vec<f32>> {
        Trial::new(subject, &self.checkpoint, &Mapping::default())?.run(device, &STEPS)
    }

    fn expected(&self, reference: &dyn Subject) -> Result<Vec<f32>> {
        let output = self.unsplit(reference, Device::Cpu)?;
        let fault = if output.iter().any(|value| !value.is_finite()) {
            "is not finite"
        } else if output.iter().all(|&value| value == 0.0) {
            "is all zeros"
        } else {
            return Ok(output);
        };
        Err(Error::Model(format!(
            "the reference's output {fault}, so a comparison would show nothing"
        )))
    }

    fn compare(&self, what: &str, found: &[f32], expected: &[f32]) -> Result<()> {
        let error = relative_error(found, expected);
        let fault = if found.len() != expected.len() {
            format!("it has {} numbers, not {}", found.len(), expected.len())
        } else if error <= TOLERANCE {
            return Ok(());
        } else {
            format!("its relative error is {error:.1e} (limit {TOLERANCE:.0e})")
        };
        Err(Error::Model(format!(
            "{what} on {} differs from that of the reference on one CPU rank: {fault}",
            self.device
        )))
    }
}

/// In the L2 norm. It is infinite where the lengths differ.
#[doc(hidden)]
pub fn relative_error(found: &[f32], expected: &[f32]) -> f64 {
    if found.len() != expected.len() {
        return f64::INFINITY;
    }
    let square = |value: f32| f64::from(value).powi(2);
    let distance: f64 = found.iter().zip(expected).map(|(a, b)| square(a - b)).sum();
    let size: f64 = expected.iter().copied().map(square).sum();
    (distance / size.max(f64::MIN_POSITIVE)).sqrt()
}

/// Two [`Block`](crate::layer::Block)s with one body: `twins!(module, |call| ..)`. The first sees
/// the items of a generated module, and the second those of its `unfused` twin.
#[macro_export]
#[doc(hidden)]
macro_rules! twins {
    ($($module:ident)::+, $body:expr $(,)?) => {
        [
            {
                use $($module)::+::*;
                $crate::layer::Block::new($body)
            },
            {
                use $($module)::+::unfused::*;
                $crate::layer::Block::new($body)
            },
        ]
    };
}

#[doc(inline)]
pub use twins;

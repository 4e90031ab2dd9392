//! The ways to stretch RoPE over a longer context that have settings of their own.

use std::f64::consts::TAU;

use super::CONTEXT;
use crate::checkpoint::ConfigFile;
use crate::core::Result;

const ORIGINAL_CONTEXT: &str = "original_max_position_embeddings";

/// Slows the long waves, keeps the short ones, and blends those between.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Llama3 {
    pub factor: f64,
    low_freq_factor: f64,
    high_freq_factor: f64,
    pub original_context: f64,
}

impl Llama3 {
    pub fn read(config: &ConfigFile, section: &ConfigFile) -> Result<Self> {
        let settings = Self {
            factor: require_positive(section, "factor")?,
            low_freq_factor: require_positive(section, "low_freq_factor")?,
            high_freq_factor: require_positive(section, "high_freq_factor")?,
            original_context: original_context(config, section)?,
        };
        if settings.high_freq_factor < settings.low_freq_factor {
            return Err(section.mismatch("high_freq_factor", "at least `low_freq_factor`"));
        }
        Ok(settings)
    }

    pub fn scale(&self, frequency: f32) -> f32 {
        let (low, high) = (self.low_freq_factor, self.high_freq_factor);
        // PyTorch divides a scalar by a tensor through the reciprocal.
        let wavelength = frequency.recip() * TAU as f32;
        if wavelength >= (self.original_context / low) as f32 {
            frequency / self.factor as f32
        } else if wavelength < (self.original_context / high) as f32 {
            frequency
        } else {
            let turns = wavelength.recip() * self.original_context as f32;
            let kept = (turns - low as f32) / (high - low) as f32;
            (1.0 - kept) * frequency / self.factor as f32 + kept * frequency
        }
    }
}

/// Slows the pairs that turn fewer than `beta_slow` times in the original context, keeps those
/// that turn more than `beta_fast` times, and blends those between.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Yarn {
    pub factor: f64,
    pub original_context: f64,
    beta_fast: f64,
    beta_slow: f64,
    truncate: bool,
    pub magnitude: f64,
}

impl Yarn {
    pub fn read(config: &ConfigFile, section: &ConfigFile) -> Result<Self> {
        let original_context = original_context(config, section)?;
        let factor = stretch(config, section, original_context)?;
        // For these keys transformers takes zero to mean absent.
        let nonzero = |key| match section.get::<f64>(key)? {
            Some(0.0) => Ok(None),
            _ => positive(section, key),
        };
        let growth = |mscale: f64| 0.1 * mscale * factor.max(1.0).ln() + 1.0;
        let usual_magnitude = match (nonzero("mscale")?, nonzero("mscale_all_dim")?) {
            (Some(mscale), Some(all_dim)) => growth(mscale) / growth(all_dim),
            _ => growth(1.0),
        };
        Ok(Self {
            factor,
            original_context,
            beta_fast: nonzero("beta_fast")?.unwrap_or(32.0),
            beta_slow: nonzero("beta_slow")?.unwrap_or(1.0),
            truncate: section
                .get("truncate")?
                .unwrap_or(!section.is_null(&["truncate"])),
            magnitude: positive(section, "attention_factor")?.unwrap_or(usual_magnitude),
        })
    }

    /// From 0 for a pair that is kept to 1 for one that is slowed in full.
    pub fn ramp(&self, pair: usize, width: usize, theta: f64) -> f32 {
        let width = width as f64;
        let pair_turning =
            |turns: f64| width * (self.original_context / (turns * TAU)).ln() / (2.0 * theta.ln());
        let (mut low, mut high) = (pair_turning(self.beta_fast), pair_turning(self.beta_slow));
        if self.truncate {
            (low, high) = (low.floor(), high.ceil());
        }
        let (low, high) = (low.max(0.0), high.min(width - 1.0));
        let length = if low == high { 0.001 } else { high - low };
        ((pair as f32 - low as f32) / length as f32).clamp(0.0, 1.0)
    }
}

/// Slows each pair by a factor of its own.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct LongRope {
    /// For a sequence within the original context, and for a longer one.
    pub factors: [Vec<f64>; 2],
    pub original_context: f64,
    pub magnitude: f64,
}

impl LongRope {
    pub fn read(config: &ConfigFile, section: &ConfigFile) -> Result<Self> {
        let original_context = original_context(config, section)?;
        let factors: [Vec<f64>; 2] = [
            section.require("short_factor")?,
            section.require("long_factor")?,
        ];
        for (key, list) in ["short_factor", "long_factor"].into_iter().zip(&factors) {
            if list.len() != factors[0].len() || !list.iter().copied().all(is_positive) {
                return Err(section.mismatch(key, "a positive number for each pair"));
            }
        }
        let growth =
            stretch(config, section, original_context)?.max(1.0).ln() / original_context.ln();
        let magnitude = positive(section, "attention_factor")?.unwrap_or((1.0 + growth).sqrt());
        Ok(Self {
            factors,
            original_context,
            magnitude,
        })
    }
}

/// How many times longer the context is than the original one.
fn stretch(config: &ConfigFile, section: &ConfigFile, original_context: f64) -> Result<f64> {
    match positive(section, "factor")? {
        Some(factor) => Ok(factor),
        None => Ok(require_positive(config, CONTEXT)? / original_context),
    }
}

fn original_context(config: &ConfigFile, section: &ConfigFile) -> Result<f64> {
    match positive(config, ORIGINAL_CONTEXT)?.or(positive(section, ORIGINAL_CONTEXT)?) {
        Some(context) => Ok(context),
        None => require_positive(config, CONTEXT),
    }
}

pub(super) fn is_positive(number: f64) -> bool {
    number > 0.0 && (number as f32).is_normal()
}

pub(super) fn positive(settings: &ConfigFile, key: &str) -> Result<Option<f64>> {
    match settings.get::<f64>(key)? {
        Some(number) if !is_positive(number) => {
            Err(settings.mismatch(key, "a positive, finite number"))
        }
        number => Ok(number),
    }
}

pub(super) fn require_positive(settings: &ConfigFile, key: &str) -> Result<f64> {
    positive(settings, key)?.ok_or_else(|| settings.error_at(key, "is missing"))
}

//! Rotary position embeddings: their settings in a config, and the frequencies that follow.

use std::f64::consts::TAU;

use crate::checkpoint::{ConfigFile, ConfigValue};
use crate::core::{Error, Result};

const CONTEXT: &str = "max_position_embeddings";
const FULL_ATTENTION: &str = "full_attention";
const ORIGINAL_CONTEXT: &str = "original_max_position_embeddings";

/// The rotary settings of a config, in either spelling.
#[derive(Clone, Debug, PartialEq)]
pub struct Rope {
    theta: f64,
    /// Whether `rope_parameters` gives the base, and not a key beside it.
    has_own_theta: bool,
    scaling: Scaling,
    part: Part,
}

/// How much of a head rotates, from its start.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Part {
    /// What the config says. Some architectures heed it and others do not, so the model must choose.
    Share(f64),
    Width(i64),
}

#[derive(Clone, Debug, PartialEq)]
enum Scaling {
    None,
    Linear {
        factor: f64,
    },
    /// Within the trained length it changes nothing. Past it, a key's angle would depend on how the
    /// prompt was divided into steps.
    Dynamic {
        trained: usize,
    },
    Llama3(Llama3),
    Yarn(Yarn),
    LongRope(LongRope),
    /// Only this share of the pairs rotates, at the frequencies that they have in a whole head.
    Proportional {
        share: f64,
        factor: f64,
    },
}

impl Rope {
    /// Rotates only the first `width` elements of a head, whatever the config says.
    pub fn over(&self, width: i64) -> Self {
        Self {
            part: Part::Width(width),
            ..self.clone()
        }
    }

    /// Takes this base, unless `rope_parameters` has one.
    #[doc(hidden)]
    pub fn with_base(self, theta: f64) -> Result<Self> {
        match self.has_own_theta {
            true => Ok(self),
            false if is_positive(theta) => Ok(Self { theta, ..self }),
            false => Err(Error::Model(format!(
                "rotary positions need a positive base, not {theta}"
            ))),
        }
    }

    /// The most positions for which the frequencies hold, if there is a limit.
    pub(crate) fn limit(&self) -> Option<usize> {
        match self.scaling {
            Scaling::Dynamic { trained } => Some(trained),
            _ => None,
        }
    }

    /// How many elements of a head rotate.
    pub(crate) fn rotary_width(&self, head_width: usize) -> Result<usize> {
        let width = match self.part {
            Part::Share(1.0) => head_width as i64,
            Part::Share(share) => {
                return Err(Error::Model(format!(
                    "the config's `partial_rotary_factor` or `rotary_pct` is {share}, but the model's `rotate` has no `width`"
                )));
            }
            Part::Width(width) => width,
        };
        if let Scaling::LongRope(LongRope {
            factors: [short, _],
            ..
        }) = &self.scaling
            && 2 * short.len() as i64 != width
        {
            return Err(Error::Model(format!(
                "LongRoPE has {} factors, but {width} elements rotate",
                short.len()
            )));
        }
        match usize::try_from(width) {
            Ok(width) if width <= head_width && width % 2 == 0 => Ok(width),
            _ => Err(Error::Model(format!(
                "rotary positions need an even width within the head's {head_width}, not {width}"
            ))),
        }
    }

    /// The angle per position of each pair, where this many elements rotate.
    ///
    /// Every step rounds to f32 where transformers does, since far positions magnify the last bit.
    pub(crate) fn frequencies(&self, width: usize) -> Vec<f32> {
        let frequency = |pair: usize| {
            let period = (self.theta as f32).powf((2 * pair) as f32 / width as f32);
            match &self.scaling {
                Scaling::None | Scaling::Dynamic { .. } => period.recip(),
                Scaling::Linear { factor } => period.recip() / *factor as f32,
                Scaling::Llama3(llama3) => llama3.scale(period.recip()),
                Scaling::LongRope(long) => (long.factors[0][pair] as f32 * period).recip(),
                &Scaling::Proportional { share, .. }
                    if pair >= (share * width as f64 / 2.0) as usize =>
                {
                    0.0
                }
                Scaling::Proportional { factor, .. } => period.recip() / *factor as f32,
                Scaling::Yarn(yarn) => {
                    let kept = 1.0 - yarn.ramp(pair, width, self.theta);
                    (yarn.factor as f32 * period).recip() * (1.0 - kept) + period.recip() * kept
                }
            }
        };
        (0..width / 2).map(frequency).collect()
    }

    /// With LongRoPE: the longest sequence that has these settings, and those of a longer one.
    pub(crate) fn past_short_context(&self) -> Option<(usize, Self)> {
        let mut longer = self.clone();
        let Scaling::LongRope(long) = &mut longer.scaling else {
            return None;
        };
        long.factors.reverse();
        Some((long.original_context as usize, longer))
    }

    /// What multiplies cos and sin.
    pub(crate) fn magnitude(&self) -> f32 {
        match &self.scaling {
            Scaling::Yarn(Yarn { magnitude, .. })
            | Scaling::LongRope(LongRope { magnitude, .. }) => *magnitude as f32,
            _ => 1.0,
        }
    }

    /// How many positions the scaling makes of a config's `max_position_embeddings`.
    pub(crate) fn extend_context(&self, stated: usize) -> usize {
        let stretched = match &self.scaling {
            Scaling::Linear { factor } => stated as f64 * factor,
            Scaling::Yarn(yarn) => yarn.original_context * yarn.factor,
            // The configs of the others state the context in full.
            _ => return stated,
        };
        stated.max(stretched as usize)
    }
}

impl ConfigValue for Rope {
    /// The key is `rope`, or `rope:` and a type of layer.
    fn read(config: &ConfigFile, key: &str) -> Result<Option<Self>> {
        let section = match key.split_once(':') {
            Some((_, layer_type)) => section_for(config, layer_type)?,
            None => config.section("rope_parameters")?,
        };
        let (mut theta, mut share) = (10_000.0, 1.0);
        for settings in [config].into_iter().chain(&section) {
            for key in ["rotary_emb_base", "rope_theta"] {
                theta = positive(settings, key)?.unwrap_or(theta);
            }
            for key in ["rotary_pct", "partial_rotary_factor"] {
                share = settings.get(key)?.unwrap_or(share);
                if !(0.0..=1.0).contains(&share) {
                    return Err(settings.mismatch(key, "a share from 0 to 1"));
                }
            }
        }
        let scaling = match &section {
            Some(section) => Scaling::read(config, section, share)?,
            None => Scaling::None,
        };
        if let Scaling::Proportional { .. } = scaling {
            share = 1.0;
        }
        Ok(Some(Self {
            theta,
            has_own_theta: section.is_some_and(|it| it.json("rope_theta").is_some()),
            scaling,
            part: Part::Share(share),
        }))
    }
}

/// As in transformers, the older `rope_scaling` speaks only of the layers without a window.
fn section_for(config: &ConfigFile, layer_type: &str) -> Result<Option<ConfigFile>> {
    let own = |key, flat_applies: bool| match config.object(key)? {
        Some(section) if nested_key(&section).is_some() => section.object(layer_type),
        flat => Ok(flat.filter(|_| flat_applies)),
    };
    let both = [
        own("rope_parameters", true)?,
        own("rope_scaling", layer_type == FULL_ATTENTION)?,
    ];
    Ok(both.into_iter().flatten().reduce(ConfigFile::updated))
}

fn nested_key(section: &ConfigFile) -> Option<&str> {
    section
        .keys()
        .find(|key| section.json(key).is_some_and(|value| value.is_object()))
}

impl Scaling {
    fn read(config: &ConfigFile, section: &ConfigFile, share: f64) -> Result<Self> {
        if let Some(key) = nested_key(section) {
            let wanted = "a plain value, since the model has one `Rope` for all types of layer";
            return Err(section.mismatch(key, wanted));
        }
        let key = match section.json("rope_type") {
            Some(_) => "rope_type",
            None => "type",
        };
        let kind = match section.get::<String>(key)? {
            Some(kind) => kind,
            None if section.json("factor").is_none() => return Ok(Self::None),
            None => return Err(section.error_at("rope_type", "is missing")),
        };
        section.one_of(
            key,
            &kind,
            &[
                "default",
                "dynamic",
                "linear",
                "llama3",
                "longrope",
                "proportional",
                "su",
                "yarn",
            ],
        )?;
        Ok(match kind.as_str() {
            "dynamic" => Self::Dynamic {
                trained: require_positive(config, CONTEXT)? as usize,
            },
            "linear" => Self::Linear {
                factor: require_positive(section, "factor")?,
            },
            "llama3" => Self::Llama3(Llama3::read(config, section)?),
            "longrope" | "su" => Self::LongRope(LongRope::read(config, section)?),
            // Early Phi-3 configs call it so.
            "yarn" if section.json("long_factor").is_some() => {
                Self::LongRope(LongRope::read(config, section)?)
            }
            "proportional" => Self::Proportional {
                share,
                factor: positive(section, "factor")?.unwrap_or(1.0),
            },
            "yarn" => Self::Yarn(Yarn::read(config, section)?),
            _ => Self::None,
        })
    }
}

/// Slows the long waves, keeps the short ones, and blends those between.
#[derive(Clone, Debug, PartialEq)]
struct Llama3 {
    factor: f64,
    low_freq_factor: f64,
    high_freq_factor: f64,
    original_context: f64,
}

impl Llama3 {
    fn read(config: &ConfigFile, section: &ConfigFile) -> Result<Self> {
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

    fn scale(&self, frequency: f32) -> f32 {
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
struct Yarn {
    factor: f64,
    original_context: f64,
    beta_fast: f64,
    beta_slow: f64,
    truncate: bool,
    magnitude: f64,
}

impl Yarn {
    fn read(config: &ConfigFile, section: &ConfigFile) -> Result<Self> {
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
    fn ramp(&self, pair: usize, width: usize, theta: f64) -> f32 {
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
struct LongRope {
    /// For a sequence within the original context, and for a longer one.
    factors: [Vec<f64>; 2],
    original_context: f64,
    magnitude: f64,
}

impl LongRope {
    fn read(config: &ConfigFile, section: &ConfigFile) -> Result<Self> {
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

fn is_positive(number: f64) -> bool {
    number > 0.0 && (number as f32).is_normal()
}

fn positive(settings: &ConfigFile, key: &str) -> Result<Option<f64>> {
    match settings.get::<f64>(key)? {
        Some(number) if !is_positive(number) => {
            Err(settings.mismatch(key, "a positive, finite number"))
        }
        number => Ok(number),
    }
}

fn require_positive(settings: &ConfigFile, key: &str) -> Result<f64> {
    positive(settings, key)?.ok_or_else(|| settings.error_at(key, "is missing"))
}

/// The longest sequence that the model is made for, if its config says.
pub(crate) fn context_limit(config: &ConfigFile) -> Result<Option<usize>> {
    let config = &config.text()?;
    match config.get::<i64>(CONTEXT)? {
        None => Ok(None),
        Some(..=0) => Err(config.mismatch(CONTEXT, "a positive integer")),
        Some(stated) => {
            let rope: Rope = config.require(&format!("rope:{FULL_ATTENTION}"))?;
            Ok(Some(rope.extend_context(stated as usize)))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(entries: &str) -> Result<Rope> {
        ConfigFile::parse("config.json".as_ref(), &format!("{{{entries}}}"))?.require("rope")
    }

    /// The expected values are those of `LlamaRotaryEmbedding` in transformers 5.27.
    #[track_caller]
    fn check(parameters: &str, frequencies: [f32; 12], magnitude: f32) {
        let rope = read(&format!(r#""rope_parameters": {{{parameters}}}"#)).unwrap();
        let actual = rope.frequencies(24);
        // `powf` may differ in the last bit between maths libraries.
        let close = |(a, b): (&f32, f32)| a.to_bits().abs_diff(b.to_bits()) <= 1;
        assert_eq!(actual.len(), 12);
        assert!(actual.iter().zip(frequencies).all(close), "{actual:?}");
        assert_eq!(rope.magnitude(), magnitude);
    }

    #[test]
    fn a_partial_rotation_needs_the_model_to_give_its_width() {
        let rope = read(r#""partial_rotary_factor": 0.5"#).unwrap();
        assert!(
            rope.rotary_width(8)
                .unwrap_err()
                .to_string()
                .contains("no `width`")
        );
        assert_eq!(rope.over(4).rotary_width(8).unwrap(), 4);
        assert!(
            [3, 10, -2]
                .iter()
                .all(|&width| rope.over(width).rotary_width(8).is_err())
        );
    }

    #[test]
    #[rustfmt::skip]
    fn every_kind_matches_transformers() {
        check(
            r#""rope_type": "default", "rope_theta": 5000"#,
            [1.0, 0.49175918, 0.2418271, 0.11892071, 0.058480352, 0.028758254, 0.014142136,
             0.0069545265, 0.0034199513, 0.0016817928, 0.00082703726, 0.00040670307],
            1.0,
        );
        check(
            r#""rope_type": "linear", "rope_theta": 5000, "factor": 3"#,
            [0.33333334, 0.16391973, 0.08060903, 0.039640237, 0.019493451, 0.009586085,
             0.004714045, 0.0023181755, 0.0011399838, 0.0005605976, 0.00027567908, 0.0001355677],
            1.0,
        );
        check(
            r#""rope_type": "llama3", "rope_theta": 500000, "factor": 8, "low_freq_factor": 1,
               "high_freq_factor": 4, "original_max_position_embeddings": 8192"#,
            [1.0, 0.33503163, 0.11224619, 0.03760603, 0.012599208, 0.004221135, 0.000524846,
             5.92258e-05, 1.9842508e-05, 6.6478697e-06, 2.2272475e-06, 7.4619794e-07],
            1.0,
        );
        check(
            r#""rope_type": "yarn", "factor": 40, "original_max_position_embeddings": 4096"#,
            [1.0, 0.4641589, 0.21544345, 0.1, 0.0388733, 0.014542434, 0.0051249997,
             0.0016245564, 0.00040395648, 2.5e-05, 1.1603974e-05, 5.3860854e-06],
            1.3688879,
        );
        check(
            r#""rope_type": "yarn", "factor": 40, "original_max_position_embeddings": 4096,
               "mscale": 1, "mscale_all_dim": 0.5, "beta_fast": 16, "beta_slow": 2,
               "truncate": false"#,
            [1.0, 0.4641589, 0.21544345, 0.1, 0.046415884, 0.020227687, 0.005790104,
             0.0010171343, 5.3860855e-05, 2.5e-05, 1.1603974e-05, 5.3860854e-06],
            1.155722,
        );
    }

    #[test]
    fn all_spellings_agree() {
        let expected = (500.0, Scaling::Linear { factor: 2.0 });
        for entries in [
            r#""rope_parameters": {"rope_theta": 500, "rope_type": "linear", "factor": 2}"#,
            r#""rope_theta": 500, "rope_scaling": {"rope_type": "linear", "factor": 2}"#,
            r#""rope_theta": 500, "rope_scaling": {"type": "linear", "factor": 2}"#,
        ] {
            let rope = read(entries).unwrap();
            assert_eq!((rope.theta, rope.scaling), expected);
        }
        let plain = read(r#""rope_theta": 10000, "rope_scaling": null"#).unwrap();
        assert_eq!(read("").unwrap(), plain);
    }

    #[test]
    fn refuses_what_is_not_implemented() {
        for (entries, expected) in [
            (
                r#""rope_scaling": {"type": "longrope", "factor": 2}"#,
                r#"`rope_scaling.type` is "longrope", which is not implemented"#,
            ),
            (
                r#""rope_scaling": {"type": "dynamic", "factor": 2}"#,
                "`max_position_embeddings` is missing",
            ),
            (
                r#""rope_scaling": {"factor": 2}"#,
                "`rope_scaling.rope_type` is missing",
            ),
            (
                r#""rope_scaling": {"type": "linear"}"#,
                "`rope_scaling.factor` is missing",
            ),
            (r#""rope_scaling": "yarn""#, "expected an object"),
            (r#""rope_theta": 0"#, "is 0, expected a positive"),
            (r#""partial_rotary_factor": 1.5"#, "a share from 0 to 1"),
            (
                r#""rope_parameters": {"full_attention": {"rope_theta": 1e6}}"#,
                "each type of layer",
            ),
        ] {
            let error = read(entries).unwrap_err().to_string();
            assert!(error.contains(expected), "{error}");
        }
    }

    #[test]
    fn scaling_extends_the_context_once() {
        let yarn = r#""rope_scaling":
            {"type": "yarn", "factor": 4, "original_max_position_embeddings": 100}"#;
        assert_eq!(read(yarn).unwrap().extend_context(100), 400);
        assert_eq!(read(yarn).unwrap().extend_context(400), 400);
        let linear = r#""rope_scaling": {"type": "linear", "factor": 2}"#;
        assert_eq!(read(linear).unwrap().extend_context(100), 200);
        assert_eq!(read("").unwrap().extend_context(100), 100);
    }
}

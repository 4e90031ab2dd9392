//! Rotary position embeddings: their settings in a config, and the frequencies that follow.

mod scalings;
#[cfg(test)]
mod tests;

use self::scalings::{Llama3, LongRope, Yarn, is_positive, positive, require_positive};
use crate::checkpoint::{ConfigFile, ConfigValue};
use crate::core::{Error, Result};

const CONTEXT: &str = "max_position_embeddings";
const FULL_ATTENTION: &str = "full_attention";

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

//! A pipeline's scheduler: the noise level of each step, and how a velocity moves the latents.
//!
//! Both kinds are for flow matching, where latents at `sigma` are `(1 - sigma) * clean + sigma * noise`.

use super::unipc::UniPc;
use crate::checkpoint::{Checkpoint, ConfigFile};
use crate::core::Result;
use crate::graph::Schedule;

const EULER: &str = "FlowMatchEulerDiscreteScheduler";
const UNIPC: &str = "UniPCMultistepScheduler";

pub(super) struct Scheduler {
    /// One for each step, and then the last step's goal.
    sigmas: Vec<f32>,
    timesteps: Vec<f32>,
    /// Without it, steps are Euler's.
    unipc: Option<UniPc>,
}

impl Scheduler {
    /// For latents of so many `tokens`.
    pub fn open(
        checkpoint: &Checkpoint,
        steps: usize,
        schedule: &Schedule,
        tokens: usize,
    ) -> Result<Self> {
        let (config, pipeline) = checkpoint.pipeline()?;
        // These ask for a second transformer, and for a timestep for each token.
        pipeline
            .iter()
            .try_for_each(|it| refuse_any(it, &["boundary_ratio", "expand_timesteps"]))?;
        Self::new(&config, steps, schedule, tokens)
    }

    fn new(config: &ConfigFile, steps: usize, schedule: &Schedule, tokens: usize) -> Result<Self> {
        let class: String = config.require("_class_name")?;
        config.one_of("_class_name", &class, &[EULER, UNIPC])?;
        refuse_any(
            config,
            &[
                "invert_sigmas",
                "solver_p",
                "stochastic_sampling",
                "thresholding",
                "use_beta_sigmas",
                "use_exponential_sigmas",
                "use_karras_sigmas",
            ],
        )?;
        let unipc = (class == UNIPC).then(|| UniPc::new(config)).transpose()?;
        let trained = config.get("num_train_timesteps")?.unwrap_or(1000.0);
        let dynamic = dynamic_shift(config, schedule.mu, tokens)?;
        let key = if unipc.is_some() {
            "flow_shift"
        } else {
            "shift"
        };
        let factor = dynamic.unwrap_or(config.get(key)?.unwrap_or(1.0));
        let shift = |sigma: f64| factor * sigma / (1.0 + (factor - 1.0) * sigma);

        let (last, intervals) = match (&unipc, schedule.last_sigma) {
            (Some(_), _) => (1.0 / trained, steps),
            (None, Some(last)) => (last, steps - 1),
            // Here diffusers shifts the least sigma twice.
            (None, None) if dynamic.is_none() => (shift(1.0 / trained), steps - 1),
            (None, None) => (1.0 / trained, steps - 1),
        };
        let spacing = (last - 1.0) / intervals.max(1) as f64;
        let mut sigmas = Vec::from_iter((0..steps).map(|step| shift(step as f64 * spacing + 1.0)));
        let terminal = config.get::<f64>("shift_terminal")?;
        if let Some(terminal) = terminal.filter(|&terminal| terminal != 0.0 && steps > 1) {
            // It must round as diffusers does, since UniPC truncates the timesteps.
            let squeeze = (1.0 - sigmas[steps - 1]) / (1.0 - terminal);
            sigmas
                .iter_mut()
                .for_each(|sigma| *sigma = 1.0 - (1.0 - *sigma) / squeeze);
        }
        if unipc.is_some() {
            // Its solver takes the logarithm of `1 - sigma`.
            sigmas[0] -= 1e-6;
        }
        let falls = sigmas.is_sorted_by(|a, b| a > b) && sigmas[steps - 1] > 0.0;
        config.ensure(
            falls && factor > 0.0 && trained > 0.0,
            "sigmas that fall from 1 towards 0",
        )?;
        let timestep = |&sigma: &f64| match unipc {
            Some(_) => (sigma * trained).trunc() as f32,
            None => sigma as f32 * trained as f32,
        };
        Ok(Self {
            timesteps: sigmas.iter().map(timestep).collect(),
            sigmas: sigmas
                .iter()
                .map(|&sigma| sigma as f32)
                .chain([0.0])
                .collect(),
            unipc,
        })
    }

    pub fn timestep(&self, step: usize) -> f32 {
        self.timesteps[step]
    }

    pub fn step(&mut self, step: usize, latents: &mut [f32], velocity: &[f32]) {
        if let Some(unipc) = &mut self.unipc {
            return unipc.step(&self.sigmas, step, latents, velocity);
        }
        let change = self.sigmas[step + 1] - self.sigmas[step];
        for (latent, velocity) in latents.iter_mut().zip(velocity) {
            *latent += change * velocity;
        }
    }
}

/// The factor of the shift, if it depends on the number of tokens.
fn dynamic_shift(config: &ConfigFile, mu: Option<f64>, tokens: usize) -> Result<Option<f64>> {
    if config.get("use_dynamic_shifting")? != Some(true) {
        return Ok(None);
    }
    let number = |key, default: f64| config.get(key).map(|value| value.unwrap_or(default));
    let (few, many) = (
        number("base_image_seq_len", 256.0)?,
        number("max_image_seq_len", 4096.0)?,
    );
    let (low, high) = (number("base_shift", 0.5)?, number("max_shift", 1.15)?);
    let mu = mu.unwrap_or(low + (high - low) * (tokens as f64 - few) / (many - few));
    let is_linear = choice(config, "time_shift_type", &["exponential", "linear"])? == "linear";
    Ok(Some(if is_linear { mu } else { mu.exp() }))
}

/// The value of a key whose default is the first of those `allowed`.
pub(super) fn choice(config: &ConfigFile, key: &str, allowed: &[&str]) -> Result<String> {
    let value = config.get(key)?.unwrap_or(allowed[0].to_owned());
    config.one_of(key, &value, allowed).map(|()| value)
}

fn refuse_any(config: &ConfigFile, keys: &[&str]) -> Result<()> {
    match keys
        .iter()
        .find(|key| config.json(key).is_some_and(|value| *value != false))
    {
        Some(key) => Err(config.error_at(key, "is set, which is not implemented")),
        None => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_terminal_sigma_gives_the_timesteps_of_diffusers() {
        let text = serde_json::json!({
            "_class_name": UNIPC, "prediction_type": "flow_prediction", "use_flow_sigmas": true,
            "shift_terminal": 0.02,
        });
        let config = ConfigFile::parse("scheduler.json".as_ref(), &text.to_string()).unwrap();
        let timesteps = |steps| {
            Scheduler::new(&config, steps, &Schedule::default(), 1)
                .unwrap()
                .timesteps
        };
        assert_eq!(timesteps(6), [999.0, 804.0, 608.0, 411.0, 215.0, 20.0]);
        assert_eq!(
            timesteps(8),
            [999.0, 860.0, 720.0, 580.0, 439.0, 300.0, 160.0, 20.0]
        );
    }
}

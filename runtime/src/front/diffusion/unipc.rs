//! UniPC (Zhao et al., 2023), in the form that predicts clean latents.
//!
//! A step's estimate of the clean latents first corrects the move that led to it, and then, with the
//! estimates before it, predicts the next.

use std::collections::VecDeque;

use super::scheduler::choice;
use crate::checkpoint::ConfigFile;
use crate::core::Result;

const MOST_ORDER: i64 = 3;

pub(super) struct UniPc {
    order: usize,
    /// Whether the paper's `B(h)` is `h`, and not `e^h - 1`.
    is_linear: bool,
    /// The steps whose moves stay uncorrected.
    uncorrected: Vec<i64>,
    /// Of the clean latents, the latest first.
    estimates: VecDeque<Vec<f32>>,
    /// Where the last move began, and its order.
    last: Option<(Vec<f32>, usize)>,
}

impl UniPc {
    pub fn new(config: &ConfigFile) -> Result<Self> {
        let prediction = config
            .get("prediction_type")?
            .unwrap_or("epsilon".to_owned());
        config.one_of("prediction_type", &prediction, &["flow_prediction"])?;
        choice(config, "final_sigmas_type", &["zero"])?;
        for (key, default) in [
            ("use_flow_sigmas", false),
            ("predict_x0", true),
            ("lower_order_final", true),
        ] {
            if !config
                .get(key)?
                .unwrap_or(default && !config.is_null(&[key]))
            {
                return Err(config.error_at(key, "is false, which is not implemented"));
            }
        }
        let order = config.get("solver_order")?.unwrap_or(2);
        if !(1..=MOST_ORDER).contains(&order) {
            return Err(config.mismatch("solver_order", &format!("1 to {MOST_ORDER}")));
        }
        Ok(Self {
            order: order as usize,
            is_linear: choice(config, "solver_type", &["bh2", "bh1"])? == "bh1",
            uncorrected: config.get("disable_corrector")?.unwrap_or_default(),
            estimates: VecDeque::new(),
            last: None,
        })
    }

    pub fn step(&mut self, sigmas: &[f32], step: usize, latents: &mut [f32], velocity: &[f32]) {
        let pairs = latents.iter().zip(velocity);
        let estimate =
            Vec::from_iter(pairs.map(|(latent, velocity)| latent - sigmas[step] * velocity));
        if let Some((start, order)) = self.last.take()
            && !self.uncorrected.contains(&(step as i64 - 1))
        {
            latents.copy_from_slice(&start);
            self.advance(sigmas, step - 1, order, Some(&estimate), latents);
        }
        self.estimates.push_front(estimate);
        self.estimates.truncate(self.order);
        let order = self.estimates.len().min(sigmas.len() - 1 - step);
        self.last = Some((latents.to_vec(), order));
        self.advance(sigmas, step, order, None, latents);
    }

    /// Moves latents from one sigma to the next. A correction also has the estimate at that `goal`.
    fn advance(
        &self,
        sigmas: &[f32],
        step: usize,
        order: usize,
        goal: Option<&Vec<f32>>,
        latents: &mut [f32],
    ) {
        let sigma = |step: usize| f64::from(sigmas[step]);
        let log_snr = |step: usize| (1.0 - sigma(step)).ln() - sigma(step).ln();
        let h = log_snr(step + 1) - log_snr(step);
        // Each other estimate, and where it lies on a scale that runs from 0 to 1 over this move.
        let earlier = (1..order).map(|back| {
            (
                &self.estimates[back],
                (log_snr(step - back) - log_snr(step)) / h,
            )
        });
        let (others, places): (Vec<_>, Vec<_>) =
            earlier.chain(goal.map(|goal| (goal, 1.0))).unzip();

        let b = if self.is_linear { -h } else { (-h).exp_m1() };
        let weights = match places[..] {
            [_] => vec![0.5],
            _ => match_moments(
                &places,
                moments(-h, places.len()).map(|moment| moment / b).collect(),
            ),
        };
        let alpha = 1.0 - sigma(step + 1);
        let kept = (sigma(step + 1) / sigma(step)) as f32;
        let (latest, gained) = (&self.estimates[0], (-alpha * (-h).exp_m1()) as f32);
        for (latent, estimate) in latents.iter_mut().zip(latest) {
            *latent = kept * *latent + gained * estimate;
        }
        for ((other, place), weight) in others.into_iter().zip(places).zip(weights) {
            let factor = (-alpha * b * weight / place) as f32;
            for (latent, (other, latest)) in latents.iter_mut().zip(other.iter().zip(latest)) {
                *latent += factor * (other - latest);
            }
        }
    }
}

/// `n! * h * phi(n + 1, h)` for `n` from 1, where `phi` is as in exponential integrators.
fn moments(h: f64, count: usize) -> impl Iterator<Item = f64> {
    let (mut scaled_phi, mut factorial) = (h.exp_m1(), 1.0);
    (1..=count).map(move |n| {
        factorial *= n as f64;
        scaled_phi = scaled_phi / h - 1.0 / factorial;
        scaled_phi * factorial
    })
}

/// The weights for which `sum(weight * place^n)` is moment `n`: each is the moments applied to the
/// Lagrange polynomial of its place.
fn match_moments(places: &[f64], moments: Vec<f64>) -> Vec<f64> {
    let weight = |own: usize| {
        let others = (0..places.len()).filter(|&other| other != own);
        let applied = others.fold(moments.clone(), |moments, other| {
            let (root, span) = (places[other], places[own] - places[other]);
            moments
                .windows(2)
                .map(|pair| (pair[1] - root * pair[0]) / span)
                .collect()
        });
        applied[0]
    };
    (0..places.len()).map(weight).collect()
}

//! Quantised weights, inputs and caches: which a run has, and in what form. No model knows of them.

pub(crate) mod columns;
mod fit;
mod layers;

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use self::layers::Decision;
use crate::checkpoint::{Checkpoint, LayerScheme, Scheme};
use crate::core::{
    Dtype, Element, Error, Format, Layout, Options, Quantize, QuantizeActivations, Result,
};
use crate::graph::matching;
use crate::graph::model::{Axis, Weight};

/// How a weight buffer of quantised weights is held.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Quantized {
    pub scheme: LayerScheme,
    /// Whether the checkpoint has them unquantised.
    pub is_converted: bool,
    /// Of each expert. Without it, they are expanded to the run's type as they are read.
    pub layout: Option<Layout>,
}

/// What a linear layer is used for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Role {
    Ordinary,
    /// Its result is read in f32, as a router's is.
    Precise,
    /// It is multiplied head by head, which only unpacked weights can be.
    Batched,
}

/// Weights, the experts that they stand for, and their role.
type Layers = (Vec<Weight>, Option<Axis>, Role);

/// A run's choices, for one checkpoint.
#[derive(Clone, Debug)]
pub(crate) struct Quantization {
    checkpoint: Checkpoint,
    /// The checkpoint's, or that of the conversion.
    scheme: Option<Scheme>,
    converts: bool,
    dtype: Dtype,
    /// Deciding reads tensors, and every record asks again.
    decisions: Arc<Mutex<HashMap<Layers, Decision>>>,
    has_fp8_cache: bool,
    activations: QuantizeActivations,
}

impl Quantization {
    pub fn new(checkpoint: &Checkpoint, options: &Options, dtype: Dtype) -> Result<Self> {
        let scheme = match (checkpoint.scheme(), options.quantize) {
            (Some(own), Some(_)) => {
                let cause = format!(
                    "the weights are already quantised ({}), so they cannot be converted",
                    own.name()
                );
                return Err(Error::file(checkpoint.config().path(), cause));
            }
            (None, Some(Quantize::Fp8)) => Some(Scheme::of_conversion()),
            (own, None) => own.cloned(),
        };
        Ok(Self {
            checkpoint: checkpoint.clone(),
            scheme,
            converts: options.quantize.is_some(),
            dtype,
            decisions: Arc::default(),
            has_fp8_cache: options.kv_dtype.is_some(),
            activations: options.quantize_activations,
        })
    }

    pub fn scheme(&self) -> Option<&Scheme> {
        self.scheme.as_ref()
    }

    /// For a GPU on which quantised inputs would gain nothing.
    pub fn forgo_fp8_matmuls(&mut self) {
        if self.activations == QuantizeActivations::Auto {
            self.activations = QuantizeActivations::Never;
        }
    }

    pub fn quantizes_input(&self, format: Format, has_many_rows: bool) -> bool {
        match self.activations {
            QuantizeActivations::Auto => has_many_rows && format.element == Element::E4M3,
            QuantizeActivations::Always => true,
            QuantizeActivations::Never => false,
        }
    }

    /// Whether layers of one input can be one matmul, for which they must be quantised alike.
    pub fn can_merge(&self, weights: &[&Weight]) -> bool {
        self.decision(weights, Role::Ordinary).are_alike
    }

    /// For layers that can merge.
    pub fn of(&self, weights: &[&Weight], role: Role) -> Option<Quantized> {
        self.decision(weights, role).quantized
    }

    fn decision(&self, weights: &[&Weight], role: Role) -> Decision {
        let Some(scheme) = &self.scheme else {
            return Decision {
                are_alike: true,
                quantized: None,
            };
        };
        let decisions = || {
            self.decisions
                .lock()
                .expect("nothing panics under this lock")
        };
        let key = (
            weights.iter().copied().cloned().collect(),
            weights[0].experts,
            role,
        );
        if let Some(&known) = decisions().get(&key) {
            return known;
        }
        let decision = self.decide(scheme, weights, role);
        decisions().insert(key, decision);
        decision
    }

    /// If the cache is FP8, the powers of two that scale the keys and the values which come from these
    /// `projections`. Such scales are exact, and cost a floating-point format nothing.
    pub fn cache_exponents<'a>(
        &self,
        projections: impl FnOnce() -> [Option<&'a Weight>; 2],
    ) -> Result<Option<[i8; 2]>> {
        // Calibration may have missed larger values. Kernels multiply by these in 16 bits.
        const HEADROOM: f32 = 2.0;
        const RANGE: (f32, f32) = (-14.0, 7.0);
        if !self.has_fp8_cache {
            return Ok(None);
        }
        let exponent = |projection: Option<&Weight>, ending| -> Result<i8> {
            let found = projection.and_then(|weight| matching::find(&self.checkpoint, weight));
            let scale = self
                .checkpoint
                .cache_scale(found.map(|(name, _)| name), ending)?;
            Ok(scale.map_or(0, |scale| {
                (HEADROOM * scale).log2().ceil().clamp(RANGE.0, RANGE.1) as i8
            }))
        };
        let [keys, values] = projections();
        Ok(Some([
            exponent(keys, ".k_scale")?,
            exponent(values, ".v_scale")?,
        ]))
    }
}

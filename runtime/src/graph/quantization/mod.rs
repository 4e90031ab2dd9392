//! Quantised weights, inputs and caches: which a run has, and in what form. No model knows of them.

mod fit;

use crate::checkpoint::{Checkpoint, InputScale, Scheme};
use crate::core::{Element, Error, Format, Options, Packed, Quantize, QuantizeActivations, Result};
use crate::graph::matching;
use crate::graph::model::{Axis, Weight};

/// How a weight buffer of quantised weights is held.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Quantized {
    pub format: Format,
    /// Whether the checkpoint has them unquantised.
    pub is_converted: bool,
    /// Of each expert. Without it, they are expanded to the run's type as they are read.
    pub packed: Option<Packed>,
    /// `None` if the format leaves inputs as they are.
    pub inputs: Option<InputScale>,
}

/// What a linear layer is used for.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Role {
    Ordinary,
    /// Its result is read in f32, as a router's is.
    Precise,
    /// It is multiplied head by head, which only unpacked weights can be.
    Batched,
}

/// A run's choices, for one checkpoint.
#[derive(Clone, Debug)]
pub(crate) struct Quantization {
    checkpoint: Checkpoint,
    /// The checkpoint's, or that of the conversion.
    scheme: Option<Scheme>,
    converts: bool,
    has_fp8_cache: bool,
    activations: QuantizeActivations,
}

impl Quantization {
    pub fn new(checkpoint: &Checkpoint, options: &Options) -> Result<Self> {
        let scheme = match (checkpoint.scheme(), options.quantize) {
            (Some(own), Some(_)) => {
                let cause = format!(
                    "the weights are already quantised ({}), so they cannot be converted",
                    own.format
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
            has_fp8_cache: options.kv_dtype.is_some(),
            activations: options.quantize_activations,
        })
    }

    pub fn format(&self) -> Option<Format> {
        self.scheme.as_ref().map(|scheme| scheme.format)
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

    /// Whether a layer is quantised. A list of experts is if any is.
    pub fn covers(&self, weight: &Weight, role: Role) -> bool {
        let Some(scheme) = &self.scheme else {
            return false;
        };
        if self.converts || self.checkpoint.is_bare_config() {
            // As in published checkpoints, what is quantised is the body of the model.
            let name = &weight.of_expert(0).stored_names[0];
            let is_listed = name.split('.').any(|word| word.parse::<usize>().is_ok());
            let suits = role == Role::Ordinary || role == Role::Batched && !self.converts;
            return is_listed && suits && !scheme.leaves_out(name);
        }
        self.stored(weight).any(|(is_quantized, _)| is_quantized)
    }

    /// For layers that are all covered, or all not.
    pub fn of(&self, weights: &[&Weight], role: Role) -> Option<Quantized> {
        let scheme = self
            .scheme
            .as_ref()
            .filter(|_| self.covers(weights[0], role))?;
        let is_intact = |weight: &&Weight| {
            self.stored(weight)
                .all(|(is_quantized, is_adapted)| is_quantized && !is_adapted)
        };
        let may_pack = role != Role::Batched && (self.converts || weights.iter().all(is_intact));
        let first = |weight: &&Weight| {
            matching::for_expert(&self.checkpoint, weight, held_experts(weight).start)
        };
        let firsts = Vec::from_iter(weights.iter().map(first));
        Some(Quantized {
            format: scheme.format,
            is_converted: self.converts,
            packed: fit::packed(scheme.format, &firsts, self.converts).filter(|_| may_pack),
            inputs: scheme.inputs,
        })
    }

    /// For each tensor that the weight reads: whether it is quantised, and whether an adapter changes it.
    fn stored<'a>(&'a self, weight: &'a Weight) -> impl Iterator<Item = (bool, bool)> {
        let checkpoint = &self.checkpoint;
        let experts = if checkpoint.is_bare_config() {
            0..0
        } else {
            held_experts(weight)
        };
        experts.filter_map(move |expert| {
            let weight = matching::for_expert(checkpoint, weight, expert);
            let (_, tensor) = matching::find(checkpoint, &weight)?;
            Some((
                tensor.float_type().is_none(),
                !checkpoint.updates(&weight.name).is_empty(),
            ))
        })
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

fn held_experts(weight: &Weight) -> std::ops::Range<usize> {
    weight.experts.map_or(0..1, Axis::run)
}

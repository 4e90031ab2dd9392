//! A pipeline's parts, defaults and limits.

use super::denoise::{GUIDANCE, takes_guidance};
use super::{Denoising, VELOCITY};
use crate::checkpoint::pipeline::{Conditioning, Wiring};
use crate::checkpoint::text::{Tokenizer, check_text};
use crate::checkpoint::{Checkpoint, ConfigFile};
use crate::core::{Error, Options, Result};
use crate::front::dense::Signature;
use crate::graph::model::Tokens;
use crate::graph::{Architecture, Program};

const MOST_SIDE: usize = 4096;
const MOST_PIXELS: usize = 1 << 23;
pub(super) const VAE_FOLDER: &str = "vae";

/// All that is known of a pipeline without its weights.
#[derive(Clone)]
pub struct PipelineConfig {
    pub(super) index: ConfigFile,
    wiring: Wiring,
    /// One for each of the wiring's inputs.
    pub(super) tokenizers: Vec<Tokenizer>,
    /// On one rank.
    pub(super) transformer: Program,
    /// Of the entry that the sampling loop calls.
    pub(super) signature: Signature,
}

impl PipelineConfig {
    /// `checkpoint` is the pipeline's transformer. Of a model on the hub, only the small files are downloaded.
    pub fn open(checkpoint: &Checkpoint, architectures: &[&Architecture]) -> Result<Self> {
        let expect = |part: &Checkpoint, kinds: &[&str], complaint| {
            Architecture::serving(part.config(), architectures)?.expect_kind(
                part.config(),
                kinds,
                complaint,
            )?;
            Architecture::check_config(part, architectures)
        };
        expect(checkpoint, &["diffusion"], "makes no pictures")?;
        let ((index, wiring), mut tokenizers) = (checkpoint.wiring()?, Vec::new());
        expect(
            &checkpoint.part(&index, VAE_FOLDER, false)?,
            &["vae"],
            "decodes no latents",
        )?;
        for input in wiring.inputs.values() {
            let encoder = checkpoint.part(&index, &input.encoder, false)?;
            match input.layers.is_empty() {
                true => expect(&encoder, &["encoder"], "has no results for a pipeline")?,
                false => expect(&encoder, &["causal_lm"], "gives no `layers`")?,
            }
            for (key, &least) in &input.at_least {
                encoder.config().ensure(
                    encoder.config().get(key)?.is_none_or(|it: i64| it >= least),
                    &format!("{key} >= {least}"),
                )?;
            }
            tokenizers.push(checkpoint.part_tokenizer(&index, &input.tokenizer)?);
        }
        let transformer =
            Program::for_ranks(checkpoint, architectures, &Options::default())?.remove(0);
        Ok(Self {
            index,
            wiring,
            tokenizers,
            signature: Signature::of(&transformer, VELOCITY, None)?,
            transformer,
        })
    }

    /// The steps, guidance and size that diffusers has for this pipeline.
    pub fn defaults(&self) -> Denoising {
        let Wiring {
            steps,
            guidance,
            size,
            ..
        } = self.wiring;
        Denoising {
            guidance,
            ..Denoising::new(steps, size, size)
        }
    }

    /// Refuses what [`crate::Pipeline::generate`] would: a side over 4,096, more than 2^23 pixels, or a prompt over 1 MiB.
    pub fn check(&self, prompt: &str, denoising: &Denoising) -> Result<()> {
        let Denoising {
            height,
            width,
            frames,
            ..
        } = *denoising;
        if height.max(width) > MOST_SIDE || height * width > MOST_PIXELS || frames != 1 {
            return Err(Error::Request(format!(
                "a picture is one frame with sides of at most {MOST_SIDE} and at most {MOST_PIXELS} pixels, not {width} x {height}"
            )));
        }
        check_text(prompt)?;
        self.lengths(denoising)?;
        self.guided(denoising).map(drop)
    }

    pub(super) fn lengths(&self, denoising: &Denoising) -> Result<Tokens> {
        let mut tokens = self.transformer.tokens.unwrap_or_default();
        denoising
            .schedule(&self.transformer, &mut tokens)
            .map(|_| tokens)
    }

    /// What the pipeline makes of its guidance, and whether that needs the empty prompt too.
    pub(super) fn guided(&self, denoising: &Denoising) -> Result<(Denoising, bool)> {
        let (signature, mut denoising) = (&self.signature, *denoising);
        if self.wiring.classifier_free {
            if signature.input(GUIDANCE).is_some() {
                return Err(Error::file(
                    self.index.path(),
                    "this pipeline gives no guidance to its transformer, which needs it",
                ));
            }
            if self.index.is_set("is_distilled") {
                denoising.guidance = denoising.guidance.min(1.0);
            }
            denoising.true_cfg = takes_guidance(signature).then_some(denoising.guidance);
        }
        Ok((denoising, denoising.classifier_free(signature)?.is_some()))
    }

    pub(super) fn inputs(&self) -> impl Iterator<Item = ((&String, &Conditioning), &Tokenizer)> {
        self.wiring.inputs.iter().zip(&self.tokenizers)
    }
}

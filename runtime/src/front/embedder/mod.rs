//! From texts to vectors, with an encoder or with a language model that has lost its head.

mod pooling;

use std::collections::BTreeMap;

use rayon::prelude::*;

use self::pooling::Pooler;
use super::dense::{INPUT_IDS, Runner, Sequence, Signature};
use super::engine::{Engine, Finish, Request};
use super::summary::Summary;
use crate::checkpoint::Checkpoint;
use crate::checkpoint::embedding::{EmbeddingConfig, Pooling};
use crate::core::{Error, Options, Result};
use crate::graph::Architecture;
use crate::graph::ops::Pooled;

pub use self::pooling::normalize;

/// A loaded model that gives a vector for each text.
pub struct Embedder {
    model: Model,
    config: EmbeddingConfig,
    summary: Summary,
    /// Of a hidden state.
    width: usize,
    dimensions: usize,
}

enum Model {
    Encoder(Box<Runner>, Signature),
    Decoder(Box<Engine>),
}

impl Embedder {
    /// Loads a checkpoint with whichever of `architectures` serves it, as [`Engine::load`] does.
    pub fn load(
        checkpoint: &Checkpoint,
        architectures: &[&Architecture],
        options: &Options,
    ) -> Result<Self> {
        let architecture = Architecture::serving(checkpoint.config(), architectures)?;
        architecture.expect_kind(
            checkpoint.config(),
            &["encoder", "causal_lm"],
            "gives no embeddings",
        )?;
        let config = EmbeddingConfig::open(checkpoint)?;
        let (model, summary, width) = match architecture.is_dense() {
            true => encoder(Runner::load(checkpoint, architectures, options)?, &config)?,
            false => {
                let mut options = options.clone();
                let most = config
                    .max_tokens()
                    .min(options.max_length.unwrap_or(usize::MAX));
                (options.role.is_headless, options.max_length) = (true, Some(most.max(1)));
                let engine = Engine::load(checkpoint, architectures, &options)?;
                let summary = engine.summary().clone();
                let width = summary.logit_width;
                (Model::Decoder(engine.into()), summary, width)
            }
        };
        let mut probe = Pooler::new(&config, 1);
        probe.add(&vec![0.0; width], width);
        let dimensions = probe
            .finish()
            .map_err(|error| error.sized_by(checkpoint.folder()))?
            .len();
        Ok(Self {
            model,
            config,
            summary,
            width,
            dimensions,
        })
    }

    /// What was loaded.
    pub fn summary(&self) -> &Summary {
        &self.summary
    }

    /// The length of each vector.
    pub fn dimensions(&self) -> usize {
        self.dimensions
    }

    /// What makes the tokens for [`Self::embed_tokens`].
    pub fn config(&self) -> &EmbeddingConfig {
        &self.config
    }

    /// Fails if a rank has failed, as [`Engine::check`] does.
    pub fn check(&self) -> Result<()> {
        match &self.model {
            Model::Encoder(runner, _) => runner.executor.check(),
            Model::Decoder(engine) => engine.check(),
        }
    }

    /// A vector for each text. The texts share steps, whatever their lengths.
    pub fn embed(&mut self, texts: &[impl AsRef<str> + Sync]) -> Result<Vec<Vec<f32>>> {
        let config = &self.config;
        let tokens: Result<Vec<_>> = texts
            .par_iter()
            .map(|text| config.encode(text.as_ref()))
            .collect();
        self.embed_tokens(&tokens?)
    }

    /// The same for tokens, which are not cut.
    pub fn embed_tokens(&mut self, sequences: &[impl AsRef<[u32]>]) -> Result<Vec<Vec<f32>>> {
        let requests = Vec::from_iter(
            sequences
                .iter()
                .map(|tokens| Request::new(tokens.as_ref().to_vec(), 0)),
        );
        requests
            .iter()
            .try_for_each(|request| request.check(&self.summary))?;
        let mut poolers = Vec::from_iter(
            requests
                .iter()
                .map(|it| Pooler::new(&self.config, it.prompt.len())),
        );
        match &mut self.model {
            Model::Encoder(runner, signature) => {
                let ids = Vec::from_iter(
                    requests
                        .iter()
                        .map(|it| Vec::from_iter(it.prompt.iter().map(|&id| id as f32))),
                );
                let sequences = Vec::from_iter(ids.iter().map(|ids| Sequence::of_ids(ids)));
                let (steps, mut waiting) =
                    (runner.pack(signature, &sequences)?, poolers.iter_mut());
                // A row for each token of all steps at once could be gigabytes.
                for steps in steps.chunks(4 * runner.stages) {
                    let results =
                        runner.run_steps(steps, signature.result(), &runner.tokens.clone())?;
                    results
                        .iter()
                        .zip(&mut waiting)
                        .for_each(|(rows, pooler)| pooler.add(rows, self.width));
                }
            }
            Model::Decoder(engine) => {
                let reads_last = self.config.pooling == [Pooling::LastToken];
                let (mut open, mut overflowed) = (BTreeMap::new(), false);
                for (mut request, pooler) in requests.into_iter().zip(&mut poolers) {
                    pooler.position = if reads_last {
                        request.prompt.len() - 1
                    } else {
                        0
                    };
                    (request.logits, request.logits_from) = (true, pooler.position);
                    open.insert(engine.add(request)?, pooler);
                }
                while !engine.is_idle() {
                    for event in engine.step()? {
                        overflowed |= event.finish == Some(Finish::Overflow)
                            || event.logits.contains(&f32::NEG_INFINITY);
                        open.entry(event.sequence)
                            .and_modify(|pooler| pooler.add(&event.logits, self.width));
                    }
                }
                self.summary
                    .check_finite(overflowed.then_some(f32::NAN).as_slice())?;
            }
        }
        poolers.into_par_iter().map(Pooler::finish).collect()
    }
}

/// The usual kinds of pooling are done on the device.
fn encoder(runner: Runner, config: &EmbeddingConfig) -> Result<(Model, Summary, usize)> {
    let pooled = match (&config.pooling[..], config.skipped) {
        ([Pooling::Cls], 0) => Some(Pooled::First),
        ([Pooling::Mean | Pooling::MeanSqrtLen], 0) => Some(Pooled::Sum),
        _ => None,
    };
    if runner
        .signature("forward", None)?
        .result()
        .token_axes()
        .next()
        .is_none()
    {
        return Err(Error::file(
            runner.checkpoint.config().path(),
            "the model's result has no tokens to pool",
        ));
    }
    let (signature, mut summary) = (
        runner.signature("forward", pooled)?,
        runner.summary().clone(),
    );
    summary.vocabulary = signature
        .input(INPUT_IDS)
        .and_then(|ids| ids.ids_below)
        .unwrap_or(1 << f32::MANTISSA_DIGITS);
    (summary.context, summary.max_length) = (signature.most_tokens, signature.most_tokens);
    let width = signature.result().rows.width;
    Ok((Model::Encoder(runner.into(), signature), summary, width))
}

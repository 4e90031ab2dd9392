//! From a prompt to a picture: text encoders, the sampling loop, and the VAE's decoder.

use std::iter::{empty, once};
use std::path::PathBuf;

use super::denoise::{LATENTS, NEGATIVE};
use super::parts::{Loaded, Residents, Source};
use super::pipeline_config::{PipelineConfig, VAE_FOLDER};
use super::{DECODE, Denoising, Picture};
use crate::checkpoint::Checkpoint;
use crate::checkpoint::pipeline::{Conditioning, Padded};
use crate::checkpoint::text::Tokenizer;
use crate::core::mapping::Mapping;
use crate::core::{AdaptedPart, Device, Error, Options, Result};
use crate::cuda::has_gpu;
use crate::front::dense::{Array, INPUT_IDS, Inputs};
use crate::front::load::Checked;
use crate::front::ranks::launched_rank;
use crate::graph::ops::{Keys, Op};
use crate::graph::{Architecture, Program, is_path_of};

/// Their places among the parts. The text encoders follow.
const TRANSFORMER: usize = 0;
const VAE: usize = 1;

/// A diffusers pipeline that makes pictures from text.
pub struct Pipeline {
    config: PipelineConfig,
    sources: Vec<Source>,
    residents: Residents<Loaded>,
}

impl Pipeline {
    /// Downloads and checks the parts beside `checkpoint`, the pipeline's transformer. Each is loaded when the
    /// first picture needs it, which may be that of the warm-up. They take turns on a device that cannot hold them all.
    ///
    /// The options are the transformer's. The others share its type, and text encoders its `tp` and `pp` if they can.
    pub fn load(
        checkpoint: &Checkpoint,
        architectures: &[&Architecture],
        options: &Options,
    ) -> Result<Self> {
        let config = PipelineConfig::open(checkpoint, architectures)?;
        Self::with_config(config, checkpoint, architectures, options)
    }

    /// The same, for a caller that has opened the checkpoint's config already.
    #[doc(hidden)]
    pub fn with_config(
        config: PipelineConfig,
        checkpoint: &Checkpoint,
        architectures: &[&Architecture],
        options: &Options,
    ) -> Result<Self> {
        let source = |checkpoint: Checkpoint, options| {
            let architecture = Architecture::serving(checkpoint.config(), architectures)?.clone();
            Ok::<_, Error>(Source {
                checkpoint,
                architecture,
                options,
            })
        };
        let launched = launched_rank()?;
        let mut own = options.clone();
        let prefixes = config
            .inputs()
            .flat_map(|((_, input), _)| input.adapter_prefixes.clone());
        own.role.adapted = AdaptedPart::Beside(prefixes.collect());
        let mut sources = vec![source(checkpoint.clone(), own)?];
        let mut residents = Residents::new(2 + config.tokenizers.len());
        // A launcher's other processes run only the transformer, and wait for it from the start.
        if launched.is_some() && options.mapping.world() > 1 {
            (residents.loaded[TRANSFORMER], residents.pinned) =
                (Some(sources[TRANSFORMER].load()?), Some(TRANSFORMER));
        }

        let dtype = options.dtype.or(Some(config.transformer.dtype));
        let on = |mapping: Mapping| Options {
            devices: options
                .devices
                .iter()
                .take(mapping.world())
                .copied()
                .collect(),
            mapping,
            dtype,
            quantize: None,
            adapters: Vec::new(),
            max_batch: 1,
            warm_up: false,
            prefix_caching: false,
            ..options.clone()
        };
        sources.push(source(
            checkpoint.part(&config.index, VAE_FOLDER, true)?,
            on(Mapping::default()),
        )?);
        for ((_, input), tokenizer) in config.inputs() {
            let (
                encoder,
                Mapping {
                    tp,
                    pp,
                    pp_boundary,
                    ..
                },
            ) = (
                checkpoint.part(&config.index, &input.encoder, true)?,
                &options.mapping,
            );
            let mut own = on(Mapping {
                tp: *tp,
                pp: *pp,
                pp_boundary: *pp_boundary,
                ..Mapping::default()
            });
            if launched.is_some() || Program::for_ranks(&encoder, architectures, &own).is_err() {
                own = on(Mapping::default());
            }
            if !input.adapter_prefixes.is_empty() {
                (own.adapters, own.role.adapted) = (
                    options.adapters.clone(),
                    AdaptedPart::Under(input.adapter_prefixes.clone()),
                );
            }
            (own.role.is_headless, own.role.traced_layers) = (true, input.layers.clone());
            own.max_length = Some(input.length(tokenizer)?);
            sources.push(source(encoder, own)?);
        }
        sources.iter().try_for_each(check)?;
        let (first, mut pipeline) = (
            Denoising {
                steps: 1,
                ..config.defaults()
            },
            Self {
                config,
                sources,
                residents,
            },
        );
        if options.warm_up && options.check(has_gpu)? == Device::Cuda {
            pipeline.generate("", &first, None)?;
        }
        Ok(pipeline)
    }

    /// Its defaults and limits.
    pub fn config(&self) -> &PipelineConfig {
        &self.config
    }

    /// As [`Checkpoint::files`], for all its parts.
    #[doc(hidden)]
    pub fn files(&self) -> Vec<PathBuf> {
        let tokenizers = self.config.tokenizers.iter().flat_map(Tokenizer::files);
        self.sources
            .iter()
            .flat_map(|it| it.checkpoint.files(empty()))
            .chain(tokenizers)
            .collect()
    }

    /// Fails if a rank has failed, as [`crate::Engine::check`] does.
    pub fn check(&self) -> Result<()> {
        self.residents
            .loaded
            .iter()
            .flatten()
            .try_for_each(|model| match model {
                Loaded::Dense(runner) => runner.executor.check(),
                Loaded::Diffusion(denoiser) => denoiser.runner.executor.check(),
                Loaded::Language(engine) => engine.check(),
            })
    }

    /// Starts from `latents`, laid out as the pipeline's argument of that name, or else from the seed's noise.
    pub fn generate(
        &mut self,
        prompt: &str,
        denoising: &Denoising,
        latents: Option<&Array>,
    ) -> Result<Picture> {
        self.generate_while(prompt, denoising, latents, &|| true)
    }

    /// The same, but it fails before any step at which the picture is no longer wanted.
    pub fn generate_while(
        &mut self,
        prompt: &str,
        denoising: &Denoising,
        latents: Option<&Array>,
        is_wanted: &dyn Fn() -> bool,
    ) -> Result<Picture> {
        let Self {
            config,
            sources,
            residents,
        } = self;
        config.check(prompt, denoising)?;
        let ((denoising, has_negative), tokens) =
            (config.guided(denoising)?, config.lengths(denoising)?);
        let signature = &config.signature;
        if let Some((port, latents)) = signature.input(LATENTS).zip(latents)
            && port.measure(latents, &mut tokens.clone())? > 1
        {
            return Err(Error::Request(format!(
                "`{LATENTS}` has several samples, but a picture starts from one"
            )));
        }

        let mut inputs =
            Inputs::from_iter(latents.map(|latents| (LATENTS.into(), latents.clone())));
        let mut fills_all = true;
        for (((name, input), tokenizer), part) in config.inputs().zip(VAE + 1..) {
            for (prefix, text) in once(("", prompt)).chain(has_negative.then_some((NEGATIVE, ""))) {
                let padded = input.encode(tokenizer, text)?;
                fills_all &= !prefix.is_empty() || padded.1 == padded.0.len();
                let encoded = residents.run(
                    part,
                    || sources[part].load(),
                    |model| encode(model, input, &padded),
                )?;
                inputs.insert(format!("{prefix}{name}"), encoded);
            }
        }
        if fills_all {
            tracing::warn!("the prompt fills every text encoder, and any more of it is left out");
        }
        let mut latents = residents.run(
            TRANSFORMER,
            || sources[TRANSFORMER].load(),
            |model| match model {
                Loaded::Diffusion(denoiser) => {
                    denoiser.denoise_while(&inputs, &denoising, is_wanted)
                }
                _ => unreachable!("its kind has been checked"),
            },
        )?;

        // The VAE needs a grid's sides.
        if let [axis] = Vec::from_iter(signature.result().token_axes())[..]
            && latents.shape.len() == 3
            && let sides @ [_, ..] = tokens.sides(axis)
        {
            latents
                .shape
                .splice(1..2, sides.iter().map(|side| tokens.length(side)));
        }
        let inputs = Inputs::from([(LATENTS.into(), latents)]);
        let sample = residents.run(
            VAE,
            || sources[VAE].load(),
            |model| result(model, DECODE, &inputs, None),
        )?;
        Picture::of(sample)
    }
}

/// So that a fault in the last part shows before the first has run.
fn check(
    Source {
        checkpoint,
        architecture,
        options,
    }: &Source,
) -> Result<()> {
    let outlines = Checked::new(checkpoint, &[architecture], options)?.outlines;
    let is_latent =
        |op: &Op| matches!(op, Op::Attend(attend) if !matches!(attend.keys, Keys::Paged(_)));
    if !architecture.is_dense()
        && outlines
            .iter()
            .any(|it| !it.states.is_empty() || it.ops.iter().any(is_latent))
    {
        return Err(Error::file(
            checkpoint.config().path(),
            "padding is not implemented for MLA, convolutions and scans",
        ));
    }
    Ok(())
}

fn encode(
    model: &mut Loaded,
    input: &Conditioning,
    Padded(tokens, padding): &Padded,
) -> Result<Array> {
    let Loaded::Language(engine) = model else {
        let ids = Array {
            shape: vec![1, tokens.len()],
            values: tokens.iter().map(|&id| id as f32).collect(),
        };
        return result(
            model,
            "forward",
            &Inputs::from([(INPUT_IDS.into(), ids)]),
            input.result.as_deref(),
        );
    };
    let outputs = engine.trace_padded(tokens, *padding)?;
    let find = |end: &String| {
        let found = outputs.iter().find(|output| is_path_of(&output.name, end));
        found.ok_or_else(|| Error::Model(format!("`{}` has no layer `{end}`", input.encoder)))
    };
    let layers: Vec<_> = input.layers.iter().map(find).collect::<Result<_>>()?;
    let row = |token: usize| {
        layers
            .iter()
            .flat_map(move |layer| &layer.values[token * layer.width..][..layer.width])
    };
    let values = Vec::from_iter((0..tokens.len()).flat_map(row).copied());
    engine.summary().check_finite(&values)?;
    Ok(Array {
        shape: vec![1, tokens.len(), values.len() / tokens.len()],
        values,
    })
}

/// The result of that `name`, or the one that the entry declares.
fn result(model: &mut Loaded, entry: &str, inputs: &Inputs, name: Option<&str>) -> Result<Array> {
    let Loaded::Dense(runner) = model else {
        unreachable!("its kind has been checked")
    };
    let name = name.unwrap_or(runner.signature(entry, None)?.result().name);
    let found = runner.run(entry, inputs)?.remove(name);
    found.ok_or_else(|| {
        Error::file(
            runner.checkpoint.config().path(),
            format!("the model has no result `{name}`"),
        )
    })
}

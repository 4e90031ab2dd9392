use std::collections::BTreeMap;
use std::num::NonZero;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use clap::Args;
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use shardwright::{Checkpoint, Finish, LogitsProcessors, Options, Request};
use shardwright_runtime::LayerOutput;

use super::load::{Load, is_dense, room_for};
use super::overflow::refuse_overflow;
use super::processors::ProcessorFlags;
use super::work::acceptance;
use super::{arrays, output};

#[derive(Args)]
pub struct Forward {
    /// A safetensors file with `input_ids`, I64 [batch, tokens], or with the inputs of the model's entry
    #[arg(long, value_name = "FILE")]
    inputs: PathBuf,
    /// Where to write `logits`, F32 [batch, tokens, vocabulary], and with --draft, `draft_logits`; or the entry's results
    #[arg(long, value_name = "FILE")]
    output: PathBuf,
    /// Also write `generated`, I64 [batch, N]: greedy, and not stopping at EOS
    #[arg(long, value_name = "N")]
    generate: Option<usize>,
    /// Also write each layer's output here, under its path in the checkpoint
    #[arg(long, value_name = "FILE")]
    trace: Option<PathBuf>,
    /// Feed N tokens of a sequence at a time through the cache
    #[arg(long, value_name = "N")]
    chunk: Option<NonZero<usize>>,
    /// Run at most N sequences at once
    #[arg(long, value_name = "N", default_value = "64")]
    max_batch: NonZero<usize>,
    #[command(flatten)]
    processors: ProcessorFlags,
    #[command(flatten)]
    pub load: Load,
}

impl Forward {
    pub fn run(self) -> Result<()> {
        let checkpoint = self
            .load
            .trained_checkpoint(|checkpoint| self.processors(checkpoint).map(drop))?;
        let outputs = Vec::from_iter([&*self.output].into_iter().chain(self.trace.as_deref()));
        self.load
            .check_outputs(&outputs, &checkpoint, [self.inputs.clone()])?;
        match is_dense(&checkpoint)? {
            true => self.sample(&checkpoint),
            false => self.logits(&checkpoint),
        }
    }

    /// Logits alone depend on no generation setting.
    fn processors(&self, checkpoint: &Checkpoint) -> shardwright::Result<LogitsProcessors> {
        match self.generate {
            Some(1..) => Ok(self.processors.applied_to(checkpoint)?.processors),
            _ => Ok(LogitsProcessors::default()),
        }
    }

    fn sample(self, checkpoint: &Checkpoint) -> Result<()> {
        ensure!(
            self.generate.is_none() && self.chunk.is_none(),
            "--generate and --chunk are for language models"
        );
        let inputs = arrays::read(&self.inputs)?;
        let mut runner = self.load.runner(checkpoint, Options::default())?;
        if let Some(path) = &self.trace {
            let traces = arrays::blame(&self.inputs, runner.trace_layers("forward", &inputs))?;
            write_trace(path, traces)?;
        }
        let results = arrays::blame(&self.inputs, runner.run("forward", &inputs))?;
        arrays::write(&self.output, &results)
    }

    fn logits(self, checkpoint: &Checkpoint) -> Result<()> {
        let in_inputs = || self.inputs.display().to_string();
        let prompts = read_prompts(&self.inputs).with_context(in_inputs)?;
        let (batch, tokens, more) = (prompts.len(), prompts[0].len(), self.generate.unwrap_or(0));
        let mut options = room_for(batch.min(self.max_batch.get()), tokens.saturating_add(more));
        options.chunk = self.chunk.map_or(options.chunk, NonZero::get);
        let processors = self.processors(checkpoint)?;
        // Finding them reads the tokenizer, which logits do not need.
        let stop = match processors == LogitsProcessors::default() {
            true => Vec::new(),
            false => checkpoint.stop_tokens()?,
        };
        let mut engine = self.load.engine(checkpoint, options)?;
        let summary = engine.summary().clone();

        if let Some(path) = &self.trace {
            let traces = prompts.iter().map(|prompt| engine.trace_layers(prompt));
            let traces = traces.collect::<Result<_, _>>().with_context(in_inputs)?;
            write_trace(path, traces)?;
        }

        let mut places = BTreeMap::new();
        for (index, prompt) in prompts.into_iter().enumerate() {
            let mut request = Request::new(prompt, more);
            (request.logits, request.processors) = (true, Some(processors.clone()));
            (request.stop, request.ignore_eos) = (stop.clone(), true);
            places.insert(
                engine.add(request).with_context(in_inputs)?,
                index * tokens * summary.vocabulary,
            );
        }
        let mut logits = bytemuck::try_zeroed_vec::<f32>(batch * tokens * summary.vocabulary)
            .ok()
            .with_context(|| {
                format!("the logits of {batch} x {tokens} tokens do not fit in memory")
            })?;
        let mut generated: BTreeMap<_, Vec<i64>> = BTreeMap::new();
        let mut draft_logits: BTreeMap<_, Vec<f32>> = BTreeMap::new();
        while !engine.is_idle() {
            for event in engine.step()? {
                refuse_overflow(&event, summary.dtype)?;
                ensure!(
                    event.finish != Some(Finish::Full),
                    "{tokens} tokens and {more} more do not fit in the context of {}, or in the cache",
                    summary.context
                );
                let place = places.entry(event.sequence).or_default();
                logits[*place..][..event.logits.len()].copy_from_slice(&event.logits);
                *place += event.logits.len();
                generated
                    .entry(event.sequence)
                    .or_default()
                    .extend(event.token.map(i64::from));
                let drafted = draft_logits.entry(event.sequence).or_default();
                drafted.extend(event.draft_logits);
            }
        }

        let generated: Vec<i64> = generated.into_values().flatten().collect();
        let draft_logits: Vec<f32> = draft_logits.into_values().flatten().collect();
        let shape = vec![batch, tokens, summary.vocabulary];
        let mut tensors = vec![(
            "logits",
            TensorView::new(Dtype::F32, shape, bytemuck::cast_slice(&logits))?,
        )];
        if self.generate.is_some() {
            tensors.push((
                "generated",
                TensorView::new(
                    Dtype::I64,
                    vec![batch, more],
                    bytemuck::cast_slice(&generated),
                )?,
            ));
        }
        if self.load.draft > 0 {
            let shape = vec![batch, tokens - 1, summary.vocabulary];
            let values = bytemuck::cast_slice(&draft_logits);
            tensors.push(("draft_logits", TensorView::new(Dtype::F32, shape, values)?));
        }
        if let Some(rate) = acceptance(engine.acceptance()) {
            note!("{rate}");
        }
        output::write_tensors(&self.output, tensors)
    }
}

/// Writes F32 `[batch, tokens, width]` for each layer, from the trace of each sequence.
fn write_trace(path: &Path, mut traces: Vec<Vec<LayerOutput>>) -> Result<()> {
    let (batch, mut layers) = (traces.len(), traces.remove(0));
    for (layer, more) in traces
        .into_iter()
        .flat_map(|trace| trace.into_iter().enumerate())
    {
        layers[layer].values.extend(more.values);
    }
    let tensors = layers.iter().map(
        |LayerOutput {
             name,
             width,
             values,
         }| {
            let shape = vec![batch, values.len() / batch / width, *width];
            Ok((
                name.as_str(),
                TensorView::new(Dtype::F32, shape, bytemuck::cast_slice(values))?,
            ))
        },
    );
    output::write_tensors(path, tensors.collect::<Result<_>>()?)
}

fn read_prompts(path: &Path) -> Result<Vec<Vec<u32>>> {
    let file = std::fs::read(path)?;
    let tensors = SafeTensors::deserialize(&file).context("not a safetensors file")?;
    if let Some(other) = tensors
        .names()
        .into_iter()
        .find(|&name| name != "input_ids")
    {
        bail!("the model has no input `{other}`; it takes `input_ids` alone, without padding");
    }
    let ids = tensors.tensor("input_ids")?;
    let (Dtype::I64, &[(1..), tokens @ (1..)]) = (ids.dtype(), ids.shape()) else {
        bail!(
            "`input_ids` is {} {:?}, not I64 [batch, tokens] with at least one token",
            ids.dtype(),
            ids.shape()
        );
    };
    let id = |bytes: &[u8; 8]| {
        let id = i64::from_le_bytes(*bytes);
        u32::try_from(id)
            .ok()
            .with_context(|| format!("{id} is not a token id"))
    };
    ids.data()
        .as_chunks()
        .0
        .chunks(tokens)
        .map(|row| row.iter().map(id).collect())
        .collect()
}

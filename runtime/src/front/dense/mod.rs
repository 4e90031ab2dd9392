//! Runs any model of dense batches. Each sample is a step of its own, unless the model is an encoder. With
//! several stages, steps follow each other through the pipeline.

mod layout;
mod packing;
mod signature;

use std::cell::RefCell;
use std::collections::{BTreeMap, HashMap};

use itertools::Itertools;

use crate::checkpoint::Checkpoint;
use crate::core::mapping::Mapping;
use crate::core::{Error, Options, Result, copy_of};
use crate::exec::{Executor, Reply, Step};
use crate::front::layer_outputs::{LayerOutput, layer_outputs};
use crate::front::load::start_ranks;
use crate::front::summary::Summary;
use crate::graph::model::{Axis, Tokens};
use crate::graph::ops::{Pooled, Port};
use crate::graph::{Architecture, Entry, Program, TapPlace};

pub(crate) use self::layout::reorder;
pub(crate) use self::packing::{INPUT_IDS, Sequence};
pub(crate) use self::signature::{Named, Signature, named, one_sample};

/// A tensor in the host's memory, with its last dimension running fastest.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Array {
    pub shape: Vec<usize>,
    pub values: Vec<f32>,
}

/// Tensors under the names of an entry's inputs.
pub type Inputs = BTreeMap<String, Array>;

/// Tensors under the names of an entry's results.
pub type Outputs = BTreeMap<String, Array>;

/// A loaded model whose entries take and give whole tensors, with no KV cache.
pub struct Runner {
    pub(crate) executor: Box<dyn Executor>,
    /// The model as one rank would run it.
    pub(crate) whole: Program,
    /// Without lengths.
    pub(crate) tokens: Tokens,
    pub(crate) checkpoint: Checkpoint,
    pub(crate) stages: usize,
    /// Each takes a recording of the whole model.
    signatures: RefCell<HashMap<(Entry, Option<Pooled>), Signature>>,
    token_budget: usize,
    summary: Summary,
}

impl Runner {
    /// Loads a checkpoint with whichever of `architectures` serves it, as [`crate::Engine::load`] does.
    pub fn load(
        checkpoint: &Checkpoint,
        architectures: &[&Architecture],
        options: &Options,
    ) -> Result<Self> {
        let (config, alone) = (
            checkpoint.config(),
            Options {
                mapping: Mapping::default(),
                ..options.clone()
            },
        );
        let architecture = Architecture::serving(config, architectures)?;
        let Some(axes) = architecture.token_axes else {
            let cause = format!(
                "{} is a language model, not an encoder, a VAE or a diffusion model",
                architecture.name
            );
            return Err(Error::file(config.path(), cause));
        };
        if options.drafts > 0 {
            return Err(Error::Request("only a language model can draft".into()));
        }
        let (executor, summary, _) = start_ranks(checkpoint, architectures, options)?;
        Ok(Self {
            executor,
            whole: Program::for_ranks(checkpoint, architectures, &alone)?.remove(0),
            tokens: Tokens {
                axes,
                sp: options.mapping.sp,
                ..Tokens::default()
            },
            stages: options.micro_batches(),
            signatures: RefCell::default(),
            token_budget: options.step_limits(summary.device).tokens,
            summary,
            checkpoint: checkpoint.clone(),
        })
    }

    /// What was loaded.
    pub fn summary(&self) -> &Summary {
        &self.summary
    }

    /// Runs the entry of this name on each sample of the batch.
    ///
    /// An encoder also takes an `attention_mask` that pads on the right. Its results are zero there.
    pub fn run(&mut self, entry: &str, inputs: &Inputs) -> Result<Outputs> {
        let (signature, tokens, steps) = self.steps(entry, inputs, false)?;
        let mut replies = self.replies(&steps)?;
        let output = |port: &Port| {
            let mut samples = self.samples(&steps, &mut replies, port, &tokens)?;
            let shape = port.shape(samples.len(), &tokens)?;
            samples
                .iter_mut()
                .for_each(|it| it.resize(shape[1..].iter().product(), 0.0));
            Ok((
                port.name.into(),
                Array {
                    shape,
                    values: joined(samples),
                },
            ))
        };
        signature.results.iter().map(output).collect()
    }

    /// For each sample of [`Self::run`], the output of every layer.
    #[doc(hidden)]
    pub fn trace_layers(&mut self, entry: &str, inputs: &Inputs) -> Result<Vec<Vec<LayerOutput>>> {
        let (_, tokens, steps) = self.steps(entry, inputs, true)?;
        steps
            .into_iter()
            .map(|step| self.trace(step, &tokens))
            .collect()
    }

    /// With `apart`, even an encoder has a step for each sample.
    fn steps(
        &self,
        entry: &str,
        inputs: &Inputs,
        apart: bool,
    ) -> Result<(Signature, Tokens, Vec<Step>)> {
        let (signature, mut tokens) = (self.signature(entry, None)?, self.tokens);
        let mut inputs = signature::named(inputs);
        let mask = tokens.ragged().and_then(|_| inputs.remove(packing::MASK));
        let batch = signature.measure(&inputs, &[], &mut tokens)?;
        let steps = self.steps_of(&signature, &inputs, (batch, mask), &tokens, apart)?;
        Ok((signature, tokens, steps))
    }

    /// For inputs that have been measured.
    pub(crate) fn steps_of(
        &self,
        signature: &Signature,
        inputs: &Named,
        (batch, mask): (usize, Option<&Array>),
        tokens: &Tokens,
        apart: bool,
    ) -> Result<Vec<Step>> {
        let Some(axis) = tokens.ragged() else {
            return (0..batch)
                .map(|sample| signature.step(inputs, sample, tokens))
                .collect();
        };
        let sequences = packing::unpadded(signature, inputs, mask, batch, tokens.length(axis))?;
        let groups = sequences.chunks(if apart { 1 } else { batch });
        groups
            .map(|group| self.pack(signature, group))
            .flatten_ok()
            .collect()
    }

    pub(crate) fn signature(&self, entry: &str, pooled: Option<Pooled>) -> Result<Signature> {
        let key = (self.whole.entry(entry)?, pooled);
        if let Some(known) = self.signatures.borrow().get(&key) {
            return Ok(known.clone());
        }
        let signature = Signature::of(&self.whole, entry, pooled)
            .map_err(|error| error.sized_by(self.checkpoint.config().path()))?;
        self.signatures.borrow_mut().insert(key, signature.clone());
        Ok(signature)
    }

    /// One result of each sample, as the caller holds it.
    pub(crate) fn run_steps(
        &mut self,
        steps: &[Step],
        result: &Port,
        tokens: &Tokens,
    ) -> Result<Vec<Vec<f32>>> {
        let mut replies = self.replies(steps)?;
        self.samples(steps, &mut replies, result, tokens)
    }

    /// Every stage has a step to run, and the first has its next.
    fn replies(&mut self, steps: &[Step]) -> Result<Vec<Vec<Reply>>> {
        let (mut all, mut started) = (Vec::new(), 0);
        for (done, step) in steps.iter().enumerate() {
            while started < steps.len().min(done + self.stages + 1) {
                let outcome = self.executor.start(&steps[started]);
                outcome.inspect_err(|_| self.abandon(&steps[done..started]))?;
                started += 1;
            }
            let outcome = self.executor.finish(step);
            all.push(outcome.inspect_err(|_| self.abandon(&steps[done + 1..started]))?);
        }
        Ok(all)
    }

    /// So that no later step gets their replies.
    fn abandon(&mut self, started: &[Step]) {
        started
            .iter()
            .for_each(|step| drop(self.executor.finish(step)));
    }

    /// Takes one result out of the replies. An encoder's has no padding.
    fn samples(
        &self,
        steps: &[Step],
        replies: &mut [Vec<Reply>],
        result: &Port,
        tokens: &Tokens,
    ) -> Result<Vec<Vec<f32>>> {
        let (rows, _) = Axis::rows_and_columns(&result.axes);
        let is_split = rows.iter().any(|axis| tokens.is_split(axis.name));
        let mut samples = Vec::new();
        for (step, replies) in steps.iter().zip(replies) {
            let runs = replies
                .iter_mut()
                .filter_map(|reply| Some(reply.results.remove(result.name)?.0));
            let values = joined(runs.take(if is_split { tokens.sp } else { 1 }));
            if tokens.ragged().is_none() {
                samples.push(self.assemble(values, result, tokens)?);
                continue;
            }
            let mut rest = &values[..];
            for &length in step.sample.iter().flat_map(|it| &it.sequences) {
                let tokens = self.with_length(length as usize)?;
                let count = result.shape(1, &tokens)?.iter().product();
                let own = rest.split_off(..count).unwrap_or_default();
                samples.push(self.assemble(copy_of(own), result, &tokens)?);
            }
        }
        Ok(samples)
    }

    fn assemble(&self, mut values: Vec<f32>, result: &Port, tokens: &Tokens) -> Result<Vec<f32>> {
        self.summary.check_finite(&values)?;
        // A rank that is timed by itself gives no result.
        values.resize(result.shape(1, tokens)?.iter().product(), 0.0);
        Ok(layout::reorder(
            values.into(),
            &result.axes,
            &result.stored.concat(),
            tokens,
        ))
    }

    pub(crate) fn trace(&mut self, step: Step, tokens: &Tokens) -> Result<Vec<LayerOutput>> {
        let step = Step {
            traced: true,
            ..step
        };
        let first = step.sample.as_ref().and_then(|it| it.sequences.first());
        let tokens = &first.map_or(Ok(*tokens), |&length| self.with_length(length as usize))?;
        self.executor.start(&step)?;
        let rows = |tap: &TapPlace, group: usize| {
            let (own, all) = match &tap.tokens {
                Some(axis) => (
                    tokens.runs(axis, group).into_iter().flatten().collect(),
                    tokens.length(axis),
                ),
                None => (vec![0], 1),
            };
            let counts = group == 0 || own.len() < all;
            (if counts { own } else { Vec::new() }, all)
        };
        Ok(layer_outputs(
            &self.executor.finish(&step)?,
            self.stages,
            rows,
        ))
    }
}

/// The runs one after another, in the memory of the first.
pub(crate) fn joined(runs: impl IntoIterator<Item = Vec<f32>>) -> Vec<f32> {
    let mut runs = runs.into_iter();
    let mut all = runs.next().unwrap_or_default();
    runs.for_each(|run| all.extend(run));
    all
}

//! Runs any model of dense batches. Samples do not meet, so each is a step of its own, and with several
//! stages they follow each other through the pipeline.

mod layout;
mod signature;

use std::collections::BTreeMap;

use crate::checkpoint::Checkpoint;
use crate::core::mapping::Mapping;
use crate::core::{Dtype, Error, Options, Result};
use crate::exec::{Executor, Reply, Step};
use crate::front::layer_outputs::{LayerOutput, layer_outputs};
use crate::front::load::start_ranks;
use crate::front::summary::Summary;
use crate::graph::model::{Axis, Tokens};
use crate::graph::ops::Port;
use crate::graph::{Architecture, Program, TapPlace};

pub(crate) use self::layout::reorder;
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
    stages: usize,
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
                "{} is a language model, not a diffusion model",
                architecture.name
            );
            return Err(Error::file(config.path(), cause));
        };
        if options.drafts > 0 {
            return Err(Error::Request("a diffusion model cannot draft".into()));
        }
        let (executor, summary, _) = start_ranks(checkpoint, architectures, options)?;
        let Mapping { sp, pp, .. } = options.mapping;
        Ok(Self {
            executor,
            whole: Program::for_ranks(checkpoint, architectures, &alone)?.remove(0),
            tokens: Tokens {
                axes,
                sp,
                ..Tokens::default()
            },
            stages: pp,
            summary,
            checkpoint: checkpoint.clone(),
        })
    }

    /// What was loaded.
    pub fn summary(&self) -> &Summary {
        &self.summary
    }

    /// Runs the entry of this name once for each sample of the batch.
    pub fn run(&mut self, entry: &str, inputs: &Inputs) -> Result<Outputs> {
        let (signature, tokens, steps) = self.steps(entry, inputs)?;
        let result = &signature.result;
        let values = joined(self.run_steps(&steps, result, &tokens)?);
        let shape = result.shape(steps.len(), &tokens)?;
        Ok(Outputs::from([(
            result.name.into(),
            Array { shape, values },
        )]))
    }

    /// For each sample of [`Self::run`], the output of every layer.
    #[doc(hidden)]
    pub fn trace_layers(&mut self, entry: &str, inputs: &Inputs) -> Result<Vec<Vec<LayerOutput>>> {
        let (_, tokens, steps) = self.steps(entry, inputs)?;
        steps
            .into_iter()
            .map(|step| self.trace(step, &tokens))
            .collect()
    }

    fn steps(&self, entry: &str, inputs: &Inputs) -> Result<(Signature, Tokens, Vec<Step>)> {
        let (signature, mut tokens) = (self.signature(entry)?, self.tokens);
        let inputs = signature::named(inputs);
        let batch = signature.measure(&inputs, &[], &mut tokens)?;
        let steps = (0..batch)
            .map(|sample| signature.step(&inputs, sample, &tokens))
            .collect();
        Ok((signature, tokens, steps))
    }

    pub(crate) fn signature(&self, entry: &str) -> Result<Signature> {
        Signature::of(&self.whole, entry)
            .map_err(|error| error.sized_by(self.checkpoint.config().path()))
    }

    /// The result of each step, as the caller holds it.
    pub(crate) fn run_steps(
        &mut self,
        steps: &[Step],
        result: &Port,
        tokens: &Tokens,
    ) -> Result<Vec<Vec<f32>>> {
        let (mut all, mut started) = (Vec::new(), 0);
        for (done, step) in steps.iter().enumerate() {
            while started < steps.len().min(done + self.stages) {
                self.executor.start(&steps[started])?;
                started += 1;
            }
            all.push(self.executor.finish(step)?);
        }
        all.into_iter()
            .map(|replies| self.assemble(replies, result, tokens))
            .collect()
    }

    fn assemble(&self, replies: Vec<Reply>, result: &Port, tokens: &Tokens) -> Result<Vec<f32>> {
        let (rows, _) = Axis::rows_and_columns(&result.axes);
        let is_split = rows.iter().any(|axis| tokens.is_split(axis.name));
        let runs = replies
            .into_iter()
            .filter_map(|reply| Some(reply.result?.0));
        let mut values = joined(runs.take(if is_split { tokens.sp } else { 1 }));
        if values.iter().filter(|value| !value.is_finite()).count() > 0 {
            return Err(Error::Request(match self.summary.dtype {
                Dtype::F16 => "the result is not finite: f16 overflows above 65504, so try bf16",
                _ => "the result is not finite: the inputs, the weights or the config are damaged",
            }.into()));
        }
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

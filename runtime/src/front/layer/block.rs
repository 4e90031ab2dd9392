//! A layer that runs by itself, as a model whose logits are the layer's result.

use std::cell::Cell;
use std::sync::Arc;

use crate::checkpoint::{Checkpoint, ConfigFile};
use crate::core::mapping::Mapping;
use crate::core::{Device, Error, MAX_LOGIT_ROWS, Result};
use crate::front::testing::{Subject, Trial};
use crate::graph::model::{Axis, Loader};
use crate::graph::{Model, Recorder, Tensor};

type Body = dyn Fn(&Call) -> Result<Tensor> + Send + Sync;

/// A generated block or a hand-written layer, set up to run outside a model.
#[derive(Clone)]
pub struct Block {
    body: Arc<Body>,
    /// Random if absent.
    inputs: Option<Arc<Inputs>>,
}

struct Inputs {
    tokens: usize,
    values: Vec<Vec<f32>>,
}

/// What the body of a [`Block`] works with.
pub struct Call<'a> {
    pub cx: &'a Recorder,
    /// The root of the checkpoint's names.
    pub at: &'a Loader,
    pub config: &'a ConfigFile,
    inputs: Option<&'a Inputs>,
    taken: Cell<usize>,
}

impl Block {
    /// `body` loads the layer and calls it. It returns `[tokens, ..]`, which may be split or a
    /// partial sum.
    pub fn new(body: impl Fn(&Call) -> Result<Tensor> + Send + Sync + 'static) -> Self {
        Self {
            body: Arc::new(body),
            inputs: None,
        }
    }

    /// Runs one sequence of 1 to 1,024 tokens on the CPU, in f32. Each input, and the result, has
    /// a row for each token.
    pub fn run(
        &self,
        checkpoint: &Checkpoint,
        tokens: usize,
        inputs: &[&[f32]],
    ) -> Result<Vec<f32>> {
        if !(1..=MAX_LOGIT_ROWS).contains(&tokens) {
            return Err(Error::Request(format!(
                "a block runs 1 to {MAX_LOGIT_ROWS} tokens, not {tokens}"
            )));
        }
        let values = inputs.iter().map(|input| input.to_vec()).collect();
        let given = Self {
            body: self.body.clone(),
            inputs: Some(Arc::new(Inputs { tokens, values })),
        };
        Trial::new(&given, checkpoint, &Mapping::default())?.run(Device::Cpu, &[tokens])
    }
}

impl Call<'_> {
    /// The next input, as `[tokens, axes..]`. Of a split axis, a rank gets its own run.
    pub fn input(&self, axes: &[Axis]) -> Result<Tensor> {
        let index = self.taken.replace(self.taken.get() + 1);
        let Some(Inputs { tokens, values }) = self.inputs else {
            return self
                .cx
                .random_rows(&self.at.child("input").child(index), axes);
        };
        let width = (axes.iter()).fold(1, |width, axis| axis.whole.saturating_mul(width));
        match values.get(index) {
            None => Err(Error::Request(format!("input {index} is not given"))),
            Some(rows) if rows.len() != width.saturating_mul(*tokens) => {
                Err(Error::Request(format!(
                    "input {index} has {} numbers, but must have {tokens} rows of {width}",
                    rows.len()
                )))
            }
            Some(rows) => self.cx.given_rows(rows, axes),
        }
    }
}

impl Subject for Block {
    fn model(&self, config: &ConfigFile, at: Loader) -> Result<Box<dyn Model>> {
        Ok(Box::new(BlockModel {
            block: self.clone(),
            config: config.clone(),
            at,
        }))
    }
}

struct BlockModel {
    block: Block,
    config: ConfigFile,
    at: Loader,
}

impl Model for BlockModel {
    fn record(&self, _: &str, cx: &Recorder) -> Result<()> {
        let call = Call {
            cx,
            at: &self.at,
            config: &self.config,
            inputs: self.block.inputs.as_deref(),
            taken: Cell::new(0),
        };
        let result = (self.block.body)(&call)?;
        let (taken, given) = (call.taken.get(), call.inputs.map(|it| it.values.len()));
        match given {
            Some(given) if given > taken => Err(Error::Request(format!(
                "{given} inputs are given, but the block takes {taken}"
            ))),
            _ => cx.output_whole(result),
        }
    }
}

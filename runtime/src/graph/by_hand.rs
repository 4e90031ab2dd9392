//! Recording what only Rust that a person wrote needs: the compiler has its own ways.

use super::kernel::{ADD, Kernel, Output};
use super::recorder::{Recorder, Tensor, View, mismatch};
use crate::core::{Dtype, Error, Result};
use crate::graph::model::{Axis, Embedding, Loader, Weight};
use crate::graph::ops::Storage;

/// How many different rows a random input has.
const RANDOM_ROWS: usize = 61;

static WIDE_ADD: Kernel = Kernel {
    outputs: &[Output::WideElement],
    ..ADD
};

/// One row that holds the scalars.
static SCALARS: Kernel = Kernel {
    name: "scalars",
    origin: "runtime",
    is_gelu: false,
    stays_apart: false,
    outputs: &[Output::Element],
    cuda: r#"static_assert(false, "given numbers run on the CPU");"#,
    cpu: |row| row.outputs[0].copy_from_slice(row.scalars),
};

impl Recorder {
    /// The sum of two tensors with the same axes. A partial sum is all-reduced first.
    pub fn add(&self, a: Tensor, b: Tensor) -> Result<Tensor> {
        let [left, right] = [a, b].map(|term| self.view(term).axes);
        let run = |axis: &Axis| (axis.name, axis.start, axis.len);
        if !left.iter().map(run).eq(right.iter().map(run)) {
            return Err(mismatch("a sum", &left, &right));
        }
        let is_wide = [a, b]
            .map(|it| self.dtype_of_tensor(it))
            .contains(&Dtype::F32);
        let kernel = if is_wide { &WIDE_ADD } else { &ADD };
        let [sum] = self.fused(
            kernel,
            &[],
            &[self.all_reduce(a)?, self.all_reduce(b)?],
            &[],
        )?;
        Ok(sum)
    }

    /// `[tokens, axes..]` from the first rows of `values`. Only one CPU rank can replay it.
    pub(crate) fn given_rows(&self, values: &[f32], axes: &[Axis]) -> Result<Tensor> {
        let axes = [&[self.tokens()], axes].concat();
        let all = [Axis::unsplit("all", Axis::held(&axes))];
        let space = self.tensor(View::dense(Storage::Zeros, &all));
        let [numbers] = self.fused(&SCALARS, &all, &[space], &values[..all[0].len])?;
        Ok(self.dense(self.matrix(numbers)?, &axes))
    }

    /// `[tokens, axes..]`, with each token's row of a table that a bare config fills at random.
    pub(crate) fn random_rows(&self, at: &Loader, axes: &[Axis]) -> Result<Tensor> {
        let axes = [&[self.tokens()], axes].concat();
        let whole = Vec::from_iter(axes.iter().map(|axis| axis.replicated()));
        let vocab = Axis::unsplit("rows", RANDOM_ROWS);
        // Random values shrink with the last dimension, and these should have a variance of 1.
        let table = Weight::load(at, &[&[vocab], &whole[1..], &[Axis::unsplit("one", 1)]])?;
        let rows = self.embed(
            self.input("ids")?,
            &Embedding {
                table,
                vocab,
                untied: Default::default(),
            },
        )?;
        Ok(self.slice(self.dense(self.matrix(rows)?, &whole), &axes))
    }

    /// Hands the host all of a tensor, in place of the logits.
    pub(crate) fn output_whole(&self, tensor: Tensor) -> Result<()> {
        if self.view(tensor).axes.first() != Some(&self.tokens()) {
            let cause = "a block's result must have `tokens` as its first axis";
            return Err(Error::Model(cause.into()));
        }
        let whole = self.all_gather(self.all_reduce(tensor)?)?;
        self.output("logits", self.copy(whole, Dtype::F32)?)?;
        self.record
            .borrow_mut()
            .logits
            .iter_mut()
            .for_each(|logits| logits.vocabulary = None);
        Ok(())
    }
}

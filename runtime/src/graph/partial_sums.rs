//! Which ranks' values add up to a tensor.
//!
//! The compiler calls a value partial if some mapping makes it so. Under the mapping at hand it may
//! be complete already: on one rank, with its axis replicated, or summed within groups that no two
//! ranks share. So the recorder keeps track, and records only the collectives that are needed.

use super::kernel::Kernel;
use super::recorder::{Recorder, Tensor, View, mismatch};
use crate::core::{Dtype, Error, Result};
use crate::graph::model::Axis;

/// All ranks agree on whether a tensor is complete.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum PartialSum {
    Complete,
    /// This rank holds one of them.
    Own,
    /// This rank holds a copy of one that counts for another rank.
    Duplicate,
}

impl Recorder {
    /// For a sum `over` some of the axes in `space`.
    pub(super) fn partial_of_sum(&self, over: &[Axis], space: &[Axis]) -> PartialSum {
        if !over.iter().any(|axis| axis.divided) {
            PartialSum::Complete
        } else if Axis::counts(space, &self.rank, self.rank.tp_rank) {
            PartialSum::Own
        } else {
            PartialSum::Duplicate
        }
    }

    pub(super) fn with_partial(&self, tensor: Tensor, partial: PartialSum) -> Tensor {
        self.tensor(View {
            partial,
            ..self.view(tensor)
        })
    }

    pub(super) fn is_partial(&self, tensor: Tensor) -> bool {
        self.view(tensor).partial != PartialSum::Complete
    }

    /// What this rank adds to a sum over all ranks. A complete value counts for the first.
    pub(super) fn own_term(&self, tensor: Tensor) -> Tensor {
        match self.view(tensor).partial {
            PartialSum::Own => tensor,
            PartialSum::Complete if self.rank.tp_rank == 0 => tensor,
            _ => self.zeros_like(tensor),
        }
    }

    /// What an `extern` block gave, held to its declaration: `[tokens, axes..]`, in f32 if `wide`,
    /// and one term of a sum where `sums` is split.
    #[doc(hidden)]
    pub fn extern_result(
        &self,
        block: &str,
        result: Tensor,
        axes: &[Axis],
        sums: &[Axis],
        wide: bool,
    ) -> Result<Tensor> {
        let (found, wanted) = (self.view(result).axes, [&[self.tokens()], axes].concat());
        let run = |axis: &Axis| (axis.name, axis.len);
        if !found.iter().map(run).eq(wanted.iter().map(run)) {
            return Err(mismatch(
                &format!("the result of `{block}`"),
                &found,
                &wanted,
            ));
        }
        let terms = self.partial_of_sum(sums, &[sums, axes].concat());
        if terms == PartialSum::Complete && self.is_partial(result) {
            return Err(Error::Model(format!(
                "`{block}` gives a partial sum, but its `@sums` names no split axis"
            )));
        }
        let dtype = if wide { Dtype::F32 } else { self.dtype };
        let result = match self.dtype_of_tensor(result) == dtype {
            true => result,
            false => self.copy(result, dtype)?,
        };
        Ok(self.tensor(View {
            axes: wanted,
            partial: terms,
            ..self.view(result)
        }))
    }

    /// The same for several results, each with its axes and whether it is wide.
    #[doc(hidden)]
    pub fn extern_results<const N: usize>(
        &self,
        block: &str,
        mut results: [Tensor; N],
        declared: [(&[Axis], bool); N],
        sums: &[Axis],
    ) -> Result<[Tensor; N]> {
        for (result, (axes, wide)) in results.iter_mut().zip(declared) {
            *result = self.extern_result(block, *result, axes, sums, wide)?;
        }
        Ok(results)
    }

    /// [`Self::fused`], for a kernel that adds or scales partial sums. `terms` has, for each
    /// output, the indices of the inputs that it is a sum of.
    #[doc(hidden)]
    pub fn fused_sums<const N: usize>(
        &self,
        kernel: &'static Kernel,
        over: &[Axis],
        inputs: &[Tensor],
        scalars: &[f32],
        terms: [&[usize]; N],
    ) -> Result<[Tensor; N]> {
        let terms = terms.map(|places| {
            places
                .iter()
                .any(|&n| self.is_partial(inputs[n]))
                .then_some(places)
        });
        let mut inputs = inputs.to_vec();
        for &n in terms.into_iter().flatten().flatten() {
            inputs[n] = self.own_term(inputs[n]);
        }
        let outputs: [Tensor; N] = self.fused(kernel, over, &inputs, scalars)?;
        Ok(std::array::from_fn(|n| match terms[n] {
            Some(_) => self.with_partial(outputs[n], PartialSum::Own),
            None => outputs[n],
        }))
    }
}

//! Keeping each layer's output, in a step that is traced. In any other, nothing is recorded.

use serde::{Deserialize, Serialize};

use super::record::Matrix;
use super::recorder::{Recorder, Tensor};
use crate::core::Result;
use crate::graph::model::{Axis, LayerPath, Weight};

use super::ops::Storage;

/// A rank's piece of a layer's output.
#[derive(Clone, Debug)]
pub(crate) struct Tap {
    pub place: TapPlace,
    pub rows: Matrix,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct TapPlace {
    /// The layer's path in the checkpoint.
    pub name: String,
    /// Tells apart the parts of a joined layer, and the terms of a sum that is left pending.
    pub part: usize,
    /// Whether it is one term of a sum over the stage's ranks.
    pub partial: bool,
    /// Where its columns lie among the `width` of all ranks and parts.
    pub columns: Vec<usize>,
    pub width: usize,
    /// The token axis of a dense model's layer, if it has one.
    pub tokens: Option<String>,
}

/// A block's result: a tensor, or a residual and a branch that are yet to be added.
pub trait Summands: Copy {
    fn summands(self) -> Vec<Tensor>;
}

impl Summands for Tensor {
    fn summands(self) -> Vec<Tensor> {
        vec![self]
    }
}

impl Summands for (Tensor, Tensor) {
    fn summands(self) -> Vec<Tensor> {
        vec![self.0, self.1]
    }
}

impl Recorder {
    /// Notes a block's result, and passes it on.
    #[doc(hidden)]
    pub fn trace<S: Summands>(&self, LayerPath(path): &LayerPath, result: S) -> Result<S> {
        if self.bucket.traced && !path.is_empty() {
            for (part, summand) in result.summands().into_iter().enumerate() {
                self.keep(path, part, None, summand)?;
            }
        }
        Ok(result)
    }

    /// Notes the output of a matmul or an embedding.
    pub(super) fn tap(&self, weight: &Weight, output: Tensor) -> Result<()> {
        if !self.bucket.traced {
            return Ok(());
        }
        let name = weight.name.strip_suffix(".weight").unwrap_or(&weight.name);
        self.keep(name, weight.part(), weight.stored_outputs(), output)
    }

    /// `stored` has the columns and the width, where the tensor's axes do not give them.
    fn keep(
        &self,
        name: &str,
        part: usize,
        stored: Option<(Vec<usize>, usize)>,
        output: Tensor,
    ) -> Result<()> {
        let wanted = &self.role.traced_layers;
        if !wanted.is_empty() && !wanted.iter().any(|end| is_path_of(name, end)) {
            return Ok(());
        }
        let axes = self.view(output).axes;
        let ([.., tokens], row) = Axis::rows_and_columns(&axes) else {
            return Ok(());
        };
        if tokens.len == 0 || matches!(self.view(output).storage, Storage::Score(_)) {
            return Ok(());
        }
        let (columns, width) = stored.unwrap_or_else(|| {
            let columns = Axis::runs(row).into_iter().flatten();
            (
                columns.collect(),
                row.iter().map(|axis| axis.whole).product(),
            )
        });
        let partial = self.is_partial(output);
        let rows = self.flat_matrix(if partial {
            self.own_term(output)
        } else {
            output
        })?;
        let place = TapPlace {
            name: name.to_owned(),
            part,
            partial,
            columns,
            width,
            tokens: (*tokens != self.tokens()).then(|| tokens.name.to_owned()),
        };
        self.record.borrow_mut().taps.push(Tap { place, rows });
        Ok(())
    }
}

/// Whether `end` is the whole path, or its last names.
pub(crate) fn is_path_of(path: &str, end: &str) -> bool {
    path.strip_suffix(end)
        .is_some_and(|start| start.is_empty() || start.ends_with('.'))
}

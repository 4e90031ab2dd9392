//! Recording what crosses between the ranks of a stage. A collective over one rank is dropped here.

use super::recorder::View;
use super::{Exchange, Matrix, Op, Recorder, Storage, Tensor};
use crate::model::Axis;
use crate::{Error, Result};

impl Recorder {
    pub fn all_reduce(&self, partial: Tensor) -> Result<Tensor> {
        let view = self.view(partial);
        if self.rank.mapping.tp == 1 || view.storage == Storage::Zeros {
            return Ok(partial);
        }
        let x = self.flat_matrix(partial)?;
        let (sum, out) = self.allocate(&view.axes, self.dtype_of(x));
        self.push(Op::Exchange(Exchange::AllReduce { x, out }));
        Ok(sum)
    }

    /// Makes `[tokens, axis]` whole on every rank.
    pub fn all_gather(&self, split: Tensor, axis: Axis) -> Result<Tensor> {
        if !axis.dealt {
            return Ok(split);
        }
        let [tokens, _] = self.view(split).axes[..] else {
            return Err(Error::Model(format!(
                "only [tokens, {}] can be gathered",
                axis.name
            )));
        };
        let whole = self.gather_columns(self.flat_matrix(split)?, axis);
        let axes = [tokens, Axis::unsplit(axis.name, axis.whole)];
        Ok(self.tensor(View::dense(Storage::Buffer(whole.buffer), &axes)))
    }

    /// Every rank's run of `axis`, side by side. Runs travel padded to the widest.
    pub(super) fn gather_columns(&self, own: Matrix, axis: Axis) -> Matrix {
        let shares = 0..self.rank.mapping.tp;
        let runs = Vec::from_iter(shares.flat_map(|share| self.rank.parts(share, &[axis.whole])));
        let widest = runs.iter().map(ExactSizeIterator::len).max().unwrap_or(0);
        let x = if own.width < widest {
            self.arrange(vec![(0, own)], widest)
        } else {
            own
        };
        let dtype = self.dtype_of(x);
        let out = (self.record.borrow_mut()).allocate(runs.len() * x.rows, widest, dtype);
        self.push(Op::Exchange(Exchange::AllGather { x, out }));
        let pieces = runs.iter().enumerate().map(|(share, run)| {
            let piece = Matrix {
                offset: share * x.elements(),
                rows: x.rows,
                width: run.len(),
                ..out
            };
            (run.start, piece)
        });
        self.arrange(pieces.collect(), axis.whole)
    }
}

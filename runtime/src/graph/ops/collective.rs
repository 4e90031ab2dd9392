//! Recording what crosses between the ranks of a group. A collective that the mapping makes
//! needless is dropped here.

use std::iter;

use super::Op;
use super::exchange::Exchange;
use super::region::Storage;
use crate::core::Result;
use crate::core::mapping::CommGroup;
use crate::graph::model::Axis;
use crate::graph::partial_sums::PartialSum;
use crate::graph::recorder::View;
use crate::graph::{MAX, Matrix, Recorder, Tensor};

impl Recorder {
    /// Each element is summed over the ranks that hold it.
    pub fn all_reduce(&self, partial: Tensor) -> Result<Tensor> {
        if let Some(sum) = self.reduce_with_siblings(partial)? {
            return Ok(sum);
        }
        let axes = self.view(partial).axes;
        let term = match self.view(partial).partial {
            PartialSum::Complete => return Ok(partial),
            PartialSum::Own => partial,
            PartialSum::Duplicate => {
                self.copy(self.zeros_like(partial), self.dtype_of_tensor(partial))?
            }
        };
        let whole = Vec::from_iter(axes.iter().map(|axis| axis.replicated()));
        // Ranks that hold different elements put zeros in place of the others.
        let x = if axes.iter().any(|axis| axis.divided) {
            let (own, columns) = self.token_rows(term)?;
            self.arrange(pieces(own, &columns), whole_width(&columns))
        } else {
            self.flat_matrix(term)?
        };
        let out = self.new_matrix(x.rows, x.width, self.dtype_of(x));
        self.push(Op::Exchange(Exchange::AllReduce { x, out }));
        Ok(self.slice(self.dense(out, &whole), &axes))
    }

    /// Layers that ran as one matmul lie side by side, and are all partial or all complete. So one
    /// all-reduce serves them all.
    fn reduce_with_siblings(&self, partial: Tensor) -> Result<Option<Tensor>> {
        let view = self.view(partial);
        let is_part = |own: &Matrix| {
            own.pitch > own.width
                && self.is_partial(partial)
                && !view.axes.iter().any(|axis| axis.divided)
        };
        let Some(own) = view.as_matrix().filter(is_part) else {
            return Ok(None);
        };
        let known = self.reduced.borrow().get(&own.buffer).copied();
        let sum = match known {
            Some(sum) => sum,
            None => {
                let axes = [
                    Axis::of_rows("rows", own.rows),
                    Axis::unsplit("merged", own.pitch),
                ];
                let all = self.with_partial(self.dense(own, &axes), view.partial);
                self.matrix(self.all_reduce(all)?)?.buffer
            }
        };
        self.reduced.borrow_mut().insert(own.buffer, sum);
        Ok(Some(self.tensor(View {
            storage: Storage::Buffer(sum),
            partial: PartialSum::Complete,
            ..view
        })))
    }

    /// The largest of the ranks' values, for a tensor with no split axis.
    #[doc(hidden)]
    pub fn all_max(&self, own: Tensor) -> Result<Tensor> {
        if !self.is_partial(own) {
            return Ok(own);
        }
        let all = self.gather_flat(self.flat_matrix(own)?, CommGroup::Tp);
        let ranks = Axis::unsplit("tensor-parallel rank", self.rank.mapping.tp_size());
        let axes = Vec::from_iter(iter::once(ranks).chain(self.view(own).axes));
        let [largest] = self.fused(&MAX, &[ranks], &[self.dense(all, &axes)], &[])?;
        Ok(largest)
    }

    /// Gives every rank the whole of each axis.
    pub fn all_gather(&self, split: Tensor) -> Result<Tensor> {
        let view = self.view(split);
        let axes = Vec::from_iter(view.axes.iter().map(|axis| axis.replicated()));
        if view.storage == Storage::Zeros || !view.axes.iter().any(|axis| axis.divided) {
            return Ok(self.tensor(View { axes, ..view }));
        }
        let (own, columns) = self.token_rows(split)?;
        Ok(self.dense(self.gather_columns(own, &columns), &axes))
    }

    /// This rank's run of each axis of a replicated tensor. It takes no launch.
    #[doc(hidden)]
    pub fn slice(&self, whole: Tensor, axes: &[Axis]) -> Tensor {
        let mut view = self.view(whole);
        for ((held, stride), axis) in view.axes.iter_mut().zip(&view.strides).zip(axes) {
            if axis.dealt {
                view.offset += axis.start * stride;
                *held = *axis;
            }
        }
        self.tensor(view)
    }

    /// Whole rows, from each rank's `columns` of them. They travel padded to the widest.
    pub(crate) fn gather_columns(&self, own: Matrix, columns: &[Axis]) -> Matrix {
        let rank = &self.rank;
        let of_tp_rank =
            |tp_rank| Vec::from_iter(columns.iter().map(|axis| axis.for_tp_rank(rank, tp_rank)));
        let shares = Vec::from_iter((0..rank.mapping.tp_size()).map(of_tp_rank));
        let widest = shares
            .iter()
            .map(|axes| Axis::held(axes))
            .fold(0, usize::max);
        let padded = match own.width == widest && own.pitch == widest {
            true => own,
            false => self.arrange(vec![(0, own)], widest),
        };
        let all = self.gather_flat(padded, CommGroup::Tp);
        let mut placed = Vec::new();
        for (tp_rank, axes) in shares.iter().enumerate() {
            if Axis::counts(axes, rank, tp_rank) {
                let theirs = Matrix {
                    offset: tp_rank * own.rows * widest,
                    rows: own.rows,
                    ..all
                };
                placed.extend(pieces(theirs, axes));
            }
        }
        placed.sort_by_key(|&(column, _)| column);
        self.arrange(placed, whole_width(columns))
    }

    /// Each rank's rows, one rank below another.
    pub(super) fn gather_flat(&self, x: Matrix, comm_group: CommGroup) -> Matrix {
        let rows = self.rank.partners(comm_group).len() * x.rows;
        let out = self.new_matrix(rows, x.width, self.dtype_of(x));
        self.push(Op::Exchange(Exchange::AllGather { comm_group, x, out }));
        out
    }

    /// The tensor with a row for each token, or as one row if it has none; and the axes of a row.
    fn token_rows(&self, tensor: Tensor) -> Result<(Matrix, Vec<Axis>)> {
        let mut view = self.view(tensor);
        if view.axes.first().is_none_or(|first| !first.numbers_rows) {
            view.strides.insert(0, Axis::held(&view.axes));
            view.axes.insert(0, Axis::of_rows("rows", 1));
        }
        let columns = Axis::rows_and_columns(&view.axes).1.to_vec();
        Ok((self.matrix(self.tensor(view))?, columns))
    }
}

/// Cuts rows that hold a rank's `columns` into runs, each with its first column in the whole row.
fn pieces(rows: Matrix, columns: &[Axis]) -> Vec<(usize, Matrix)> {
    let mut end = rows.offset;
    let pieces = Axis::runs(columns).into_iter().map(|run| {
        let (offset, width) = (end, run.len());
        end += width;
        (
            run.start,
            Matrix {
                offset,
                width,
                ..rows
            },
        )
    });
    pieces.collect()
}

fn whole_width(columns: &[Axis]) -> usize {
    columns.iter().map(|axis| axis.whole).product()
}

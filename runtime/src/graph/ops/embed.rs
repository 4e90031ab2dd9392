//! Embedding lookup, of token ids or of positions.

use super::region::Storage;
use super::{Effect, Op, Operation};
use crate::core::{Dtype, Error, Result};
use crate::graph::model::Embedding;
use crate::graph::recorder::View;
use crate::graph::{
    BufferId, Call, Cost, Matrix, Record, Recorder, StepSize, Tensor, WeightBuffer, WeightId,
};

/// Row `id - first_id` of the table for each token, or zeros if another rank holds that row.
#[derive(Clone, Debug)]
pub(crate) struct Embed {
    pub table: WeightId,
    pub first_id: usize,
    pub ids: Ids,
    pub out: Matrix,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Ids {
    Tokens,
    /// A token's position plus this.
    Positions(usize),
    /// An f32 for each row. One that the whole table lacks gives NaN.
    Numbers {
        ids: Matrix,
        rows_in_table: usize,
    },
}

impl Operation for Embed {
    fn reads(&self) -> Vec<BufferId> {
        match self.ids {
            Ids::Tokens | Ids::Positions(_) => Vec::new(),
            Ids::Numbers { ids, .. } => vec![ids.buffer],
        }
    }

    fn writes(&self) -> Vec<BufferId> {
        vec![self.out.buffer]
    }

    fn effect(&self) -> Effect {
        Effect::None
    }

    fn cost(&self, _: &Record, _: StepSize) -> Cost {
        // The rows that it reads are too few to count.
        Cost {
            weights: vec![(self.table, 0.0)],
            ..Cost::default()
        }
    }

    fn calls(&self, _: &Record) -> Vec<Call> {
        vec![Call::named("embed")]
    }
}

impl Recorder {
    /// Each token's position plus `offset`, as ids for [`Self::embed`].
    #[doc(hidden)]
    pub fn positions(&self, offset: i64) -> Result<Tensor> {
        let negative = |_| Error::Model(format!("positions cannot start at {offset}"));
        Ok(self.tensor(View {
            offset: offset.try_into().map_err(negative)?,
            ..View::dense(Storage::Positions, &[self.tokens()])
        }))
    }

    /// A partial sum where the vocabulary is split.
    #[doc(hidden)]
    pub fn embed(&self, ids: Tensor, embedding: &Embedding) -> Result<Tensor> {
        let (tensor, view, rows_in_table) = (ids, self.view(ids), embedding.vocab.whole);
        let ids = match view.storage {
            Storage::Ids => Ids::Tokens,
            Storage::Positions if view.offset < rows_in_table => Ids::Positions(view.offset),
            Storage::Positions => {
                return Err(Error::Model(format!(
                    "`{}` has {rows_in_table} rows, so none for position {}",
                    embedding.table.name, view.offset
                )));
            }
            // A stage that has no part in a loop is given zeros.
            Storage::Zeros if !self.sample.axes.is_empty() => {
                return self.embed(self.copy(tensor, Dtype::F32)?, embedding);
            }
            _ if !self.sample.axes.is_empty() => Ids::Numbers {
                ids: self.flat_matrix(tensor)?,
                rows_in_table,
            },
            _ => {
                return Err(Error::Model(
                    "an embedding takes token ids or positions".into(),
                ));
            }
        };
        let table = self.weight_buffer(WeightBuffer::matrix([&embedding.table], self.dtype));
        let (_, width) = embedding.table.rows_and_columns();
        let (rows, out) = self.allocate(&[view.axes, width].concat(), self.dtype);
        self.push(Op::Embed(Embed {
            table,
            first_id: embedding.vocab.start,
            ids,
            out,
        }));
        let rows = self.with_partial(
            rows,
            self.partial_of_sum(&[embedding.vocab], &[embedding.vocab]),
        );
        self.tap(&embedding.table, rows)?;
        let record = &mut *self.record.borrow_mut();
        let (limit, room) = match ids {
            Ids::Tokens => (&mut record.vocabulary, rows_in_table),
            Ids::Positions(offset) => (&mut record.context, rows_in_table - offset),
            Ids::Numbers { ids, .. } => {
                match record.inputs.iter_mut().find(|port| port.rows == ids) {
                    Some(port) => (&mut port.ids_below, rows_in_table),
                    None => return Ok(rows),
                }
            }
        };
        *limit = Some(room.min(limit.unwrap_or(room)));
        Ok(rows)
    }
}

//! Embedding lookup, of token ids or of positions.

use super::region::Storage;
use super::{Effect, Op, Operation};
use crate::core::{Error, Result};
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
    /// If present, a token's position plus this stands for its id.
    pub position_offset: Option<usize>,
    pub out: Matrix,
}

impl Operation for Embed {
    fn reads(&self) -> Vec<BufferId> {
        Vec::new()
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
        let (ids, rows_in_table) = (self.view(ids), embedding.vocab.whole);
        let position_offset = match ids.storage {
            Storage::Ids => None,
            Storage::Positions if ids.offset < rows_in_table => Some(ids.offset),
            Storage::Positions => {
                return Err(Error::Model(format!(
                    "`{}` has {rows_in_table} rows, so none for position {}",
                    embedding.table.name, ids.offset
                )));
            }
            _ => {
                return Err(Error::Model(
                    "an embedding takes token ids or positions".into(),
                ));
            }
        };
        let table = self.weight_buffer(WeightBuffer::matrix([&embedding.table], self.dtype));
        let (_, width) = embedding.table.rows_and_columns();
        let (rows, out) = self.allocate(&[&[self.tokens()], &width[..]].concat(), self.dtype);
        self.push(Op::Embed(Embed {
            table,
            first_id: embedding.vocab.start,
            position_offset,
            out,
        }));
        let rows = self.with_partial(
            rows,
            self.partial_of_sum(&[embedding.vocab], &[embedding.vocab]),
        );
        self.tap(&embedding.table, rows)?;
        let record = &mut *self.record.borrow_mut();
        let (limit, room) = match position_offset {
            None => (&mut record.vocabulary, rows_in_table),
            Some(offset) => (&mut record.context, rows_in_table - offset),
        };
        *limit = Some(room.min(limit.unwrap_or(room)));
        Ok(rows)
    }
}

//! Recording embeddings, linear layers and batched products.

use super::region::Storage;
use super::{Op, Product};
use crate::core::{Dtype, Error, Result};
use crate::graph::model::{Axis, Embedding, Linear, Weight};
use crate::graph::quantization::Role;
use crate::graph::record::SlabId;
use crate::graph::recorder::{Recorder, Tensor, View, matrix_axes, mismatch};
use crate::graph::weight_buffer::{Part, Slab};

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
        let table = self.slab(Slab::matrix([&embedding.table], self.dtype));
        let (_, width) = embedding.table.rows_and_columns();
        let (rows, out) = self.allocate(&[&[self.tokens()], &width[..]].concat(), self.dtype);
        self.push(Op::Embed {
            table,
            first_id: embedding.vocab.start,
            position_offset,
            out,
        });
        let rows = self.with_terms(
            rows,
            self.terms_of_sum(&[embedding.vocab], &[embedding.vocab]),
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

    /// Several layers of one input, as one product unless only some are quantised. Partial sums
    /// where the input is split.
    pub fn linear<const N: usize>(&self, x: Tensor, layers: [&Linear; N]) -> Result<[Tensor; N]> {
        let is_quantized = |layer: &Linear| self.quantization.covers(&layer.weight, Role::Ordinary);
        if layers
            .iter()
            .all(|layer| is_quantized(layer) == is_quantized(layers[0]))
        {
            return self.multiply(x, 0, layers, Role::Ordinary);
        }
        let mut outputs = [x; N];
        for (output, layer) in outputs.iter_mut().zip(layers) {
            [*output] = self.multiply(x, 0, [layer], Role::Ordinary)?;
        }
        Ok(outputs)
    }

    /// One layer, with a result in f32. Where it can be, that is not rounded on the way.
    #[doc(hidden)]
    pub fn wide_linear(&self, x: Tensor, layer: &Linear) -> Result<Tensor> {
        let [product] = self.multiply(x, 0, [layer], Role::Precise)?;
        if self.widen(self.matrix(product)?) {
            return Ok(product);
        }
        let copy = self.copy(product, Dtype::F32)?;
        Ok(self.with_terms(copy, self.view(product).terms))
    }

    /// `[tokens, batch.., over..]` times a weight with those axes and more, in any order: a product
    /// for each index of the batch axes. A partial sum where `over` is split.
    #[doc(hidden)]
    pub fn matmul(&self, x: Tensor, weight: &Weight, over: &[Axis]) -> Result<Tensor> {
        let axes = self.view(x).axes;
        let (_, columns) = Axis::rows_and_columns(&axes);
        let batch = &columns[..columns.len() - over.len()];
        let layer = Linear {
            weight: weight.as_matrix(batch, over),
            bias: None,
        };
        let [product] = self.multiply(x, batch.len(), [&layer], Role::Batched)?;
        Ok(product)
    }

    pub(super) fn layer_slab<const N: usize>(&self, weights: [&Weight; N], role: Role) -> SlabId {
        self.slab(Slab {
            quantized: self.quantization.of(&weights, role),
            ..Slab::matrix(weights, self.dtype)
        })
    }

    /// The `batch_axes` that follow `tokens` in `x` also start the rows of each weight.
    fn multiply<const N: usize>(
        &self,
        x: Tensor,
        batch_axes: usize,
        layers: [&Linear; N],
        role: Role,
    ) -> Result<[Tensor; N]> {
        let axes = self.view(x).axes;
        let (tokens, rest) = matrix_axes(&axes);
        let (batch, from) = rest.split_at(batch_axes);
        let shapes = layers.map(|layer| layer.weight.rows_and_columns());
        if let Some((_, wanted)) = shapes
            .iter()
            .find(|(_, wanted)| Axis::held(wanted) != Axis::held(from))
        {
            return Err(mismatch("a linear layer", from, wanted));
        }

        let x = self.narrow_matrix(x)?;
        let weight = self.layer_slab(layers.map(|layer| &layer.weight), role);
        // The bias is one more term of the sum, so only one of the ranks that share the sum adds it.
        let adds_bias = self.rank.share == 0 || !from.iter().any(|axis| axis.divided);
        let bias = (adds_bias && layers.iter().any(|layer| layer.bias.is_some())).then(|| {
            let parts = layers
                .iter()
                .zip(&shapes)
                .map(|(layer, (to, _))| match &layer.bias {
                    Some(bias) => Part::Stored(bias.clone()),
                    None => Part::Zeros(Axis::held(to)),
                });
            self.slab(Slab::vector(parts.collect(), self.dtype))
        });
        let merged = Axis::unsplit("merged", shapes.iter().map(|(to, _)| Axis::held(to)).sum());
        let (_, out) = self.allocate(&[tokens, &[merged]].concat(), self.dtype);
        self.push_product(Product {
            x,
            coded: None,
            weight,
            bias,
            batches: Axis::held(batch),
            out,
        });

        let mut offset = 0;
        let outputs = shapes.map(|(to, _)| {
            let mut view = View::dense(Storage::Buffer(out.buffer), &[tokens, &to].concat());
            (view.offset, view.strides[tokens.len() - 1]) = (offset, out.pitch);
            view.terms = self.terms_of_sum(from, &[from, &to].concat());
            offset += Axis::held(&to);
            self.tensor(view)
        });
        for (layer, &output) in layers.iter().zip(&outputs) {
            self.tap(&layer.weight, output)?;
        }
        Ok(outputs)
    }
}

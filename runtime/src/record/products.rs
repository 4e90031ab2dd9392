//! Recording embeddings and linear layers.

use super::recorder::{View, mismatch};
use super::{Op, Product, Recorder, Storage, Tensor};
use crate::model::{Axis, Embedding, Linear};
use crate::weights::{Part, Slab};
use crate::{Error, Result};

impl Recorder {
    /// A partial sum where the vocabulary is split.
    pub fn embed(&self, ids: Tensor, embedding: &Embedding) -> Result<Tensor> {
        if self.view(ids).storage != Storage::Ids {
            return Err(Error::Model("an embedding takes the token ids".into()));
        }
        let table = self.slab(Slab::matrix([&embedding.table], self.dtype));
        let (_, width) = embedding.table.rows_and_columns();
        let (rows, out) = self.allocate(&[&[self.tokens()], &width[..]].concat(), self.dtype);
        self.push(Op::Embed {
            table,
            first_id: embedding.vocab.start,
            out,
        });
        self.tap(&embedding.table, rows, embedding.vocab.dealt)?;
        let vocabulary = &mut self.record.borrow_mut().vocabulary;
        *vocabulary = Some(embedding.vocab.whole.min(vocabulary.unwrap_or(usize::MAX)));
        Ok(rows)
    }

    /// Several layers of one input, as one product. Partial sums where the input is split.
    pub fn linear<const N: usize>(&self, x: Tensor, layers: [&Linear; N]) -> Result<[Tensor; N]> {
        let axes = self.view(x).axes;
        let (tokens, from) = axes.split_at(axes.len().min(1));
        let shapes = layers.map(|layer| layer.weight.rows_and_columns());
        if let Some((_, wanted)) = shapes
            .iter()
            .find(|(_, wanted)| Axis::held(wanted) != Axis::held(from))
        {
            return Err(mismatch("a linear layer", from, wanted));
        }

        let x = self.narrow_matrix(x)?;
        let weight = self.slab(Slab::matrix(layers.map(|layer| &layer.weight), self.dtype));
        // The bias is one more term of the sum, so only one of the ranks that share the sum adds it.
        let adds_bias = self.rank.share == 0 || !from.iter().any(|axis| axis.is_split());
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
        self.push(Op::Product(Product {
            x,
            weight,
            bias,
            batches: 1,
            out,
        }));

        let mut offset = 0;
        let outputs = shapes.map(|(to, _)| {
            let mut view = View::dense(Storage::Buffer(out.buffer), &[tokens, &to].concat());
            (view.offset, view.strides[0]) = (offset, out.pitch);
            offset += Axis::held(&to);
            self.tensor(view)
        });
        for (layer, &output) in layers.iter().zip(&outputs) {
            self.tap(&layer.weight, output, from.iter().any(|axis| axis.dealt))?;
        }
        Ok(outputs)
    }
}

//! A language model as a text encoder: without its head, and with padding that no query sees.

use super::kernel::{Kernel, Output};
use super::ops::{InputSource, Operand, Shaping};
use super::record::Logits;
use super::recorder::{Recorder, Tensor};
use super::score::{Score, head_axes};
use crate::core::{Dtype, Error, Result};
use crate::graph::model::Axis;

/// Of a score, its key's position, and the position at which the padding starts.
static HIDE_PADDING: Kernel = Kernel {
    name: "hide_padding",
    origin: "runtime",
    is_gelu: false,
    stays_apart: false,
    outputs: &[Output::WideElement],
    cuda: "row.each([&](auto at) { at.out(0, at.in(1) < at.in(2) ? at.in(0) : -infinity()); });",
    cpu: |row| {
        let ([scores, keys, ends], [], [out]) = row.unpack();
        for (n, out) in out.iter_mut().enumerate() {
            *out = if keys[n] < ends[n] {
                scores[n]
            } else {
                f32::NEG_INFINITY
            };
        }
    },
};

/// A matmul's input, and how much had been recorded before it.
#[derive(Clone, Copy)]
pub(super) struct BeforeMatmul {
    x: Tensor,
    ops: usize,
    weight_buffers: usize,
}

impl Recorder {
    pub(super) fn note_matmul(&self, x: Tensor) {
        let record = self.record.borrow();
        self.last_matmul.set(Some(BeforeMatmul {
            x,
            ops: record.ops.len(),
            weight_buffers: record.weight_buffers.len(),
        }));
    }

    /// The last matmul is the head. It is forgotten with all that follows it, so the checkpoint need not have one.
    pub(super) fn output_hidden_states(&self) -> Result<()> {
        let is_whole = |head: &BeforeMatmul| !self.view(head.x).axes.iter().any(|axis| axis.dealt);
        let Some(head) = self.last_matmul.get().filter(is_whole) else {
            return Err(Error::Model(
                "hidden states are the input of the model's last `Linear`, which must not be split"
                    .into(),
            ));
        };
        self.record.borrow_mut().ops.truncate(head.ops);
        self.record
            .borrow_mut()
            .weight_buffers
            .truncate(head.weight_buffers);
        let rows = self.matrix(self.copy(head.x, Dtype::F32)?)?;
        self.record.borrow_mut().logits = Some(Logits {
            rows,
            first_id: 0,
            split: false,
            vocabulary: None,
        });
        Ok(())
    }

    /// For queries with these axes.
    pub(super) fn hiding_padding(&self, shaping: Shaping, axes: &[Axis]) -> Shaping {
        if !self.bucket.is_padded {
            return shaping;
        }
        let end = self.given_by_host(InputSource::PaddingStart, &[Axis::unsplit("padding", 1)]);
        let end = Score::Stored(Operand::new(&self.view(end), head_axes(axes), &[]));
        let inputs = vec![
            shaping.score.unwrap_or(Score::Argument(0)),
            Score::Argument(2),
            end,
        ];
        Shaping {
            heads: head_axes(axes).iter().map(|axis| axis.len).collect(),
            score: Some(Score::Maths {
                kernel: &HIDE_PADDING,
                output: 0,
                inputs,
                scalars: Vec::new(),
            }),
            is_linear_bias: false,
            ..shaping
        }
    }
}

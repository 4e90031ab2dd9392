//! Recording what crosses between ranks. A collective over one rank is dropped here.

use std::ops::Range;

use super::{Op, Recorder, Storage, Tensor};
use crate::mapping::part;
use crate::model::Axis;
use crate::{Dtype, Error, Result};

/// This rank's part of the pipeline.
pub struct Stage {
    pub first: bool,
    pub last: bool,
    pub layers: Range<usize>,
}

impl Recorder {
    pub fn all_reduce(&self, partial: Tensor) -> Result<Tensor> {
        let view = self.view(partial);
        if self.rank.mapping.tp == 1 || view.storage == Storage::Zeros {
            return Ok(partial);
        }
        let x = self.matrix(partial)?;
        let (sum, out) = self.allocate(&view.axes, self.dtype_of(x));
        self.push(Op::AllReduce { x, out });
        Ok(sum)
    }

    /// Makes `[tokens, axis]` whole on every rank.
    pub fn all_gather(&self, split: Tensor, axis: Axis) -> Result<Tensor> {
        if self.rank.mapping.tp == 1 {
            return Ok(split);
        }
        let [tokens, _] = self.view(split).axes[..] else {
            return Err(Error::Model(format!(
                "only [tokens, {}] can be gathered",
                axis.name
            )));
        };
        let x = self.matrix(split)?;
        let axes = [tokens, Axis::unsplit(axis.name, axis.whole)];
        let (whole, out) = self.allocate(&axes, self.dtype_of(x));
        self.push(Op::AllGather { x, out });
        Ok(whole)
    }

    pub fn stage(&self, layers: usize) -> Result<Stage> {
        let (stage, pp) = (self.rank.stage, self.rank.mapping.pp);
        if pp > layers.max(1) {
            return Err(Error::Request(format!(
                "pp={pp} is more stages than the model's {layers} layers"
            )));
        }
        self.has_stages.set(true);
        Ok(Stage {
            first: stage == 0,
            last: stage + 1 == pp,
            layers: part(layers, pp, stage),
        })
    }

    pub fn send(&self, live: &[Tensor]) -> Result<()> {
        let matrices = live
            .iter()
            .map(|&tensor| self.matrix(tensor))
            .collect::<Result<_>>()?;
        self.push(Op::Send(matrices));
        Ok(())
    }

    pub fn receive<const N: usize>(&self, shapes: [&[Axis]; N]) -> Result<[Tensor; N]> {
        let received = shapes.map(|axes| self.allocate(axes, self.dtype));
        self.push(Op::Receive(received.map(|(_, matrix)| matrix).to_vec()));
        Ok(received.map(|(tensor, _)| tensor))
    }

    /// Notes that a received tensor was sent in f32.
    pub fn widened(&self, received: Tensor) -> Tensor {
        if let Storage::Buffer(buffer) = self.view(received).storage {
            self.record.borrow_mut().buffers[buffer].dtype = Dtype::F32;
        }
        received
    }
}

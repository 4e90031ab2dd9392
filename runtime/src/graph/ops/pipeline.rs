//! Recording what crosses between pipeline stages.

use std::ops::Range;

use super::Op;
use super::exchange::Exchange;
use super::region::Storage;
use crate::core::mapping::Boundary;
use crate::core::{Dtype, Result};
use crate::graph::model::Axis;
use crate::graph::{Recorder, Tensor};

/// This rank's part of one `@pipeline` loop.
pub struct Stage {
    /// Whether it runs what precedes the loop.
    pub first: bool,
    pub last: bool,
    pub layers: Range<usize>,
}

/// Whether the rank's stage starts, and whether it ends, at a cut in the latest loop.
#[derive(Clone, Copy, Default)]
pub(crate) struct Crossing {
    receives: bool,
    sends: bool,
}

impl Recorder {
    /// For one of the loops, which have so many iterations.
    #[doc(hidden)]
    pub fn stage(&self, loops: &[usize], index: usize) -> Result<Stage> {
        let own = self.rank.layers(loops.iter().sum())?;
        self.record.borrow_mut().layers = Some(own.clone());
        let start: usize = loops[..index].iter().sum();
        let (this, is_first) = (start..start + loops[index], self.rank.stage == 0);
        self.crossing.set(Crossing {
            receives: !is_first && this.contains(&own.start),
            sends: this.contains(&own.end),
        });
        let within = |layer: usize| layer.clamp(this.start, this.end) - start;
        Ok(Stage {
            first: (is_first || own.start < start) && start <= own.end,
            last: self.rank.is_in_last_stage(),
            layers: within(own.start)..within(own.end),
        })
    }

    /// Does nothing unless the stage ends in this loop.
    #[doc(hidden)]
    pub fn send(&self, live: &[Tensor]) -> Result<()> {
        for &tensor in live {
            let axes = self.view(tensor).axes;
            if self.crossing.get().sends && Axis::held(&axes) > 0 {
                self.cross(Exchange::Send(self.flat_matrix(tensor)?), &axes);
            }
        }
        Ok(())
    }

    /// Gives zeros unless the stage starts in this loop.
    #[doc(hidden)]
    pub fn receive<const N: usize>(&self, shapes: [&[Axis]; N]) -> Result<[Tensor; N]> {
        Ok(shapes.map(|axes| {
            let axes = &self.packed(axes);
            if !self.crossing.get().receives || Axis::held(axes) == 0 {
                return self.zero_view(axes);
            }
            let (tensor, out) = self.allocate(axes, self.dtype);
            self.cross(Exchange::Receive(out), axes);
            tensor
        }))
    }

    /// Notes that a tensor is written in f32, by a matmul without a bias or by the stage before.
    #[doc(hidden)]
    pub fn widened(&self, tensor: Tensor) -> Tensor {
        if let Storage::Buffer(buffer) = self.view(tensor).storage {
            self.record.borrow_mut().buffers[buffer].dtype = Dtype::F32;
        }
        tensor
    }

    fn cross(&self, exchange: Exchange, axes: &[Axis]) {
        let mapping = &self.rank.mapping;
        let is_replicated = mapping.tp_size() > 1 && !axes.iter().any(|axis| axis.dealt);
        if is_replicated && mapping.pp_boundary == Boundary::ReduceScatter {
            self.scattered
                .borrow_mut()
                .push(self.record.borrow().ops.len());
        }
        self.push(Op::Exchange(exchange));
    }
}

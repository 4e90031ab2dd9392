//! Users' own kernels.

use super::{Replay, Run};
use crate::core::Result;
use crate::cpu::buffers::Buffers;
use crate::cpu::lanes::round;
use crate::graph::ops::{Custom, CustomOperands};

impl Run for Custom {
    fn run(&self, cx: &mut Replay, buffers: &Buffers, outputs: &mut [Vec<f32>]) -> Result<()> {
        (self.kernel.cpu)(CustomOperands {
            inputs: self
                .inputs
                .iter()
                .filter_map(|&input| cx.values(input, buffers))
                .collect(),
            outputs: outputs.iter_mut().map(Vec::as_mut_slice).collect(),
            sizes: &self.sizes,
            scalars: &self.scalars,
        });
        outputs.iter_mut().for_each(|out| round(out, cx.dtype));
        Ok(())
    }
}

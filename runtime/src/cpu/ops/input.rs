//! Values from the host.

use super::{Replay, Run};
use crate::core::Result;
use crate::cpu::buffers::Buffers;
use crate::cpu::lanes::round;
use crate::graph::ops::HostInput;

impl Run for HostInput {
    fn run(&self, cx: &mut Replay, _: &Buffers, outputs: &mut [Vec<f32>]) -> Result<()> {
        match &*self.values(cx.step) {
            [] => outputs[0].fill(0.0),
            values => outputs[0].copy_from_slice(values),
        }
        round(&mut outputs[0], cx.record.dtype(self.out));
        Ok(())
    }
}

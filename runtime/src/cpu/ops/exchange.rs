//! Collectives, and what crosses between pipeline stages.

use super::{Replay, Run};
use crate::core::Result;
use crate::cpu::buffers::Buffers;
use crate::cpu::lanes::round;
use crate::exec::{Collectives, Floats};
use crate::graph::ops::{AllToAll, Exchange, Operation};

impl Run for Exchange {
    fn run(&self, cx: &mut Replay, buffers: &Buffers, outputs: &mut [Vec<f32>]) -> Result<()> {
        let comm = cx.comm.expect("a rank by itself has no exchanges");
        let input = |x| Floats(buffers.rows(x).to_vec());
        comm.exchange(*self, input, |_| &mut outputs[0][..])?;
        if let Some(out) = self.output() {
            round(&mut outputs[0], cx.record.dtype(out));
        }
        Ok(())
    }
}

impl Run for AllToAll {
    fn run(&self, cx: &mut Replay, buffers: &Buffers, outputs: &mut [Vec<f32>]) -> Result<()> {
        let comm = cx.comm.expect("a rank by itself has no exchanges");
        let sends = self
            .sends
            .iter()
            .map(|&rows| Floats(buffers.rows(rows).to_vec()));
        let lengths = self.receives.iter().map(|rows| rows.elements());
        let written = self.writes();
        for (rows, values) in self.receives.iter().zip(comm.all_to_all(sends, lengths)?) {
            let output = written
                .iter()
                .take_while(|&&buffer| buffer != rows.buffer)
                .count();
            outputs[output][rows.offset..][..values.len()].copy_from_slice(&values);
        }
        Ok(())
    }
}

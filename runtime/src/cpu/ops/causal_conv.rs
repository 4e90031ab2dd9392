//! A causal convolution, token by token. The state is each channel's last inputs, oldest first.

use super::{Replay, Run};
use crate::core::Result;
use crate::cpu::buffers::Buffers;
use crate::cpu::lanes::{dot, round};
use crate::cpu::state::with_first_rows;
use crate::graph::ops::CausalConv1d;

impl Run for CausalConv1d {
    fn run(&self, cx: &mut Replay, buffers: &Buffers, outputs: &mut [Vec<f32>]) -> Result<()> {
        let (x, out) = (buffers.rows(self.x), &mut outputs[0]);
        let weight = cx.weights[self.weight].as_f32();
        let bias = self.bias.map(|bias| cx.weights[bias].as_f32());
        let (taps, mut outs) = (weight.len() / x.width, out.chunks_mut(x.width));
        for (chunk, first) in with_first_rows(cx.chunks) {
            let state = cx.states[self.state].of(chunk)?;
            for (row, out) in (first..first + chunk.tokens.len()).zip(&mut outs) {
                let channels = state.chunks_mut(taps).zip(weight.chunks(taps));
                for (channel, (window, weight)) in channels.enumerate() {
                    window.copy_within(1.., 0);
                    window[taps - 1] = x.row(row)[channel];
                    out[channel] = bias.map_or(0.0, |bias| bias[channel]) + dot(window, weight);
                }
            }
        }
        round(out, cx.dtype);
        Ok(())
    }
}

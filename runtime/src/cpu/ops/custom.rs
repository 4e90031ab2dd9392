//! Users' own kernels.

use super::{Replay, Run};
use crate::core::Result;
use crate::cpu::buffers::Buffers;
use crate::cpu::lanes::round;
use crate::cpu::state::with_first_rows;
use crate::graph::ops::{Custom, CustomOperands, Sequence};

impl Run for Custom {
    fn run(&self, cx: &mut Replay, buffers: &Buffers, outputs: &mut [Vec<f32>]) -> Result<()> {
        let inputs = Vec::from_iter(
            self.inputs
                .iter()
                .filter_map(|&input| cx.values(input, buffers)),
        );
        let mut call = |sequence, state: &mut [f32]| {
            (self.kernel.cpu)(CustomOperands {
                inputs: inputs.clone(),
                outputs: outputs.iter_mut().map(Vec::as_mut_slice).collect(),
                sizes: &self.sizes,
                scalars: &self.scalars,
                sequence,
                state,
            })
        };
        if self.is_per_sequence {
            for (chunk, first_row) in with_first_rows(cx.chunks) {
                let state = self
                    .state
                    .map(|state| cx.states[state].of(chunk))
                    .transpose()?;
                call(
                    Sequence {
                        first_row,
                        rows: chunk.tokens.len(),
                        first_position: chunk.start,
                    },
                    state.unwrap_or_default(),
                );
            }
        } else {
            call(Sequence::default(), &mut []);
        }
        outputs.iter_mut().for_each(|out| round(out, cx.dtype));
        Ok(())
    }
}

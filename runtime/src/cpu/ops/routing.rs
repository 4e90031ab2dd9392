//! MoE dispatch, grouped matmuls and the combine. Here a routing's `order` lists each slot's expert.

use super::quantize::with_input;
use super::{Replay, Run};
use crate::core::{Dtype, Result};
use crate::cpu::buffers::{Buffers, Rows};
use crate::cpu::gemm::matmul;
use crate::cpu::weights::Weights;
use crate::graph::largest;
use crate::graph::ops::{Combine, Dispatch, GroupedMatmul};

/// In place of an expert that this rank does not run.
pub(super) const ELSEWHERE: f32 = -1.0;

impl Run for Dispatch {
    fn run(&self, _: &mut Replay, buffers: &Buffers, outputs: &mut [Vec<f32>]) -> Result<()> {
        let (gates, routing) = (buffers.rows(self.gates), self.routing);
        let [weights, order] = outputs else {
            unreachable!("a routing has two buffers")
        };
        let (picks, held) = (
            routing.weights.width,
            routing.first..routing.first + routing.held,
        );
        for token in 0..gates.rows {
            let gates = gates.row(token);
            let sizes = Vec::from_iter(gates.iter().map(|gate| gate.abs()));
            for (slot, expert) in (token * picks..).zip(largest(picks, &sizes)) {
                (weights[slot], order[slot]) = match held.contains(&expert) && gates[expert] != 0.0
                {
                    true => (gates[expert], (expert - held.start) as f32),
                    false => (0.0, ELSEWHERE),
                };
            }
        }
        Ok(())
    }
}

impl Run for GroupedMatmul {
    fn run(&self, cx: &mut Replay, buffers: &Buffers, outputs: &mut [Vec<f32>]) -> Result<()> {
        let dtype = cx.record.dtype(self.matmul.out);
        with_input(&self.matmul, buffers, |x, scales| {
            multiply(
                self,
                (x, scales),
                buffers,
                cx.weights,
                dtype,
                &mut outputs[0],
            )
        });
        Ok(())
    }
}

fn multiply(
    GroupedMatmul {
        matmul: op,
        routing,
    }: &GroupedMatmul,
    (x, scales): (Rows, &[f32]),
    buffers: &Buffers,
    weights: &[Weights],
    dtype: Dtype,
    out: &mut [f32],
) {
    let columns = op.out.width;
    let mut slots_of = vec![Vec::new(); routing.held];
    for (slot, &expert) in buffers.values(routing.order.buffer)[..routing.slots()]
        .iter()
        .enumerate()
    {
        if expert != ELSEWHERE {
            slots_of[expert as usize].push(slot);
        }
    }
    let (weight_buffer, bias) = (
        &weights[op.weight],
        op.bias.map(|bias| weights[bias].as_f32()),
    );
    for (expert, slots) in slots_of
        .iter()
        .enumerate()
        .filter(|(_, slots)| !slots.is_empty())
    {
        let indices = slots.iter().map(|slot| slot / (op.out.rows / x.rows));
        let scales = Vec::from_iter(indices.clone().filter_map(|row| scales.get(row).copied()));
        let rows = indices.map(|row| x.row(row));
        let gathered = Rows {
            values: &Vec::from_iter(rows).concat(),
            rows: slots.len(),
            width: x.width,
            pitch: x.width,
        };
        let mut results = vec![0.0; slots.len() * columns];
        let run = expert * columns..(expert + 1) * columns;
        matmul(
            (gathered, &scales),
            (weight_buffer, run),
            bias,
            1,
            dtype,
            &mut results,
        );
        for (slot, result) in slots.iter().zip(results.chunks(columns)) {
            out[slot * columns..][..columns].copy_from_slice(result);
        }
    }
}

pub(super) fn combine(combine: Combine, buffers: &Buffers) -> Vec<f32> {
    let (rows, picks) = (buffers.rows(combine.rows), combine.weights.width);
    let mut sums = match combine.plus {
        Some(plus) => buffers.rows(plus).to_vec(),
        None => vec![0.0; combine.weights.rows * rows.width],
    };
    let weights = buffers.values(combine.weights.buffer).iter().enumerate();
    for (slot, &weight) in weights.filter(|&(_, &weight)| weight != 0.0) {
        let sums = &mut sums[slot / picks * rows.width..];
        for (sum, value) in sums.iter_mut().zip(rows.row(slot)) {
            *sum += weight * value;
        }
    }
    sums
}

//! Runs each operation of a record.

use super::attention::Cache;
use super::buffers::Buffers;
use super::lanes::round;
use super::links::Links;
use super::product::product;
use super::quantize::{quantize, with_input};
use super::recurrent::States;
use super::rotary::{self, Turns};
use super::weights::Weights;
use super::{experts, region, unmasked};
use crate::core::{Dtype, Result};
use crate::exec::{Collectives, Floats, Sample, Span, wanted_rows};
use crate::graph::Record;
use crate::graph::ops::{CustomOperands, Op, Rotary, Storage};

pub(super) struct Replay<'a> {
    pub spans: &'a [Span],
    pub sample: Option<&'a Sample>,
    pub record: &'a Record,
    pub dtype: Dtype,
    pub weights: &'a [Weights],
    pub caches: &'a mut [Cache],
    pub states: &'a mut [States],
    pub kept: &'a mut Vec<f32>,
    pub links: Option<&'a Links>,
    pub turns: Vec<Turns>,
}

impl Replay<'_> {
    pub fn run(&mut self, op: &Op, buffers: &Buffers, outputs: &mut [Vec<f32>]) -> Result<()> {
        let (spans, dtype) = (self.spans, self.dtype);
        match op {
            Op::Embed {
                table,
                first_id,
                position_offset,
                out,
            } => {
                let table = &self.weights[*table];
                let tokens = spans
                    .iter()
                    .flat_map(|span| span.tokens.iter().zip(span.start..));
                let ids = tokens
                    .map(|(&id, at)| position_offset.map_or(id as usize, |offset| at + offset));
                for (out, id) in outputs[0].chunks_mut(out.width).zip(ids) {
                    match id.checked_sub(*first_id).filter(|&row| row < table.rows()) {
                        Some(row) => table.widen_into(row, out),
                        None => out.fill(0.0),
                    }
                }
            }
            Op::Product(op) => {
                let bias = op.bias.map(|bias| self.weights[bias].as_f32());
                let dtype = self.record.buffers[op.out.buffer].dtype;
                let weights = &self.weights[op.weight];
                with_input(op, buffers, |x, scales| {
                    product(
                        (x, scales),
                        (weights, 0..weights.rows()),
                        bias,
                        op.batches,
                        dtype,
                        &mut outputs[0],
                    )
                });
            }
            Op::Quantize(op) => quantize(op, buffers, self.weights, &mut outputs[0]),
            Op::Dispatch { gates, routing } => {
                experts::dispatch(buffers.rows(*gates), *routing, outputs)
            }
            Op::Experts(op) => {
                let dtype = self.record.dtype(op.product.out);
                with_input(&op.product, buffers, |x, scales| {
                    experts::multiply(
                        op,
                        (x, scales),
                        buffers,
                        self.weights,
                        dtype,
                        &mut outputs[0],
                    )
                });
            }
            Op::Fused(op) => {
                let zeros = vec![0.0; op.width()];
                let mixed = op.mix.map(|mix| (mix.input, experts::mix(mix, buffers)));
                let inputs = op
                    .inputs
                    .iter()
                    .enumerate()
                    .map(|(index, input)| match &mixed {
                        Some((place, mixed)) if *place == index => mixed,
                        _ => values(self.weights, input.storage, buffers).unwrap_or(&zeros),
                    });
                region::run(op, &Vec::from_iter(inputs), dtype, outputs);
            }
            Op::Rotate(op) => {
                let turns = turns_for(&mut self.turns, &op.rotary, spans, op.x.rows);
                turns.rotate_rows(buffers.rows(op.x), dtype, &mut outputs[0]);
            }
            Op::Store(op) => {
                let turns = op.rotation.as_ref().map(|q| {
                    let turns = turns_for(&mut self.turns, &q.rotary, spans, q.x.rows);
                    turns.rotate_rows(buffers.rows(q.x), dtype, &mut outputs[0]);
                    turns
                });
                self.caches[op.cache].store(
                    spans,
                    buffers.rows(op.k),
                    buffers.rows(op.v),
                    turns,
                    dtype,
                )?;
            }
            Op::Attend(op) => {
                let q = (buffers.rows(op.q), op.absorbed.map(|q| buffers.rows(q)));
                self.caches[op.cache].attend(op, spans, q, dtype, &mut outputs[0]);
            }
            Op::Recall { .. } | Op::AttendRecalled(_) => {
                unreachable!("no bucket of the CPU's recalls")
            }
            Op::Convolve(op) => {
                let weight = self.weights[op.weight].as_f32();
                let bias = op.bias.map(|bias| self.weights[bias].as_f32());
                let x = buffers.rows(op.x);
                self.states[op.state].convolve(spans, x, weight, bias, &mut outputs[0])?;
                round(&mut outputs[0], dtype);
            }
            Op::Scan(op) => {
                let rows = [op.x, op.dt, op.b, op.c].map(|matrix| buffers.rows(matrix));
                let weights = [op.a_log, op.d].map(|stored| values(self.weights, stored, buffers));
                let weights = weights.map(|values| values.expect("they are stored"));
                self.states[op.state].scan(op, spans, rows, weights, &mut outputs[0])?;
                round(&mut outputs[0], dtype);
            }
            Op::Keep(rows) => *self.kept = buffers.rows(*rows).to_vec(),
            Op::Resume(out) => {
                let rows = spans
                    .iter()
                    .flat_map(|span| span.state_row..span.state_row + span.tokens.len());
                for (resumed, row) in outputs[0].chunks_mut(out.width).zip(rows) {
                    resumed.copy_from_slice(&self.kept[row * out.width..][..out.width]);
                }
            }
            Op::Select { x, .. } => {
                for (out, row) in outputs[0].chunks_mut(x.width).zip(wanted_rows(spans)) {
                    out.copy_from_slice(buffers.rows(*x).row(row));
                }
            }
            Op::Custom(op) => {
                (op.kernel.cpu)(CustomOperands {
                    inputs: op
                        .inputs
                        .iter()
                        .filter_map(|&input| values(self.weights, input, buffers))
                        .collect(),
                    outputs: outputs.iter_mut().map(Vec::as_mut_slice).collect(),
                    sizes: &op.sizes,
                    scalars: &op.scalars,
                });
                outputs.iter_mut().for_each(|out| round(out, dtype));
            }
            Op::Arrange(op) => {
                outputs[0].fill(0.0);
                for &(column, piece) in &op.pieces {
                    for (row, out) in outputs[0].chunks_mut(op.out.width).enumerate() {
                        out[column..][..piece.width].copy_from_slice(buffers.rows(piece).row(row));
                    }
                }
            }
            Op::Given(op) => {
                match op.values(self.sample) {
                    [] => outputs[0].fill(0.0),
                    values => outputs[0].copy_from_slice(values),
                }
                round(&mut outputs[0], self.record.dtype(op.out));
            }
            Op::Stack { parts, .. } => {
                outputs[0].clear();
                parts
                    .iter()
                    .for_each(|&part| outputs[0].extend(buffers.values(part)));
            }
            Op::Turn(op) => rotary::turn(
                op,
                [op.x, op.cos, op.sin].map(|rows| buffers.rows(rows)),
                dtype,
                &mut outputs[0],
            ),
            Op::AttendAll(op) => unmasked::attend(
                op,
                [op.q, op.k, op.v].map(|rows| buffers.rows(rows)),
                dtype,
                &mut outputs[0],
            ),
            Op::AllToAll(all) => {
                let links = self.links.expect("a rank by itself has no exchanges");
                let sends = all
                    .sends
                    .iter()
                    .map(|&run| Floats(buffers.rows(run).to_vec()));
                let lengths = all.receives.iter().map(|run| run.elements());
                let written = op.writes();
                for (run, values) in all.receives.iter().zip(links.all_to_all(sends, lengths)?) {
                    let output = written
                        .iter()
                        .take_while(|&&buffer| buffer != run.buffer)
                        .count();
                    outputs[output][run.offset..][..values.len()].copy_from_slice(&values);
                }
            }
            &Op::Exchange(exchange) => {
                let links = self.links.expect("a rank by itself has no exchanges");
                let input = |x| Floats(buffers.rows(x).to_vec());
                links.exchange(exchange, input, |_| &mut outputs[0][..])?;
                if let Some(out) = exchange.output() {
                    round(&mut outputs[0], self.record.dtype(out));
                }
            }
        }
        Ok(())
    }
}

/// `None` for zeros.
fn values<'a>(weights: &'a [Weights], storage: Storage, buffers: &'a Buffers) -> Option<&'a [f32]> {
    match storage {
        Storage::Buffer(buffer) => Some(buffers.values(buffer)),
        Storage::Slab(slab) => Some(weights[slab].as_f32()),
        Storage::Zeros => None,
        Storage::Ids | Storage::Positions => unreachable!("only an embedding reads ids"),
    }
}

/// There are more `rows` than tokens where another group has more.
fn turns_for<'a>(
    known: &'a mut Vec<Turns>,
    rotary: &Rotary,
    spans: &[Span],
    rows: usize,
) -> &'a Turns {
    let index = known
        .iter()
        .position(|turns| turns.rotary == *rotary)
        .unwrap_or_else(|| {
            let positions = spans
                .iter()
                .flat_map(|span| span.start..span.start + span.tokens.len());
            known.push(Turns::new(rotary, positions.chain(0..).take(rows)));
            known.len() - 1
        });
    &known[index]
}

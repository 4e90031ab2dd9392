//! One rank's memory, and the replay of its record.

use rayon::{ThreadPool, ThreadPoolBuilder};

use super::attention::Cache;
use super::buffers::Buffers;
use super::lanes::round;
use super::links::{Failure, Links};
use super::product::product;
use super::region;
use super::rotary::Turns;
use super::weights::Weights;
use crate::backend::{Span, wanted_rows};
use crate::program::Program;
use crate::record::{Bucket, Exchange, Op, Record, Rotary, Storage};
use crate::weights::WeightSource;
use crate::{Dtype, Result};

pub(super) struct CpuRank {
    program: Program,
    workers: ThreadPool,
    weights: Vec<Weights>,
    caches: Vec<Cache>,
    /// Recording is cheap, so buckets are exact, and only the last is kept for decoding to reuse.
    last: Option<(Bucket, Record, Buffers)>,
}

impl CpuRank {
    pub fn load(
        program: Program,
        outline: &Record,
        source: &WeightSource,
        threads: usize,
    ) -> Result<Self> {
        let weights = outline.slabs.iter().map(|slab| Weights::load(slab, source));
        Ok(Self {
            program,
            workers: ThreadPoolBuilder::new()
                .num_threads(threads)
                .build()
                .map_err(super::no_thread)?,
            weights: weights.collect::<Result<_>>()?,
            caches: outline.caches.iter().copied().map(Cache::new).collect(),
            last: None,
        })
    }

    /// Returns the logits of the wanted rows, which only the last stage has.
    pub fn step(&mut self, spans: &[Span], links: Links) -> Result<Vec<f32>, Failure> {
        let tokens = spans.iter().map(|span| span.tokens.len()).sum();
        let wanted = spans.iter().map(Span::wanted).sum();
        let bucket = Bucket {
            tokens,
            wanted: (wanted < tokens).then_some(wanted),
            gathers: true,
            traced: false,
        };
        let (_, record, buffers) = match self.last.take().filter(|last| last.0 == bucket) {
            Some(last) => self.last.insert(last),
            None => {
                let record = self.program.record(bucket)?;
                let buffers = Buffers::allocate(&record)?;
                self.last.insert((bucket, record, buffers))
            }
        };
        let mut step = Step {
            spans,
            record,
            dtype: self.program.dtype,
            weights: &self.weights,
            caches: &mut self.caches,
            links,
            share: self.program.rank.share,
            turns: Vec::new(),
        };
        // From inside the pool, handing out work wakes no thread through the system.
        self.workers.install(move || {
            for op in &step.record.ops {
                buffers.write(&op.writes(), |buffers, outputs| {
                    step.run(op, buffers, outputs)
                })?;
            }
            Ok(step
                .record
                .logits
                .map(|logits| buffers.rows(logits.rows).to_vec())
                .unwrap_or_default())
        })
    }
}

struct Step<'a> {
    spans: &'a [Span<'a>],
    record: &'a Record,
    dtype: Dtype,
    weights: &'a [Weights],
    caches: &'a mut [Cache],
    links: Links,
    share: usize,
    turns: Vec<Turns>,
}

impl Step<'_> {
    fn run(&mut self, op: &Op, buffers: &Buffers, outputs: &mut [Vec<f32>]) -> Result<(), Failure> {
        let (spans, dtype) = (self.spans, self.dtype);
        match op {
            Op::Embed {
                table,
                first_id,
                out,
            } => {
                let table = &self.weights[*table];
                let ids = spans.iter().flat_map(|span| span.tokens);
                for (out, &id) in outputs[0].chunks_mut(out.width).zip(ids) {
                    match (id as usize)
                        .checked_sub(*first_id)
                        .filter(|&row| row < table.rows())
                    {
                        Some(row) => table.widen_into(row, out),
                        None => out.fill(0.0),
                    }
                }
            }
            Op::Product(op) => {
                let bias = op.bias.map(|bias| self.weights[bias].as_f32());
                let dtype = self.record.buffers[op.out.buffer].dtype;
                product(
                    buffers.rows(op.x),
                    &self.weights[op.weight],
                    bias,
                    op.batches,
                    dtype,
                    &mut outputs[0],
                );
            }
            Op::Fused(op) => {
                let zeros = vec![0.0; op.width()];
                let inputs = op.inputs.iter().map(|input| match input.storage {
                    Storage::Buffer(buffer) => buffers.values(buffer),
                    Storage::Slab(slab) => self.weights[slab].as_f32(),
                    Storage::Zeros => &zeros,
                    Storage::Ids => unreachable!("the recorder lets no ids into a region"),
                });
                region::run(op, &Vec::from_iter(inputs), dtype, outputs);
            }
            Op::Rotate(op) => {
                let turns = turns_for(&mut self.turns, &op.rotary, spans);
                turns.rotate_rows(buffers.rows(op.x), dtype, &mut outputs[0]);
            }
            Op::Store(op) => {
                let turns = op.rotation.as_ref().map(|q| {
                    let turns = turns_for(&mut self.turns, &q.rotary, spans);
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
                self.caches[op.cache].attend(op, spans, buffers.rows(op.q), dtype, &mut outputs[0]);
            }
            Op::Select { x, .. } => {
                for (out, row) in outputs[0].chunks_mut(x.width).zip(wanted_rows(spans)) {
                    out.copy_from_slice(buffers.rows(*x).row(row));
                }
            }
            Op::Arrange(op) => {
                outputs[0].fill(0.0);
                for &(column, piece) in &op.pieces {
                    for (row, out) in outputs[0].chunks_mut(op.out.width).enumerate() {
                        out[column..][..piece.width].copy_from_slice(buffers.rows(piece).row(row));
                    }
                }
            }
            &Op::Exchange(
                exchange @ (Exchange::AllReduce { x, out } | Exchange::ReduceScatter { x, out }),
            ) => {
                let start = match exchange {
                    Exchange::AllReduce { .. } => 0,
                    _ => self.share * out.elements(),
                };
                let sums = &mut outputs[0];
                sums.fill(0.0);
                for part in self.links.exchange(buffers.rows(x).to_vec().into())? {
                    sums.iter_mut()
                        .zip(&part[start..])
                        .for_each(|(sum, term)| *sum += term);
                }
                round(sums, self.record.dtype(out));
            }
            &Op::Exchange(Exchange::AllGather { x, .. }) => {
                let parts = self.links.exchange(buffers.rows(x).to_vec().into())?;
                outputs[0].copy_from_slice(&parts.concat());
            }
            &Op::Exchange(Exchange::Send(x)) => self.links.send(buffers.rows(x).to_vec().into())?,
            Op::Exchange(Exchange::Receive(_)) => {
                outputs[0].copy_from_slice(&self.links.receive()?)
            }
        }
        Ok(())
    }
}

fn turns_for<'a>(known: &'a mut Vec<Turns>, rotary: &Rotary, spans: &[Span]) -> &'a Turns {
    let index = known
        .iter()
        .position(|turns| turns.rotary == *rotary)
        .unwrap_or_else(|| {
            let positions = spans
                .iter()
                .flat_map(|span| span.start..span.start + span.tokens.len());
            known.push(Turns::new(rotary, positions));
            known.len() - 1
        });
    &known[index]
}

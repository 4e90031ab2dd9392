//! The CPU back end. Each rank has a pool of workers, and replays its record.
//!
//! Activations and the cache are stored in f32, and rounded to their value's type after each
//! operation. Weights stay in their own type, since decoding is bound by reading them.

mod buffers;
mod communicator;
mod gemm;
mod lanes;
mod memory;
pub(crate) mod ops;
mod sgemm;
mod softmax;
mod state;
#[cfg(test)]
mod tests;
mod tiles;
mod weights;

use rayon::{ThreadPool, ThreadPoolBuilder};

use self::buffers::Buffers;
use self::communicator::Communicator;
use self::ops::Replay;
use self::ops::kv_cache::Cache;
use self::state::States;
use self::weights::Weights;
use crate::core::{Error, Result};
use crate::exec::{
    Backend, CacheCapacity, Channel, Floats, Job, RankOutput, Reply, SequenceChunk, Step,
};
use crate::graph::{Bucket, Logits, Program, Record, Tap};

pub(crate) use self::memory::capacity_that_fits;

pub(crate) struct Cpu {
    program: Program,
    comm: Option<Communicator>,
    capacity: CacheCapacity,
    workers: ThreadPool,
    weights: Vec<Weights>,
    caches: Vec<Cache>,
    states: Vec<States>,
    /// What the last step kept for a draft.
    hidden: Vec<f32>,
    /// Recording is cheap, so buckets are exact, and only the last is kept for decoding to reuse.
    last: Option<(Bucket, Record, Buffers)>,
}

impl Cpu {
    pub fn load(job: &Job, program: Program, channel: Option<Channel>) -> Result<Self> {
        let outline = program.outline()?;
        let source = job.weights(&outline, channel.as_ref())?;
        let weights = outline
            .weight_buffers
            .iter()
            .map(|weight_buffer| Weights::load(weight_buffer, &source));
        // A lone sequence is in one stage at a time, so each stage may use every core.
        let stage_size = channel
            .as_ref()
            .map_or(1, |_| program.rank.mapping.stage_size());
        let workers = ThreadPoolBuilder::new()
            .num_threads((rayon::current_num_threads() / stage_size).max(1))
            .build()
            .map_err(|cause| Error::Device(format!("cannot start a thread: {cause}")))?;
        Ok(Self {
            comm: channel.map(|channel| Communicator {
                channel,
                rank: program.rank.clone(),
            }),
            program,
            capacity: job.bounds.most,
            workers,
            weights: weights.collect::<Result<_>>()?,
            caches: (outline.caches.iter())
                .map(|&shape| Cache::new(shape, job.cache_groups.index_of(shape)))
                .collect(),
            states: outline.states.iter().copied().map(States::new).collect(),
            hidden: Vec::new(),
            last: None,
        })
    }
}

impl Backend for Cpu {
    fn capacity(&self) -> CacheCapacity {
        self.capacity
    }

    fn run(&mut self, step: &Step) -> Result<Reply> {
        let (bucket, group) = (step.bucket(), self.program.rank.group);
        let chunks = step.chunks_of(group);
        let (_, record, buffers) = match self.last.take().filter(|last| last.0 == bucket) {
            Some(last) => self.last.insert(last),
            None => {
                let mut record = self.program.record(bucket)?;
                if self.comm.is_none() {
                    record.leave_out_exchanges();
                }
                let buffers = Buffers::allocate(&record)?;
                self.last.insert((bucket, record, buffers))
            }
        };
        let copy =
            |states: &mut [States], slots| states.iter_mut().try_for_each(|it| it.copy(slots));
        chunks
            .iter()
            .filter_map(SequenceChunk::restored)
            .try_for_each(|slots| copy(&mut self.states, slots))?;
        let mut replay = Replay {
            chunks,
            step,
            record,
            dtype: self.program.dtype,
            weights: &self.weights,
            caches: &mut self.caches,
            states: &mut self.states,
            hidden: &mut self.hidden,
            comm: self.comm.as_ref(),
            rope_caches: Vec::new(),
        };
        // From inside the pool, handing out work wakes no thread through the system.
        self.workers.install(|| {
            record.ops.iter().try_for_each(|op| {
                buffers.write(&op.writes(), |buffers, outputs| {
                    replay.run(op, buffers, outputs)
                })
            })
        })?;

        chunks
            .iter()
            .filter_map(SequenceChunk::saved)
            .try_for_each(|slots| copy(&mut self.states, slots))?;

        let logits = record
            .logits
            .filter(|logits| logits.are_reported_by(self.program.rank.tp_rank));
        let tap = |tap: &Tap| (tap.place.clone(), Floats(buffers.rows(tap.rows).to_vec()));
        Ok(Reply {
            tuned: Vec::new(),
            timings: Vec::new(),
            group,
            outputs: logits.map_or_else(Vec::new, |logits| outputs(chunks, logits, buffers)),
            taps: record.taps.iter().map(tap).collect(),
            results: (record
                .outputs
                .iter()
                .filter(|_| self.program.rank.tp_rank == 0))
            .map(|port| (port.name.into(), Floats(buffers.rows(port.rows).to_vec())))
            .collect(),
        })
    }
}

fn outputs(chunks: &[SequenceChunk], logits: Logits, buffers: &Buffers) -> Vec<RankOutput> {
    let (mut rest, width) = (buffers.rows(logits.rows).values, logits.rows.width);
    let output = |chunk: &SequenceChunk| {
        let own;
        (own, rest) = rest.split_at(chunk.logit_rows() * width);
        chunk.sample(own, width, logits.first_id)
    };
    chunks.iter().map(output).collect()
}

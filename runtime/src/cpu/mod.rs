//! The CPU back end. Each rank has a pool of workers, and replays its record.
//!
//! Activations and the cache are stored in f32, and rounded to their value's type after each
//! operation. Weights stay in their own type, since decoding is bound by reading them.

mod attention;
mod buffers;
mod experts;
mod lanes;
mod links;
mod memory;
mod product;
mod quantize;
mod recurrent;
mod region;
mod replay;
mod rotary;
mod sgemm;
mod softmax;
#[cfg(test)]
mod tests;
mod tiles;
mod unmasked;
mod weights;

use rayon::{ThreadPool, ThreadPoolBuilder};

use self::attention::Cache;
use self::buffers::Buffers;
use self::links::Links;
pub(crate) use self::memory::places_that_fit;
use self::recurrent::States;
use self::replay::Replay;
use self::weights::Weights;
use crate::core::{Error, Result};
use crate::exec::{Backend, Floats, Job, Places, Post, Reply, Span, Step, Vote};
use crate::graph::{Bucket, Logits, Program, Record, Tap};

pub(crate) struct Cpu {
    program: Program,
    links: Option<Links>,
    places: Places,
    workers: ThreadPool,
    weights: Vec<Weights>,
    caches: Vec<Cache>,
    states: Vec<States>,
    /// What the last step kept for a draft.
    kept: Vec<f32>,
    /// Recording is cheap, so buckets are exact, and only the last is kept for decoding to reuse.
    last: Option<(Bucket, Record, Buffers)>,
}

impl Cpu {
    pub fn load(job: &Job, program: Program, post: Option<Post>) -> Result<Self> {
        let outline = program.outline()?;
        let source = job.weights(&outline, post.as_ref())?;
        let weights = outline
            .slabs
            .iter()
            .map(|slab| Weights::load(slab, &source));
        // A lone sequence is in one stage at a time, so each stage may use every core.
        let sharers = post
            .as_ref()
            .map_or(1, |_| program.rank.mapping.stage_size());
        let workers = ThreadPoolBuilder::new()
            .num_threads((rayon::current_num_threads() / sharers).max(1))
            .build()
            .map_err(|cause| Error::Device(format!("cannot start a thread: {cause}")))?;
        Ok(Self {
            links: post.map(|post| Links {
                post,
                rank: program.rank.clone(),
            }),
            program,
            places: job.capacity.most,
            workers,
            weights: weights.collect::<Result<_>>()?,
            caches: outline.caches.iter().copied().map(Cache::new).collect(),
            states: outline.states.iter().copied().map(States::new).collect(),
            kept: Vec::new(),
            last: None,
        })
    }
}

impl Backend for Cpu {
    fn places(&self) -> Places {
        self.places
    }

    fn run(&mut self, step: &Step) -> Result<Reply> {
        let (bucket, group) = (step.bucket(), self.program.rank.group);
        let spans = step.spans_of(group);
        let (_, record, buffers) = match self.last.take().filter(|last| last.0 == bucket) {
            Some(last) => self.last.insert(last),
            None => {
                let mut record = self.program.record(bucket)?;
                if self.links.is_none() {
                    record.leave_out_exchanges();
                }
                let buffers = Buffers::allocate(&record)?;
                self.last.insert((bucket, record, buffers))
            }
        };
        let mut replay = Replay {
            spans,
            sample: step.sample.as_ref(),
            record,
            dtype: self.program.dtype,
            weights: &self.weights,
            caches: &mut self.caches,
            states: &mut self.states,
            kept: &mut self.kept,
            links: self.links.as_ref(),
            turns: Vec::new(),
        };
        // From inside the pool, handing out work wakes no thread through the system.
        self.workers.install(|| {
            record.ops.iter().try_for_each(|op| {
                buffers.write(&op.writes(), |buffers, outputs| {
                    replay.run(op, buffers, outputs)
                })
            })
        })?;

        let logits = record
            .logits
            .filter(|logits| logits.are_reported_by(self.program.rank.share));
        let tap = |tap: &Tap| (tap.place.clone(), Floats(buffers.rows(tap.rows).to_vec()));
        Ok(Reply {
            tuned: Vec::new(),
            timings: Vec::new(),
            group,
            votes: logits.map_or_else(Vec::new, |logits| votes(spans, logits, buffers)),
            taps: record.taps.iter().map(tap).collect(),
            result: (record
                .result
                .as_ref()
                .filter(|_| self.program.rank.share == 0))
            .map(|result| Floats(buffers.rows(result.rows).to_vec())),
        })
    }
}

fn votes(spans: &[Span], logits: Logits, buffers: &Buffers) -> Vec<Vote> {
    let (mut rest, width) = (buffers.rows(logits.rows).values, logits.rows.width);
    let vote = |span: &Span| {
        let own;
        (own, rest) = rest.split_at(span.wanted() * width);
        Vote {
            logits: Floats(if span.logits {
                own.to_vec()
            } else {
                Vec::new()
            }),
            candidates: span.sample(own, width, logits.first_id),
            ..Vote::default()
        }
    };
    spans.iter().map(vote).collect()
}

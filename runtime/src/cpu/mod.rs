//! The CPU back end. Each rank is a thread with a pool of workers, and replays its record.
//!
//! Activations and the cache are stored in f32, and rounded to their value's type after each
//! operation. Weights stay in their own type, since decoding is bound by reading them.

mod attention;
mod buffers;
mod lanes;
mod links;
mod product;
mod rank;
mod region;
mod rotary;
#[cfg(test)]
mod tests;
mod tiles;
mod weights;

use std::thread;

use indicatif::HumanBytes;
use links::{Failure, Links};
use rank::CpuRank;

use crate::backend::{Answer, Backend, Capacity, PAGE_TOKENS, Span};
use crate::program::Program;
use crate::record::Record;
use crate::weights::{Slab, WeightSource};
use crate::{Error, Result};

pub(crate) struct Cpu {
    /// Stage by stage.
    ranks: Vec<CpuRank>,
    tp: usize,
    pages: usize,
}

impl Cpu {
    /// Loads the weights of every rank of one mapping. `programs` are in the order of the ranks.
    pub fn new(programs: Vec<Program>, weights: &WeightSource, capacity: Capacity) -> Result<Self> {
        let outlines: Vec<_> = programs
            .iter()
            .map(Program::outline)
            .collect::<Result<_>>()?;
        let pages = pages_that_fit(&outlines, capacity, available_memory())?;
        let tp = programs[0].rank.mapping.tp;
        // Stages take turns, so only the ranks of one stage compete for the cores.
        let threads = (rayon::current_num_threads() / tp).max(1);
        let load = |(program, outline)| CpuRank::load(program, outline, weights, threads);
        let ranks = programs.into_iter().zip(&outlines).map(load);
        Ok(Self {
            ranks: ranks.collect::<Result<_>>()?,
            tp,
            pages,
        })
    }
}

impl Backend for Cpu {
    fn pages(&self) -> usize {
        self.pages
    }

    fn step(&mut self, spans: &[Span]) -> Result<Vec<Answer>> {
        let links = Links::connect(self.ranks.len(), self.tp);
        let outcomes = run_ranks(self.ranks.iter_mut().zip(links), |(rank, links)| {
            rank.step(spans, links)
        });
        let logits = first_cause(outcomes)?.pop().unwrap_or_default();
        Ok(answers(spans, &logits))
    }
}

/// Runs the first rank on this thread, and each other on its own.
fn run_ranks<R: Send, T: Send>(
    mut ranks: impl Iterator<Item = R>,
    run: impl Fn(R) -> Result<T, Failure> + Sync,
) -> Vec<Result<T, Failure>> {
    let first = ranks.next();
    thread::scope(|scope| {
        let spawn = |rank| thread::Builder::new().spawn_scoped(scope, || run(rank));
        let others: Vec<_> = ranks.map(spawn).collect();
        let others = others.into_iter().map(|thread| {
            let joined = thread.map_err(no_thread)?.join();
            joined.unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        });
        first.map(&run).into_iter().chain(others).collect()
    })
}

/// Every rank's result, or the error of a rank that did not merely stop because another had.
fn first_cause<T>(outcomes: Vec<Result<T, Failure>>) -> Result<Vec<T>> {
    let world = outcomes.len();
    let mut results = Vec::new();
    for (rank, outcome) in outcomes.into_iter().enumerate() {
        match outcome {
            Ok(result) => results.push(result),
            Err(Failure::Own(error)) if world == 1 => return Err(error),
            Err(Failure::Own(error)) => return Err(Error::Device(format!("rank {rank}: {error}"))),
            Err(Failure::PeerGone) => {}
        }
    }
    if results.len() < world {
        return Err(Error::Device(
            "the ranks disagree about what to exchange".into(),
        ));
    }
    Ok(results)
}

fn answers(spans: &[Span], mut logits: &[f32]) -> Vec<Answer> {
    let rows: usize = spans.iter().map(Span::wanted).sum();
    let vocabulary = logits.len() / rows.max(1);
    let answer = |span: &Span| {
        let own;
        (own, logits) = logits.split_at(span.wanted() * vocabulary);
        Answer {
            token: span
                .draw
                .and_then(|sampling| sampling.draw(&own[own.len() - vocabulary..])),
            logits: if span.logits {
                own.to_vec()
            } else {
                Vec::new()
            },
        }
    };
    spans.iter().map(answer).collect()
}

/// How many pages the cache may grow to beside the weights.
///
/// The system hands out more memory than it has and later kills the process, so this asks first.
fn pages_that_fit(outlines: &[Record], capacity: Capacity, available: usize) -> Result<usize> {
    let slabs = outlines.iter().flat_map(|record| &record.slabs);
    let weights = slabs.map(Slab::bytes).fold(0, usize::saturating_add);
    let caches = outlines.iter().flat_map(|record| &record.caches);
    let page =
        caches.map(|shape| 2 * PAGE_TOKENS * shape.heads * shape.head_width * size_of::<f32>());
    let page = page.fold(0, usize::saturating_add).max(1);
    // A fifth of what is left stays free for activations and for other programs.
    let pages = available.saturating_sub(weights) / 5 * 4 / page;
    if pages < capacity.least {
        return Err(Error::Device(format!(
            "the model does not fit in memory: its weights take {} and {} positions of cache {}, \
             but {} is available",
            HumanBytes(weights as u64),
            capacity.least * PAGE_TOKENS,
            HumanBytes(page.saturating_mul(capacity.least) as u64),
            HumanBytes(available as u64),
        )));
    }
    Ok(pages.min(capacity.most))
}

/// Unlimited where the system does not say.
fn available_memory() -> usize {
    let Ok(mut system) = sysinfo::System::new() else {
        return usize::MAX;
    };
    system.refresh_memory();
    // A container's file cache counts as used, but gives way when memory is needed.
    let container = system
        .cgroup_limits()
        .map(|limits| limits.total_memory.saturating_sub(limits.rss));
    let bytes = system.available_memory().min(container.unwrap_or(u64::MAX));
    bytes.try_into().unwrap_or(usize::MAX)
}

fn out_of_memory(bytes: usize) -> Error {
    Error::Device(format!(
        "out of memory: {} more are needed",
        HumanBytes(bytes as u64)
    ))
}

fn no_thread(cause: impl std::fmt::Display) -> Error {
    Error::Device(format!("cannot start a thread: {cause}"))
}

//! The thread of a model that does each job in one go: an embedder, or a pipeline.

use std::collections::VecDeque;
use std::sync::mpsc::{Receiver, Sender};
use std::time::Instant;

use shardwright_runtime::{Denoising, Embedder, Error, Picture, Pipeline, Result};
use tokio::sync::oneshot;

use crate::driver::POLL;
use crate::metrics::{Metrics, Progress};

/// Requests join a batch until it has so many tokens, which fill several steps.
const BATCH_TOKENS: usize = 1 << 15;

pub trait Worker {
    type Input: Send;
    type Output: Send;

    /// Of each sequence or picture.
    fn tokens(input: &Self::Input) -> Vec<usize>;
    fn check(&self) -> Result<()>;
    /// How many of the oldest jobs run together.
    fn batch(waiting: &VecDeque<Job<Self>>) -> usize;
    /// An answer for each. It fails only if the model can do no more.
    fn run(&mut self, jobs: &[Job<Self>]) -> Result<Vec<Result<Self::Output>>>;
}

pub struct Job<W: Worker + ?Sized> {
    input: W::Input,
    arrived: Instant,
    /// It closes when the client goes away.
    answer: oneshot::Sender<Result<W::Output>>,
}

/// If the model has failed, the job is dropped, which tells whoever waits for it.
pub fn submit<W: Worker>(
    jobs: &Sender<Job<W>>,
    input: W::Input,
) -> oneshot::Receiver<Result<W::Output>> {
    let (answer, receiver) = oneshot::channel();
    jobs.send(Job {
        input,
        arrived: Instant::now(),
        answer,
    })
    .ok();
    receiver
}

pub fn work<W: Worker>(
    worker: &mut W,
    jobs: Receiver<Job<W>>,
    metrics: &Metrics,
    is_over: impl Fn() -> bool,
) -> Result<()> {
    let (mut waiting, count) = (VecDeque::new(), |job: &Job<W>| W::tokens(&job.input).len());
    while !is_over() {
        if waiting.is_empty() {
            metrics.observe_queue(0, 0);
            worker.check()?;
            waiting.extend(jobs.recv_timeout(POLL));
        }
        waiting.extend(jobs.try_iter());
        waiting.retain(|job| !job.answer.is_closed());
        if waiting.is_empty() {
            continue;
        }
        let (batch, started) = (
            Vec::from_iter(waiting.drain(..W::batch(&waiting))),
            Instant::now(),
        );
        metrics.observe_queue(
            batch.iter().map(count).sum(),
            waiting.iter().map(count).sum(),
        );
        for (outcome, job) in worker.run(&batch)?.into_iter().zip(batch) {
            let reason = match outcome {
                Ok(_) => "stop",
                Err(_) if job.answer.is_closed() => "abort",
                Err(_) => "error",
            };
            for tokens in W::tokens(&job.input) {
                let mut progress = Progress::new(tokens, job.arrived);
                metrics.observe_step(&mut progress, false, started, Instant::now());
                metrics.observe_end(&progress, reason);
            }
            job.answer.send(outcome).ok();
        }
    }
    Ok(())
}

impl Worker for Embedder {
    type Input = Vec<Vec<u32>>;
    type Output = Vec<Vec<f32>>;

    fn tokens(input: &Self::Input) -> Vec<usize> {
        input.iter().map(Vec::len).collect()
    }

    fn check(&self) -> Result<()> {
        Embedder::check(self)
    }

    fn batch(waiting: &VecDeque<Job<Self>>) -> usize {
        let mut tokens = 0;
        let fits = |job: &&Job<Self>| {
            tokens += job.input.iter().map(Vec::len).sum::<usize>();
            tokens <= BATCH_TOKENS
        };
        waiting.iter().take_while(fits).count().max(1)
    }

    fn run(&mut self, jobs: &[Job<Self>]) -> Result<Vec<Result<Self::Output>>> {
        match self.embed_tokens(&Vec::from_iter(jobs.iter().flat_map(|job| &job.input))) {
            Ok(vectors) => {
                let mut vectors = vectors.into_iter();
                Ok(jobs
                    .iter()
                    .map(|job| Ok(vectors.by_ref().take(job.input.len()).collect()))
                    .collect())
            }
            Err(error @ Error::Request(_)) if jobs.len() == 1 => Ok(vec![Err(error)]),
            // One text that overflows must not fail another request.
            Err(Error::Request(_)) => jobs
                .chunks(1)
                .map(|job| Ok(self.run(job)?.remove(0)))
                .collect(),
            Err(error) => Err(error),
        }
    }
}

impl Worker for Pipeline {
    /// A prompt, and the settings of each picture.
    type Input = (String, Vec<Denoising>);
    type Output = Vec<Picture>;

    fn tokens((_, pictures): &Self::Input) -> Vec<usize> {
        vec![0; pictures.len()]
    }

    fn check(&self) -> Result<()> {
        Pipeline::check(self)
    }

    fn batch(_: &VecDeque<Job<Self>>) -> usize {
        1
    }

    /// A picture that does not fit in memory fails by itself. The device has failed if a small one fails too.
    fn run(&mut self, jobs: &[Job<Self>]) -> Result<Vec<Result<Self::Output>>> {
        let pictures = |Job {
                            input: (prompt, pictures),
                            answer,
                            ..
                        }: &Job<Self>| {
            pictures
                .iter()
                .map(|it| self.generate_while(prompt, it, None, &|| !answer.is_closed()))
                .collect()
        };
        let outcomes: Vec<Result<_>> = jobs.iter().map(pictures).collect();
        if outcomes
            .iter()
            .any(|it| matches!(it, Err(Error::Device(_))))
        {
            let mut small = self.config().defaults();
            (small.steps, small.height, small.width) = (1, 256, 256);
            self.generate("", &small, None)?;
        }
        Ok(outcomes)
    }
}

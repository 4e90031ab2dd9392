//! Starts the ranks of a mapping, and keeps them in step.
//!
//! One engine, in the process of rank 0, decides each step and posts it to every rank. A rank is a
//! thread, in that process or in one of its own.

mod drafting;
mod handshake;
mod identity;
mod job;
pub(crate) mod join;
mod key;
mod launcher;
mod multi_rank;
pub(crate) mod worker;

use self::drafting::Drafting;
use self::launcher::Launcher;
use self::multi_rank::MultiRankExecutor;
use crate::core::{AllReduce, Candidate, Device, Error, Result};
use crate::cpu::{Cpu, capacity_that_fits};
use crate::cuda::{Cuda, check_devices};
use crate::exec::{
    Backend, CacheCapacity, Channel, Executor, Job, RankOutput, Reply, SequenceChunk, Step,
};
use crate::graph::Program;

pub use self::join::{tell_other_ranks, while_busy};
pub use self::launcher::{check_launcher, launched_rank};
pub use self::worker::serve_if_rank;

impl Job {
    /// Loads one rank. Without a channel, it has no other ranks to talk to.
    fn load(&self, program: Program, channel: Option<Channel>) -> Result<Box<dyn Backend>> {
        let drafter = program
            .drafts
            .then(|| (program.rank.clone(), channel.clone()));
        let backend: Box<dyn Backend> = match self.device {
            Device::Cpu => Box::new(Cpu::load(self, program, channel)?),
            Device::Cuda => {
                let launched = Launcher::from_env()?.map(|launcher| launcher.local);
                let local = channel
                    .as_ref()
                    .map_or(0, |channel| launched.unwrap_or(channel.address));
                Box::new(Cuda::load(self, program, channel, local)?)
            }
        };
        Ok(match drafter {
            Some((rank, channel)) => Box::new(Drafting {
                backend,
                rank,
                channel,
            }),
            None => backend,
        })
    }

    /// Refuses what cannot fit in this process, before anything is started.
    fn fit(mut self, programs: &[Program]) -> Result<Self> {
        if self.device == Device::Cpu {
            self.bounds.most = capacity_that_fits(programs, &self)?;
        }
        Ok(self)
    }
}

/// Loads every rank. Under a launcher, it returns only on rank 0.
pub(crate) fn start(job: Job, mut programs: Vec<Program>) -> Result<Box<dyn Executor>> {
    let world = programs.len();
    if world == 1 || job.options.only_rank.is_some() {
        let job = job.fit(&programs)?;
        return Ok(Box::new(SingleRankExecutor {
            backend: job.load(programs.remove(0), None)?,
            is_part: job.options.mapping.world() > 1,
        }));
    }
    let in_threads = job.device == Device::Cpu || job.options.all_reduce == AllReduce::Streams;
    let executor = match Launcher::from_env()? {
        Some(launcher) => {
            launcher.check(&job.options.mapping)?;
            if job.options.all_reduce == AllReduce::Streams {
                return Err(Error::Request(
                    "ranks on streams are threads of one process, so they take no launcher".into(),
                ));
            }
            let program = programs.swap_remove(launcher.rank);
            let job = job.fit(std::slice::from_ref(&program))?;
            if launcher.rank > 0 {
                worker::serve_under(&launcher, job, program);
            }
            MultiRankExecutor::under(&launcher, job, program)
        }
        None if in_threads => MultiRankExecutor::of_threads(job.fit(&programs)?, programs),
        None => {
            check_devices(&job.options, world)?;
            MultiRankExecutor::of_children(job, programs.remove(0), world)
        }
    };
    Ok(Box::new(executor?))
}

/// One rank, which runs on the engine's own thread.
struct SingleRankExecutor {
    backend: Box<dyn Backend>,
    /// Whether the mapping has other ranks. Then the logits mean nothing, and every token is 0.
    is_part: bool,
}

impl Executor for SingleRankExecutor {
    fn capacity(&self) -> CacheCapacity {
        self.backend.capacity()
    }

    fn fills_in_tokens(&self) -> bool {
        self.backend.fills_in_tokens()
    }

    fn start(&mut self, step: &Step) -> Result<()> {
        self.backend.start(step)
    }

    fn sample(&mut self, step: &Step) -> Result<()> {
        self.backend.sample(step)
    }

    fn finish(&mut self, step: &Step) -> Result<Vec<Reply>> {
        let reply = self.backend.run(step)?;
        if !self.is_part {
            return Ok(vec![reply]);
        }
        let output = |chunk: &SequenceChunk| RankOutput {
            candidates: vec![Some(Candidate { id: 0, logit: 0.0 }); chunk.sampled.len()],
            drafts: vec![0; chunk.drafts],
            ..RankOutput::default()
        };
        let of_group = |chunks: &[SequenceChunk]| Reply {
            group: chunks[0].group,
            outputs: chunks.iter().map(output).collect(),
            ..Reply::default()
        };
        let timings = Reply {
            timings: reply.timings,
            ..Reply::default()
        };
        Ok(step.groups().map(of_group).chain([timings]).collect())
    }
}

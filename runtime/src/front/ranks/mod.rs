//! Starts the ranks of a mapping, and keeps them in step.
//!
//! One engine, in the process of rank 0, decides each step and posts it to every rank. A rank is a
//! thread, in that process or in one of its own.

mod drafting;
mod handshake;
mod identity;
mod job;
mod join;
mod key;
mod launcher;
mod team;
mod worker;

use self::drafting::Drafting;
pub(crate) use self::job::context;
pub use self::join::{tell_other_ranks, while_busy};
use self::launcher::Launcher;
pub use self::launcher::{check_launcher, launched_rank};
use self::team::Team;
pub use self::worker::serve_if_rank;
use crate::core::{AllReduce, Candidate, Device, Error, Result};
use crate::cpu::{Cpu, places_that_fit};
use crate::cuda::{Cuda, check_devices};
use crate::exec::{Backend, Job, Places, Post, Ranks, Reply, Span, Step, Vote};
use crate::graph::Program;

impl Job {
    /// Loads one rank. Without a post, it has no other ranks to talk to.
    fn load(&self, program: Program, post: Option<Post>) -> Result<Box<dyn Backend>> {
        let drafter = program.drafts.then(|| (program.rank.clone(), post.clone()));
        let backend: Box<dyn Backend> = match self.device {
            Device::Cpu => Box::new(Cpu::load(self, program, post)?),
            Device::Cuda => {
                let launched = Launcher::from_env()?.map(|launcher| launcher.local);
                let local = post
                    .as_ref()
                    .map_or(0, |post| launched.unwrap_or(post.address));
                Box::new(Cuda::load(self, program, post, local)?)
            }
        };
        Ok(match drafter {
            Some((rank, post)) => Box::new(Drafting {
                backend,
                rank,
                post,
            }),
            None => backend,
        })
    }

    /// Refuses what cannot fit in this process, before anything is started.
    fn fit(mut self, programs: &[Program]) -> Result<Self> {
        if self.device == Device::Cpu {
            self.capacity.most = places_that_fit(programs, self.capacity)?;
        }
        Ok(self)
    }
}

/// Loads every rank. Under a launcher, it returns only on rank 0.
pub(crate) fn start(job: Job, mut programs: Vec<Program>) -> Result<Box<dyn Ranks>> {
    let world = programs.len();
    if world == 1 || job.options.only_rank.is_some() {
        let job = job.fit(&programs)?;
        return Ok(Box::new(Alone {
            backend: job.load(programs.remove(0), None)?,
            is_part: job.options.mapping.world() > 1,
        }));
    }
    let in_threads = job.device == Device::Cpu || job.options.all_reduce == AllReduce::Streams;
    let team = match Launcher::from_env()? {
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
            Team::under(&launcher, job, program)
        }
        None if in_threads => Team::of_threads(job.fit(&programs)?, programs),
        None => {
            check_devices(&job.options, world)?;
            Team::of_children(job, programs.remove(0), world)
        }
    };
    Ok(Box::new(team?))
}

/// One rank, which runs on the engine's own thread.
struct Alone {
    backend: Box<dyn Backend>,
    /// Whether the mapping has other ranks. Then the logits mean nothing, and every token is 0.
    is_part: bool,
}

impl Ranks for Alone {
    fn places(&self) -> Places {
        self.backend.places()
    }

    fn runs_ahead(&self) -> bool {
        self.backend.runs_ahead()
    }

    fn start(&mut self, step: &Step) -> Result<()> {
        self.backend.start(step)
    }

    fn finish(&mut self, step: &Step) -> Result<Vec<Reply>> {
        let reply = self.backend.run(step)?;
        if !self.is_part {
            return Ok(vec![reply]);
        }
        let vote = |span: &Span| Vote {
            candidates: vec![Some(Candidate { id: 0, logit: 0.0 }); span.drawn.len()],
            drafts: vec![0; span.drafts],
            ..Vote::default()
        };
        let of_group = |spans: &[Span]| Reply {
            group: spans[0].group,
            votes: spans.iter().map(vote).collect(),
            ..Reply::default()
        };
        let timings = Reply {
            timings: reply.timings,
            ..Reply::default()
        };
        Ok(step.groups().map(of_group).chain([timings]).collect())
    }
}

//! The CUDA back end. Each shape of step is placed, lowered and captured once, as one graph.

mod arena;
mod blas;
mod cards;
mod cubins;
mod doctor;
mod driver;
mod dry_run;
mod links;
mod lower;
mod memory;
mod nccl;
mod nvrtc;
mod peers;
mod placement;
mod preview;
mod residents;
mod step;

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

pub(crate) use cards::{check_devices, is_present};
pub use doctor::{Finding, doctor};
pub use dry_run::compile_kernels;
pub(crate) use preview::Preview;
use rayon::prelude::*;

use self::arena::Arena;
use self::blas::Blas;
use self::driver::{Function, Gpu, Graph};
use self::links::Links;
use self::lower::{Launch, Lowering, Run, Source, Target};
use self::memory::Memory;
use self::placement::place;
use self::residents::{Needs, Residents};
use self::step::Shape;
use crate::Result;
use crate::backend::{Backend, Span, Step};
use crate::program::Program;
use crate::ranks::{Job, Post};
use crate::record::TapPlace;
use crate::reply::{Floats, Reply, Vote};
use crate::sampling::Candidate;

/// Graphs take memory, so past this many they are captured afresh.
const MAX_PLANS: usize = 128;

pub(crate) struct Cuda {
    program: Program,
    target: Target,
    // Dropped before the communicators, the kernels and the memory that their graphs name.
    plans: HashMap<Shape, Plan>,
    links: Option<Links>,
    /// The shapes for which the stage's ranks have met.
    met: HashSet<Shape>,
    functions: HashMap<(&'static str, String), Function>,
    residents: Residents,
    blas: Blas,
    gpu: Arc<Gpu>,
}

struct Plan {
    graph: Graph,
    /// The first row, if this rank reports them.
    logits: Option<Run>,
    taps: Vec<(TapPlace, Run)>,
}

impl Cuda {
    /// Loads the rank that is number `local` on its machine.
    pub fn load(job: &Job, program: Program, post: Option<Post>, local: usize) -> Result<Self> {
        let card = cards::card(&job.options, program.rank.index(), local)?;
        nvrtc::version()?;
        let gpu = Gpu::open(card)?;
        let blas = Blas::new(&gpu)?;
        let largest = program.record(Shape::LARGEST.bucket)?;
        let open = |post| Links::open(&gpu, &program.rank, post, &job.options, &largest);
        let links = post.clone().map(open).transpose()?;
        let peers = links.as_ref().map(Links::peer_memory).unwrap_or_default();
        let target = Target {
            peer_bytes: peers.slot_bytes,
            ..gpu.card.target
        };

        let arena_bytes = Arena::assign(&largest, &place(&largest, false, target)).bytes;
        let needs = Needs::of(&largest, program.dtype, arena_bytes);
        let pages = match &links {
            Some(links) => links.agree_on_pages(needs, job.capacity)?,
            None => needs.pages_that_fit(&gpu, job.capacity)?,
        };
        let weights = job.weights(&largest, post.as_ref())?;
        let residents = Residents::new(
            &gpu,
            &largest,
            program.dtype,
            arena_bytes,
            &weights,
            pages,
            peers,
        )?;
        Ok(Self {
            program,
            target,
            plans: HashMap::new(),
            links,
            met: HashSet::new(),
            functions: HashMap::new(),
            residents,
            blas,
            gpu,
        })
    }

    fn plan(&mut self, shape: Shape) -> Result<Plan> {
        let mut record = self.program.record(shape.bucket)?;
        if self.links.is_none() {
            record.leave_out_exchanges();
        }
        let groups = place(&record, shape.decodes, self.target);
        let arena = Arena::assign(&record, &groups);
        // A smaller step can leave worse gaps than the largest did.
        if arena.bytes > self.residents.arena.bytes {
            self.plans.clear();
            self.residents.arena = Memory::zeroed(&self.gpu, arena.bytes)?;
            self.residents.addresses.arena = self.residents.arena.address;
        }
        let share = self.program.rank.share;
        let lowering = Lowering {
            record: &record,
            shape,
            target: self.target,
            arena: &arena,
            addresses: &self.residents.addresses,
            share,
        };
        let launches = lowering.launches(&groups)?;
        let logits = record.logits.filter(|logits| logits.are_reported_by(share));
        let logits = logits.map(|logits| Run {
            len: logits.rows.width,
            ..lowering.run(logits.rows)
        });
        let taps = record
            .taps
            .iter()
            .map(|tap| (tap.place.clone(), lowering.run(tap.rows)))
            .collect();
        tracing::debug!(?shape, launches = launches.len(), "capturing");

        self.load_kernels(&launches)?;
        let graph = self.gpu.capture(|| self.launch(&launches))?;
        Ok(Plan {
            graph,
            logits,
            taps,
        })
    }

    fn launch(&self, launches: &[Launch]) -> Result<()> {
        let links = || {
            self.links
                .as_ref()
                .expect("a rank by itself has no exchanges")
        };
        let mut follows_nccl = false;
        for launch in launches {
            match launch {
                Launch::Kernel(kernel) => {
                    self.functions[&key(&kernel.source)].launch(kernel, !follows_nccl)
                }
                Launch::Gemm(gemm) => self.blas.launch(gemm),
                Launch::Nccl(exchange) => links().over_nccl(*exchange),
                Launch::BetweenPeers(exchange) => links().between_peers(*exchange),
            }?;
            follows_nccl = matches!(launch, Launch::Nccl(_));
        }
        Ok(())
    }

    fn load_kernels(&mut self, launches: &[Launch]) -> Result<()> {
        let mut sources = distinct_sources(launches);
        sources.retain(|key, _| !self.functions.contains_key(key));
        let sm = self.gpu.card.target.sm;
        let compile = |(key, source)| Ok((key, cubins::cubin(source, sm)?));
        for (key, cubin) in sources
            .into_par_iter()
            .map(compile)
            .collect::<Result<Vec<((&str, String), _)>>>()?
        {
            let function = Function::load(&self.gpu, &cubin, key.0)?;
            self.functions.insert(key, function);
        }
        Ok(())
    }
}

impl Backend for Cuda {
    fn pages(&self) -> usize {
        self.residents.pages
    }

    fn run(&mut self, step: &Step) -> Result<Reply> {
        self.gpu.bind()?;
        let shape = Shape::of(step);
        if !self.plans.contains_key(&shape) {
            if self.plans.len() == MAX_PLANS {
                self.plans.clear();
            }
            let plan = self.plan(shape)?;
            self.plans.insert(shape, plan);
        }
        // Every rank sees the same shapes in the same order, so all meet at the same steps.
        if let Some(links) = &self.links
            && self.met.insert(shape)
        {
            links.meet()?;
        }
        let (plan, residents) = (&self.plans[&shape], &mut self.residents);
        let words = shape.describe(&step.spans, residents.step.as_mut());
        residents
            .step
            .start_upload(words * size_of::<u32>(), residents.addresses.step)?;
        plan.graph.launch()?;
        match &self.links {
            Some(links) => links.wait()?,
            None => self.gpu.synchronize()?,
        }

        let mut reply = Reply::default();
        if let Some(logits) = plan.logits {
            reply.votes = votes(&self.gpu, &step.spans, logits, residents.winners.as_mut())?;
        }
        for (place, run) in &plan.taps {
            let mut bytes = vec![0u8; run.len * run.dtype.size()];
            self.gpu.download(run.address, &mut bytes)?;
            let values = bytes
                .chunks(run.dtype.size())
                .map(|bytes| run.dtype.decode(bytes));
            reply.taps.push((place.clone(), Floats(values.collect())));
        }
        Ok(reply)
    }
}

fn votes(gpu: &Gpu, spans: &[Span], first_row: Run, winners: &[[u32; 2]]) -> Result<Vec<Vote>> {
    let mut row = 0;
    let vote = |span: &Span| {
        let mut logits = Vec::new();
        if span.logits {
            logits.resize(span.wanted() * first_row.len, 0.0);
            let skipped = row * first_row.len * size_of::<f32>();
            gpu.download(first_row.address + skipped as u64, &mut logits)?;
        }
        row += span.wanted();
        let winner = span
            .draw
            .map(|_| winners[row - 1])
            .filter(|&[id, _]| id != u32::MAX);
        Ok(Vote {
            logits: Floats(logits),
            candidate: winner.map(|[id, logit]| Candidate {
                id,
                logit: f32::from_bits(logit),
            }),
        })
    };
    spans.iter().map(vote).collect()
}

fn key(source: &Source) -> (&'static str, String) {
    (source.name, source.given.clone())
}

fn distinct_sources<'a>(
    launches: impl IntoIterator<Item = &'a Launch>,
) -> HashMap<(&'static str, String), &'a Source> {
    let source = |launch: &'a Launch| match launch {
        Launch::Kernel(kernel) => Some((key(&kernel.source), &kernel.source)),
        _ => None,
    };
    launches.into_iter().filter_map(source).collect()
}

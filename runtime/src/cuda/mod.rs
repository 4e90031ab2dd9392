//! The CUDA back end. Each shape of step is placed, lowered and captured once, as one graph.

mod arena;
mod blas;
mod cards;
mod cubins;
mod cudnn;
mod doctor;
mod driver;
mod dry_run;
mod functions;
mod links;
mod lower;
mod memory;
mod nccl;
mod nvrtc;
mod peers;
mod placement;
mod preview;
mod recurrence;
mod residents;
mod schedule;
mod step;
mod transfers;

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

pub(crate) use cards::{check_devices, is_present};
pub use doctor::{Finding, doctor};
pub use dry_run::compile_kernels;
pub(crate) use preview::Preview;
use rayon::prelude::*;

use self::blas::Blas;
use self::cudnn::Cudnn;
use self::driver::{Function, Gpu, Graph, Side, Stream};
use self::links::Links;
use self::lower::{Launch, Lowering, Run, Source, Target};
use self::memory::Memory;
use self::residents::{Needs, Residents};
use self::schedule::Schedule;
use self::step::Shape;
use self::transfers::{Uploads, download};
use crate::backend::{Backend, Places, Span, Step};
use crate::program::Program;
use crate::ranks::{Job, Post};
use crate::record::{Op, TapPlace};
use crate::reply::{Floats, Reply, Vote};
use crate::sampling::Candidate;
use crate::{AllReduce, Error, Result};

/// Graphs take memory, so past this many they are captured afresh.
const MAX_PLANS: usize = 128;

pub(crate) struct Cuda {
    program: Program,
    target: Target,
    /// Whether the model has latent attention that can be expanded.
    recalls: bool,
    // Dropped before the communicators, the kernels and the memory that their graphs name.
    plans: HashMap<Shape, Plan>,
    links: Option<Links>,
    /// The shapes for which the stage's ranks have met.
    met: HashSet<Shape>,
    functions: HashMap<(&'static str, String), Function>,
    residents: Residents,
    blas: Blas,
    /// Only a diffusion model has a use for it.
    cudnn: Option<Cudnn>,
    gpu: Arc<Gpu>,
}

struct Plan {
    graph: Graph,
    /// The first row, if this rank reports them.
    logits: Option<Run>,
    taps: Vec<(TapPlace, Run)>,
    uploads: Option<Uploads>,
    /// A diffusion model's, if this rank reports it.
    result: Option<Run>,
}

impl Cuda {
    /// Loads the rank that is number `local` on its machine.
    pub fn load(job: &Job, mut program: Program, post: Option<Post>, local: usize) -> Result<Self> {
        let card = cards::card(&job.options, program.rank.index(), local)?;
        nvrtc::version()?;
        let gpu = Gpu::open(card)?;
        let blas = Blas::new(&gpu)?;
        gpu.card.target.adapt(&mut program);
        let cudnn = program.tokens.and_then(|_| {
            let absent = |cause: &Error| tracing::info!(%cause, "attention runs on our own kernel");
            Cudnn::open(&gpu).inspect_err(absent).ok()
        });
        let largest = program.record(Shape::largest(program.rank.mapping.attention_dp).bucket)?;
        let open = |post| Links::open(&gpu, &program.rank, post, &job.options, &largest);
        let links = post.clone().map(open).transpose()?;
        let peers = links.as_ref().map(Links::peer_memory).unwrap_or_default();
        let target = Target {
            peer_bytes: peers.slot_bytes,
            // Ranks that wait for each other on one GPU need all of its few queues.
            overlaps: job.options.overlap && job.options.all_reduce != AllReduce::Streams,
            has_scaled_gemm: gpu.card.target.sm == 90 && blas::version()? >= blas::SCALED_VERSION,
            ..gpu.card.target
        };

        let arena_bytes = Schedule::new(&largest, false, target).arena.bytes;
        let needs = Needs::of(&largest, program.dtype, arena_bytes);
        let places = match &links {
            Some(links) => links.agree_on_places(needs, job.capacity)?,
            None => needs.places_that_fit(&gpu, job.capacity)?,
        };
        let recalls = largest.ops.iter().any(|op| matches!(op, Op::Recall { .. }));
        // The ranks of a stage meet for each new shape, so they must agree on the shapes.
        let recalls = match &post {
            Some(post) => post
                .gather(program.rank.stage_ranks(), &recalls)?
                .contains(&true),
            None => recalls,
        };
        let weights = job.weights(&largest, post.as_ref())?;
        let residents = Residents::new(
            &gpu,
            &largest,
            program.dtype,
            arena_bytes,
            &weights,
            places,
            peers,
        )?;
        Ok(Self {
            program,
            target,
            recalls,
            plans: HashMap::new(),
            links,
            met: HashSet::new(),
            functions: HashMap::new(),
            residents,
            blas,
            cudnn,
            gpu,
        })
    }

    fn plan(&mut self, shape: Shape) -> Result<Plan> {
        let mut record = self.program.record(shape.bucket)?;
        if self.links.is_none() {
            record.leave_out_exchanges();
        }
        let schedule = Schedule::new(&record, shape.decodes, self.target);
        let arena = &schedule.arena;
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
            schedule: &schedule,
            addresses: &self.residents.addresses,
            share,
        };
        let launches = lowering.launches()?;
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
        let given = record.ops.iter().filter_map(|op| match op {
            Op::Given(given) => Some((given.clone(), lowering.run(given.out))),
            _ => None,
        });
        let uploads = Uploads::new(&self.gpu, given.collect())?;
        let result =
            (record.result.as_ref().filter(|_| share == 0)).map(|result| lowering.run(result.rows));
        tracing::debug!(?shape, launches = launches.len(), "capturing");

        self.load_kernels(&launches)?;
        for launch in flattened(&launches) {
            if let (Launch::Attention(attention, _), Some(cudnn)) = (launch, &mut self.cudnn) {
                cudnn.prepare(attention.geometry);
            }
        }
        let side = (!schedule.forks.is_empty())
            .then(|| Side::new(&self.gpu))
            .transpose()?;
        let graph = self
            .gpu
            .capture(|| self.launch(&launches, self.gpu.stream, side.as_ref(), false))?;
        Ok(Plan {
            graph,
            logits,
            taps,
            uploads,
            result,
        })
    }

    fn launch(
        &self,
        launches: &[Launch],
        stream: Stream,
        side: Option<&Side>,
        mut follows_library: bool,
    ) -> Result<()> {
        let links = || {
            self.links
                .as_ref()
                .expect("a rank by itself has no exchanges")
        };
        let side = || side.expect("a fork has a second stream");
        for launch in launches {
            match launch {
                Launch::Kernel(kernel) => {
                    self.functions[&key(&kernel.source)].launch(kernel, stream, !follows_library)
                }
                Launch::Attention(attention, own) => (self.cudnn.as_ref())
                    .and_then(|cudnn| cudnn.launch(attention, stream))
                    .unwrap_or_else(|| {
                        self.functions[&key(&own.source)].launch(own, stream, !follows_library)
                    }),
                Launch::Gemm(gemm) => self.blas.launch(gemm, stream),
                Launch::Nccl(exchange) => links().over_nccl(*exchange),
                Launch::AllToAll(all) => links().all_to_all(all),
                Launch::BetweenPeers(exchange) => links().between_peers(*exchange),
                Launch::Fork(beside) => (side().fork())
                    .and_then(|()| self.launch(beside, side().stream, None, follows_library)),
                Launch::Join => side().join(),
            }?;
            if !matches!(launch, Launch::Fork(_) | Launch::Join) {
                follows_library = matches!(
                    launch,
                    Launch::Nccl(_) | Launch::AllToAll(_) | Launch::Attention(..)
                );
            }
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
    fn places(&self) -> Places {
        self.residents.places
    }

    fn run(&mut self, step: &Step) -> Result<Reply> {
        self.gpu.bind()?;
        let group = self.program.rank.group;
        let shape = Shape::of(step, self.program.rank.mapping.attention_dp, self.recalls);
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
        let plan = self.plans.get_mut(&shape).expect("it has been captured");
        let residents = &mut self.residents;
        if let Some(uploads) = &mut plan.uploads {
            uploads.start(step.sample.as_ref())?;
        }
        let words = shape.describe(step, group, residents.step.as_mut());
        residents
            .step
            .start_upload(0..words * size_of::<u32>(), residents.addresses.step)?;
        plan.graph.launch()?;
        match &self.links {
            Some(links) => links.wait()?,
            None => self.gpu.synchronize()?,
        }

        let mut reply = Reply {
            group,
            ..Reply::default()
        };
        if let Some(logits) = plan.logits {
            reply.votes = votes(
                &self.gpu,
                step.spans_of(group),
                logits,
                residents.winners.as_mut(),
            )?;
        }
        for (place, run) in &plan.taps {
            reply.taps.push((place.clone(), download(&self.gpu, *run)?));
        }
        reply.result = plan
            .result
            .map(|run| download(&self.gpu, run))
            .transpose()?;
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
        let candidate = |&[id, logit]: &[u32; 2]| {
            let logit = f32::from_bits(logit);
            (id != u32::MAX).then_some(Candidate { id, logit })
        };
        Ok(Vote {
            logits: Floats(logits),
            candidates: winners[row - span.drawn.len()..row]
                .iter()
                .map(candidate)
                .collect(),
            ..Vote::default()
        })
    };
    spans.iter().map(vote).collect()
}

fn key(source: &Source) -> (&'static str, String) {
    (source.name, source.given.clone())
}

fn distinct_sources(launches: &[Launch]) -> HashMap<(&'static str, String), &Source> {
    let sources = flattened(launches).filter_map(|launch| match launch {
        Launch::Kernel(kernel) | Launch::Attention(_, kernel) => Some(&kernel.source),
        _ => None,
    });
    sources.map(|source| (key(source), source)).collect()
}

/// Those of both streams.
fn flattened(launches: &[Launch]) -> impl Iterator<Item = &Launch> {
    launches.iter().flat_map(|launch| match launch {
        Launch::Fork(beside) => beside,
        _ => std::slice::from_ref(launch),
    })
}

//! The CUDA back end. Each shape of step is placed, lowered and captured once, as one graph.

mod arena;
mod blas;
mod capture;
mod cards;
mod cubins;
mod cudnn;
mod doctor;
pub(crate) mod driver;
mod dry_run;
mod events;
mod functions;
mod links;
mod lower;
mod mailbox;
mod memory;
mod nccl;
mod nvml;
mod nvrtc;
mod peers;
mod placement;
mod preview;
mod profile;
mod recurrence;
mod releases;
mod residents;
mod schedule;
mod simulate;
mod step;
mod tensor_map;
mod transfers;
mod tuning;
mod warm_up;

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use self::blas::Blas;
use self::capture::SourceKey;
pub(crate) use self::cards::{check_devices, has_gpu};
use self::cudnn::Cudnn;
pub use self::doctor::{Finding, doctor};
use self::driver::{Function, Gpu, Graph};
pub use self::dry_run::{compile_kernels, compile_tactics};
use self::links::Links;
use self::lower::{Launch, Lowering, Picks, Run, Tactic, Target, begin};
use self::mailbox::Winner;
use self::memory::Memory;
pub(crate) use self::preview::Preview;
use self::residents::{Needs, Residents};
use self::schedule::Schedule;
use self::step::Shape;
use self::transfers::{Uploads, download};
use crate::core::{AllReduce, Candidate, Error, Result};
use crate::exec::tune::Choices;
use crate::exec::{Backend, Floats, Job, Places, Post, Reply, Span, Step, Vote};
use crate::graph::ops::Op;
use crate::graph::{Program, Record, TapPlace};

/// Graphs take memory, so past this many they are captured afresh.
const MAX_PLANS: usize = 128;

pub(crate) struct Cuda {
    program: Program,
    target: Target,
    /// Whether the model has latent attention that can be expanded.
    recalls: bool,
    graph_tokens: Vec<usize>,
    choices: Choices,
    // Dropped before the communicators, the kernels and the memory that their graphs name.
    plans: HashMap<Shape, Plan>,
    links: Option<Links>,
    /// The shapes for which the stage's ranks have met.
    met: HashSet<Shape>,
    functions: HashMap<SourceKey, Function>,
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
    /// The token of its first logit.
    first_id: usize,
    taps: Vec<(TapPlace, Run)>,
    uploads: Option<Uploads>,
    /// A diffusion model's, if this rank reports it.
    result: Option<Run>,
    /// If it is profiled.
    stamps: Option<Memory>,
}

impl Cuda {
    /// Loads the rank that is number `local` on its machine.
    pub fn load(job: &Job, mut program: Program, post: Option<Post>, local: usize) -> Result<Self> {
        let card = cards::card(&job.options, program.rank.index(), local)?;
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
            has_nccl: links.as_ref().is_some_and(Links::has_nccl),
            // Ranks that wait for each other on one GPU need all of its few queues.
            overlaps: job.options.overlap && job.options.all_reduce != AllReduce::Streams,
            has_scaled_gemm: gpu.card.target.sm == 90 && blas::version()? >= blas::SCALED_VERSION,
            ..gpu.card.target
        };

        let platform = tuning::platform(&gpu, cudnn.is_some(), links.as_ref())?;
        let mut choices = Choices::new(platform, tuning::file());
        if job.options.tuned {
            choices.read();
        }
        if let Some(post) = &post {
            choices.agree(post, program.rank.group_ranks())?;
        }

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
        let mut cuda = Self {
            program,
            target,
            recalls,
            graph_tokens: job.options.graph_tokens.clone(),
            choices,
            plans: HashMap::new(),
            links,
            met: HashSet::new(),
            functions: HashMap::new(),
            residents,
            blas,
            cudnn,
            gpu,
        };
        cuda.load_kernels(&[Launch::Kernel(begin([0; 2], 0, 0..0, 0))])?;
        Ok(cuda)
    }

    fn record(&self, shape: Shape) -> Result<Record> {
        let mut record = self.program.record(shape.bucket)?;
        if self.links.is_none() {
            record.leave_out_exchanges();
        }
        Ok(record)
    }

    fn lowering<'a>(
        &'a self,
        record: &'a Record,
        schedule: &'a Schedule,
        shape: Shape,
    ) -> Lowering<'a> {
        Lowering {
            record,
            shape,
            target: self.target,
            schedule,
            addresses: &self.residents.addresses,
            share: self.program.rank.share,
            stamps: None,
            tactic: Tactic::Default,
        }
    }

    fn plan(&mut self, record: &Record, schedule: &Schedule, shape: Shape) -> Result<Plan> {
        let arena = &schedule.arena;
        // A smaller step can leave worse gaps than the largest did.
        if arena.bytes > self.residents.arena.bytes {
            self.plans.clear();
            self.residents.arena = Memory::zeroed(&self.gpu, arena.bytes)?;
            self.residents.addresses.arena = self.residents.arena.address;
        }
        let stamps = shape
            .profiled
            .then(|| profile::stamps(&self.gpu, schedule))
            .transpose()?;
        let lowering = Lowering {
            stamps: stamps.as_ref().map(|stamps| stamps.address),
            ..self.lowering(record, schedule, shape)
        };
        let share = lowering.share;
        let launches = lowering.launches(&Picks::new(&lowering, &self.choices))?;
        let logits = record.logits.filter(|logits| logits.are_reported_by(share));
        let first_id = logits.map_or(0, |logits| logits.first_id);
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
        Ok(Plan {
            graph: self.capture(&launches)?,
            logits,
            first_id,
            taps,
            uploads,
            result,
            stamps,
        })
    }

    fn wait(&self) -> Result<()> {
        match &self.links {
            Some(links) => links.wait(),
            None => self.gpu.synchronize(),
        }
    }

    fn shape_of(&self, step: &Step) -> Shape {
        let groups = self.program.rank.mapping.attention_dp;
        Shape::of(step, groups, self.recalls, &self.graph_tokens)
    }

    /// Lends out the plan for a shape, which it captures if it has none.
    fn with_plan<T>(
        &mut self,
        shape: Shape,
        work: impl FnOnce(&mut Self, &mut Plan) -> Result<T>,
    ) -> Result<T> {
        let mut plan = match self.plans.remove(&shape) {
            Some(plan) => plan,
            None => {
                if self.plans.len() == MAX_PLANS {
                    self.plans.clear();
                }
                let record = self.record(shape)?;
                let schedule = Schedule::new(&record, shape.decodes, self.target);
                self.plan(&record, &schedule, shape)?
            }
        };
        let outcome = work(self, &mut plan);
        self.plans.insert(shape, plan);
        outcome
    }

    /// Puts a step on the stream.
    fn post(&mut self, plan: &mut Plan, step: &Step, shape: Shape) -> Result<()> {
        // Every rank sees the same shapes in the same order, so all meet at the same steps.
        if let Some(links) = &self.links
            && self.met.insert(shape)
        {
            links.meet()?;
        }
        if let Some(uploads) = &mut plan.uploads {
            uploads.start(step.sample.as_ref())?;
        }
        let (group, to) = (self.program.rank.group, self.residents.addresses.step);
        let begin = self.residents.mailbox.describe(step, shape, group, to)?;
        self.start_kernel(&begin, self.gpu.stream, false)?;
        plan.graph.launch()?;
        self.residents.mailbox.post()
    }

    /// Runs a step, unless it is already on the stream, and waits for it.
    fn execute(&mut self, plan: &mut Plan, step: &Step, shape: Shape) -> Result<Reply> {
        if !self.residents.mailbox.is_waiting() {
            self.post(plan, step, shape)?;
        }
        self.links.iter().try_for_each(Links::wait)?;
        let winners = self.residents.mailbox.collect(shape.rows())?;

        let group = self.program.rank.group;
        let mut reply = Reply {
            group,
            ..Reply::default()
        };
        if let Some(logits) = plan.logits {
            reply.votes = votes(
                &self.gpu,
                step.spans_of(group),
                logits,
                plan.first_id,
                &winners,
            )?;
        }
        for (place, run) in &plan.taps {
            reply.taps.push((place.clone(), download(&self.gpu, *run)?));
        }
        reply.result = plan
            .result
            .map(|run| download(&self.gpu, run))
            .transpose()?;
        if let Some(stamps) = &plan.stamps {
            reply.timings = self.timings(step, shape, stamps)?;
        }
        Ok(reply)
    }
}

impl Backend for Cuda {
    fn places(&self) -> Places {
        self.residents.places
    }

    fn runs_ahead(&self) -> bool {
        true
    }

    fn start(&mut self, step: &Step) -> Result<()> {
        if !step.only_draws() {
            return Ok(());
        }
        self.gpu.bind()?;
        let shape = self.shape_of(step);
        self.with_plan(shape, |cuda, plan| cuda.post(plan, step, shape))
    }

    fn run(&mut self, step: &Step) -> Result<Reply> {
        self.gpu.bind()?;
        let shape = self.shape_of(step);
        match step.tuning {
            Some(tuning) => self.tune(step, shape, tuning),
            None => self.with_plan(shape, |cuda, plan| cuda.execute(plan, step, shape)),
        }
    }
}

fn votes(
    gpu: &Gpu,
    spans: &[Span],
    first_row: Run,
    first_id: usize,
    winners: &[Winner],
) -> Result<Vec<Vote>> {
    let mut row = 0;
    let vote = |span: &Span| {
        let mut logits = Vec::new();
        if span.logits {
            logits.resize(span.wanted() * first_row.len, 0.0);
            let skipped = row * first_row.len * size_of::<f32>();
            gpu.download(first_row.address + skipped as u64, &mut logits)?;
        }
        row += span.wanted();
        let candidate = |&[id, logit]: &Winner| {
            let logit = f32::from_bits(logit);
            (id != u32::MAX).then_some(Candidate { id, logit })
        };
        let candidates = match span.logits && !span.edits.is_empty() {
            true => span.sample(&logits, first_row.len, first_id),
            false => winners[row - span.drawn.len()..row]
                .iter()
                .map(candidate)
                .collect(),
        };
        Ok(Vote {
            logits: Floats(logits),
            candidates,
            ..Vote::default()
        })
    };
    spans.iter().map(vote).collect()
}

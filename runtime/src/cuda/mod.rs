//! The CUDA back end. Each shape of step is placed, lowered and captured once, as one graph.

mod capture;
mod cards;
pub(crate) mod comm;
pub(crate) mod compile;
mod doctor;
mod dry_run;
mod launches;
pub(crate) mod lower;
pub(crate) mod ops;
mod preview;
mod profile;
mod staging;
mod state;
pub(crate) mod sys;
mod transfers;
pub(crate) mod tuning;

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use self::capture::SourceKey;
use self::comm::Communicator;
use self::lower::{ChosenTactics, Launch, Lowering, SampledToken, Schedule, Shape, Tactic};
use self::ops::schedule_record;
use self::ops::utility::begin;
use self::state::{DeviceState, Needs};
use self::sys::{Blas, Cudnn, DeviceSlice, Function, Gpu, Graph, Memory, Target, blas};
use self::transfers::{Uploads, download};
use crate::core::{AllReduce, Candidate, Error, Result};
use crate::exec::tune::Choices;
use crate::exec::{
    Backend, CacheCapacity, Channel, Floats, Job, RankOutput, Reply, SequenceChunk, Step,
};
use crate::graph::ops::Op;
use crate::graph::{Program, Record, TapPlace};

pub(crate) use self::cards::{check_devices, has_gpu};
pub use self::doctor::{Finding, doctor};
pub use self::dry_run::{compile_kernels, compile_tactics};
pub(crate) use self::preview::Preview;

/// Graphs take memory, so past this many they are captured afresh.
const MAX_PLANS: usize = 128;

pub(crate) struct Cuda {
    program: Program,
    target: Target,
    /// Whether the model has latent attention that can be expanded.
    gathers_kv: bool,
    graph_tokens: Vec<usize>,
    choices: Choices,
    // Dropped before the communicators, the kernels and the memory that their graphs name.
    plans: HashMap<Shape, Plan>,
    comm: Option<Communicator>,
    /// The shapes for which the stage's ranks have met.
    met: HashSet<Shape>,
    functions: HashMap<SourceKey, Function>,
    state: DeviceState,
    blas: Blas,
    /// Only a diffusion model has a use for it.
    cudnn: Option<Cudnn>,
    gpu: Arc<Gpu>,
}

struct Plan {
    graph: Graph,
    /// The first row, if this rank reports them.
    logits: Option<DeviceSlice>,
    /// The token of its first logit.
    first_id: usize,
    taps: Vec<(TapPlace, DeviceSlice)>,
    uploads: Option<Uploads>,
    /// A diffusion model's, if this rank reports it.
    result: Option<DeviceSlice>,
    /// If it is profiled.
    stamps: Option<Memory>,
}

impl Cuda {
    /// Loads the rank that is number `local` on its machine.
    pub fn load(
        job: &Job,
        mut program: Program,
        channel: Option<Channel>,
        local: usize,
    ) -> Result<Self> {
        let card = cards::card(&job.options, program.rank.index(), local)?;
        let gpu = Gpu::open(card)?;
        let blas = Blas::new(&gpu)?;
        gpu.card.target.adapt(&mut program);
        let cudnn = program.tokens.and_then(|_| {
            let absent = |cause: &Error| tracing::info!(%cause, "attention runs on our own kernel");
            Cudnn::open(&gpu).inspect_err(absent).ok()
        });
        let largest = program.record(Shape::largest(program.rank.mapping.attention_dp).bucket)?;
        let open =
            |channel| Communicator::open(&gpu, &program.rank, channel, &job.options, &largest);
        let comm = channel.clone().map(open).transpose()?;
        let peers = comm
            .as_ref()
            .map(Communicator::peer_memory)
            .unwrap_or_default();
        let target = Target {
            peer_bytes: peers.slot_bytes,
            has_nccl: comm.as_ref().is_some_and(Communicator::has_nccl),
            // Ranks that wait for each other on one GPU need all of its few queues.
            overlaps: job.options.overlap && job.options.all_reduce != AllReduce::Streams,
            has_scaled_gemm: gpu.card.target.sm == 90 && blas::version()? >= blas::SCALED_VERSION,
            ..gpu.card.target
        };

        let platform = tuning::platform(&gpu, cudnn.is_some(), comm.as_ref())?;
        let mut choices = Choices::new(platform, tuning::file());
        if job.options.tuned {
            choices.read();
        }
        if let Some(channel) = &channel {
            choices.agree(channel, program.rank.group_ranks())?;
        }

        let arena_bytes = schedule_record(&largest, false, target).arena.bytes;
        let needs = Needs::of(&largest, program.dtype, arena_bytes);
        let capacity = match &comm {
            Some(comm) => comm.agree_on_capacity(needs, job.bounds)?,
            None => needs.capacity_that_fits(&gpu, job.bounds)?,
        };
        let gathers_kv = largest.ops.iter().any(|op| matches!(op, Op::GatherKv(_)));
        // The ranks of a stage meet for each new shape, so they must agree on the shapes.
        let gathers_kv = match &channel {
            Some(channel) => channel
                .gather(program.rank.stage_ranks(), &gathers_kv)?
                .contains(&true),
            None => gathers_kv,
        };
        let weights = job.weights(&largest, channel.as_ref())?;
        let state = DeviceState::new(
            &gpu,
            &largest,
            program.dtype,
            arena_bytes,
            &weights,
            capacity,
            peers,
        )?;
        let mut cuda = Self {
            program,
            target,
            gathers_kv,
            graph_tokens: job.options.graph_tokens.clone(),
            choices,
            plans: HashMap::new(),
            comm,
            met: HashSet::new(),
            functions: HashMap::new(),
            state,
            blas,
            cudnn,
            gpu,
        };
        cuda.load_kernels(&[Launch::Kernel(begin([0; 2], 0, 0..0, 0))])?;
        Ok(cuda)
    }

    fn record(&self, shape: Shape) -> Result<Record> {
        let mut record = self.program.record(shape.bucket)?;
        if self.comm.is_none() {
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
            addresses: &self.state.addresses,
            tp_rank: self.program.rank.tp_rank,
            stamps: None,
            tactic: Tactic::Default,
        }
    }

    fn plan(&mut self, record: &Record, schedule: &Schedule, shape: Shape) -> Result<Plan> {
        let arena = &schedule.arena;
        // A smaller step can leave worse gaps than the largest did.
        if arena.bytes > self.state.arena.bytes {
            self.plans.clear();
            self.state.arena = Memory::zeroed(&self.gpu, arena.bytes)?;
            self.state.addresses.arena = self.state.arena.address;
        }
        let stamps = shape
            .profiled
            .then(|| profile::stamps(&self.gpu, schedule))
            .transpose()?;
        let lowering = Lowering {
            stamps: stamps.as_ref().map(|stamps| stamps.address),
            ..self.lowering(record, schedule, shape)
        };
        let tp_rank = lowering.tp_rank;
        let launches = lowering.launches(&ChosenTactics::new(&lowering, &self.choices))?;
        let logits = record
            .logits
            .filter(|logits| logits.are_reported_by(tp_rank));
        let first_id = logits.map_or(0, |logits| logits.first_id);
        let logits = logits.map(|logits| DeviceSlice {
            len: logits.rows.width,
            ..lowering.slice(logits.rows)
        });
        let taps = record
            .taps
            .iter()
            .map(|tap| (tap.place.clone(), lowering.slice(tap.rows)))
            .collect();
        let given = record.ops.iter().filter_map(|op| match op {
            Op::HostInput(given) => Some((given.clone(), lowering.slice(given.out))),
            _ => None,
        });
        let uploads = Uploads::new(&self.gpu, given.collect())?;
        let result = (record.result.as_ref().filter(|_| tp_rank == 0))
            .map(|result| lowering.slice(result.rows));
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
        match &self.comm {
            Some(comm) => comm.wait(),
            None => self.gpu.synchronize(),
        }
    }

    fn shape_of(&self, step: &Step) -> Shape {
        let groups = self.program.rank.mapping.attention_dp;
        Shape::of(step, groups, self.gathers_kv, &self.graph_tokens)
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
                let schedule = schedule_record(&record, shape.decodes, self.target);
                self.plan(&record, &schedule, shape)?
            }
        };
        let outcome = work(self, &mut plan);
        self.plans.insert(shape, plan);
        outcome
    }

    /// Puts a step on the stream.
    fn submit(&mut self, plan: &mut Plan, step: &Step, shape: Shape) -> Result<()> {
        // Every rank sees the same shapes in the same order, so all meet at the same steps.
        if let Some(comm) = &self.comm
            && self.met.insert(shape)
        {
            comm.meet()?;
        }
        if let Some(uploads) = &mut plan.uploads {
            uploads.start(step.sample.as_ref())?;
        }
        let (group, to) = (self.program.rank.group, self.state.addresses.step);
        let begin = self.state.staging.describe(step, shape, group, to)?;
        self.start_kernel(&begin, self.gpu.stream, false)?;
        plan.graph.launch()?;
        self.state.staging.submit()
    }

    /// Runs a step, unless it is already on the stream, and waits for it.
    fn execute(&mut self, plan: &mut Plan, step: &Step, shape: Shape) -> Result<Reply> {
        if !self.state.staging.is_waiting() {
            self.submit(plan, step, shape)?;
        }
        self.comm.iter().try_for_each(Communicator::wait)?;
        let sampled_tokens = self.state.staging.collect(shape.rows())?;

        let group = self.program.rank.group;
        let mut reply = Reply {
            group,
            ..Reply::default()
        };
        if let Some(logits) = plan.logits {
            reply.outputs = outputs(
                &self.gpu,
                step.chunks_of(group),
                logits,
                plan.first_id,
                &sampled_tokens,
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
    fn capacity(&self) -> CacheCapacity {
        self.state.capacity
    }

    fn supports_async_scheduling(&self) -> bool {
        true
    }

    fn start(&mut self, step: &Step) -> Result<()> {
        if !step.only_samples() {
            return Ok(());
        }
        self.gpu.bind()?;
        let shape = self.shape_of(step);
        self.with_plan(shape, |cuda, plan| cuda.submit(plan, step, shape))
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

fn outputs(
    gpu: &Gpu,
    chunks: &[SequenceChunk],
    first_row: DeviceSlice,
    first_id: usize,
    sampled_tokens: &[SampledToken],
) -> Result<Vec<RankOutput>> {
    let mut row = 0;
    let output = |chunk: &SequenceChunk| {
        let mut logits = Vec::new();
        if chunk.logits {
            logits.resize(chunk.logit_rows() * first_row.len, 0.0);
            let skipped = row * first_row.len * size_of::<f32>();
            gpu.download(first_row.address + skipped as u64, &mut logits)?;
        }
        row += chunk.logit_rows();
        let candidate = |&SampledToken { id, logit }: &SampledToken| {
            Some(Candidate {
                id: id.try_into().ok()?,
                logit,
            })
        };
        let candidates = match chunk.logits && !chunk.edits.is_empty() {
            true => chunk.sample(&logits, first_row.len, first_id),
            false => sampled_tokens[row - chunk.sampled.len()..row]
                .iter()
                .map(candidate)
                .collect(),
        };
        Ok(RankOutput {
            logits: Floats(logits),
            candidates,
            ..RankOutput::default()
        })
    };
    chunks.iter().map(output).collect()
}

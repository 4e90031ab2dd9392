//! The CUDA back end. Each shape of step is scheduled, lowered and captured once, as one graph.

mod capture;
mod cards;
mod ceilings;
pub(crate) mod comm;
pub(crate) mod compile;
mod doctor;
mod dry_run;
mod launches;
pub(crate) mod lower;
pub(crate) mod ops;
mod preview;
mod profile;
mod sampler;
mod staging;
mod state;
pub(crate) mod sys;
mod transfers;
pub(crate) mod tuning;
mod warm_up;

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use self::capture::SourceKey;
use self::comm::Communicator;
use self::lower::{ChosenTactics, Launch, Lowering, Schedule, Shape, Shapes, Tactic};
use self::ops::schedule_record;
use self::ops::utility::{begin, stamp};
use self::sampler::{Sampler, Shard};
use self::state::{DeviceState, Needs};
use self::sys::{Blas, Cudnn, DeviceSlice, Function, Gpu, Graph, Memory, Target, blas};
use self::transfers::{Transfers, download};
use crate::core::{AllReduce, Error, Result};
use crate::exec::tune::Choices;
use crate::exec::{Backend, CacheCapacity, Channel, Job, Reply, Step};
use crate::graph::ops::Op;
use crate::graph::{Program, Record, TapPlace};

pub(crate) use self::cards::{check_devices, has_gpu};
pub use self::ceilings::Ceilings;
pub use self::doctor::{Finding, doctor};
pub use self::dry_run::{compile_every_step, compile_kernels, compile_tactics};
pub(crate) use self::preview::Preview;

use self::compile::KernelLaunch;
use self::ops::utility::copy_states;
use crate::exec::SequenceChunk;

pub(crate) struct Cuda {
    program: Program,
    target: Target,
    shapes: Shapes,
    /// Whether every shape of step should have its plan.
    is_warm: bool,
    /// Past this many plans, the least recently used goes.
    most_plans: usize,
    choices: Choices,
    // Dropped before the communicators, the kernels and the memory that their graphs name.
    plans: HashMap<Shape, Plan>,
    comm: Option<Communicator>,
    /// The shapes for which the stage's ranks have met.
    met: HashSet<Shape>,
    functions: HashMap<SourceKey, Function>,
    state: DeviceState,
    sampler: Sampler,
    blas: Blas,
    /// Only a dense model has a use for it.
    cudnn: Option<Cudnn>,
    gpu: Arc<Gpu>,
}

struct Plan {
    graph: Graph,
    /// The number of the last step that had it.
    used: usize,
    /// If this rank reports them.
    logits: Option<Shard>,
    taps: Vec<(TapPlace, DeviceSlice)>,
    transfers: Transfers,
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
        let card = gpu.card.target.as_simulated();
        card.adapt(&mut program);
        let cudnn = program.tokens.and_then(|_| {
            let absent = |cause: &Error| tracing::info!(%cause, "attention runs on our own kernel");
            Cudnn::open(&gpu).inspect_err(absent).ok()
        });
        let mut shapes = Shapes {
            cache_groups: job.cache_groups.0.len(),
            limits: job.options.step_limits(job.device),
            graph_tokens: job.options.graph_tokens.clone(),
            ..Shapes::widest(&program)
        };
        let largest = program.record(shapes.largest().bucket)?;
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
            has_scaled_gemm: card.sm == 90 && blas::version()? >= blas::SCALED_VERSION,
            ..card
        };

        let platform = tuning::platform(&gpu, cudnn.is_some(), comm.as_ref())?;
        let mut choices = Choices::new(platform, tuning::file());
        if job.options.tuned {
            choices.read();
        }
        if let Some(channel) = &channel {
            choices.agree(channel, program.rank.group_ranks())?;
        }

        let gathers_kv = largest.ops.iter().any(|op| matches!(op, Op::GatherKv(_)));
        // Ranks exchange whole buckets and meet for each new shape, so they must agree on the shapes.
        let own = (gathers_kv, largest.ops.len());
        let all = match &channel {
            Some(channel) => channel.gather(channel.world(), &own)?,
            None => vec![own],
        };
        shapes.gathers_kv = all.iter().any(|&(gathers_kv, _)| gathers_kv);
        let operations = all
            .iter()
            .map(|&(_, operations)| operations)
            .fold(0, usize::max);
        let is_warm = job.options.warm_up && program.tokens.is_none();
        let arena_bytes = schedule_record(&largest, false, target).arena.bytes;
        let (graph_bytes, most_plans) = match (is_warm, program.tokens) {
            (true, _) => (warm_up::fit_graphs(&mut shapes, operations), usize::MAX),
            (false, Some(_)) => (0, warm_up::MOST_SAMPLE_GRAPHS),
            (false, None) => (0, warm_up::most_cold_graphs(operations)),
        };
        let sampler = Sampler::new(&gpu)?;
        let needs = Needs::of(job, &largest, program.dtype, arena_bytes + graph_bytes);
        let capacity = match &comm {
            Some(comm) => comm.agree_on_capacity(needs, job.bounds)?,
            None => needs.capacity_that_fits(&gpu, job.bounds)?,
        };
        let weights = job.weights(&largest, channel.as_ref())?;
        let state = DeviceState::new(
            &gpu,
            (job, &program),
            &largest,
            arena_bytes,
            &weights,
            capacity,
            peers,
        )?;
        let mut cuda = Self {
            program,
            target,
            shapes,
            is_warm,
            most_plans,
            choices,
            plans: HashMap::new(),
            comm,
            met: HashSet::new(),
            functions: HashMap::new(),
            state,
            sampler,
            blas,
            cudnn,
            gpu,
        };
        cuda.load_kernels(&[Launch::Kernel(begin([0; 2], 0, 0..0, 0))])?;
        cuda.load_kernels(&Vec::from_iter(cuda.state_copy([0; 2]).map(Launch::Kernel)))?;
        cuda.warm_up()?;
        Ok(cuda)
    }

    /// From one slot to another. `None` if the rank has no state.
    fn state_copy(&self, slots: [usize; 2]) -> Option<KernelLaunch> {
        let DeviceState {
            addresses,
            state_lens,
            capacity,
            ..
        } = &self.state;
        Some(copy_states(
            *addresses.states.first()?,
            state_lens,
            capacity.slots,
            slots,
        ))
    }

    fn copy_states(
        &self,
        step: &Step,
        slots: fn(&SequenceChunk) -> Option<[usize; 2]>,
    ) -> Result<()> {
        step.chunks_of(self.program.rank.group)
            .iter()
            .filter_map(|chunk| self.state_copy(slots(chunk)?))
            .try_for_each(|copy| self.start_kernel(&copy, self.gpu.stream, false))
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

    /// A smaller step can leave worse gaps than the largest did.
    fn grow_arena(&mut self, bytes: usize) -> Result<()> {
        if bytes > self.state.arena.bytes {
            self.plans.clear();
            // The old one goes first, since the two may not fit together.
            self.state.arena = Memory::zeroed(&self.gpu, 0)?;
            self.state.arena = Memory::zeroed(&self.gpu, bytes)?;
            self.state.addresses.arena = self.state.arena.address;
        }
        Ok(())
    }

    fn plan(&mut self, record: &Record, schedule: &Schedule, shape: Shape) -> Result<Plan> {
        self.grow_arena(schedule.arena.bytes)?;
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
        let logits = lowering.shard();
        let taps = record
            .taps
            .iter()
            .map(|tap| (tap.place.clone(), lowering.slice(tap.rows)))
            .collect();
        let given = record.ops.iter().filter_map(|op| match op {
            Op::HostInput(given) => Some((given.clone(), lowering.slice(given.out))),
            _ => None,
        });
        let results = record.outputs.iter().filter(|_| tp_rank == 0);
        let transfers = Transfers {
            given: given.collect(),
            results: results
                .map(|port| (port.name, lowering.slice(port.rows)))
                .collect(),
        };
        tracing::debug!(?shape, launches = launches.len(), "capturing");
        // Side by side with the rest, and before ranks that wait for each other are under way.
        let sampling = lowering.sampler_kernels();
        self.load_kernels(launches.iter().chain(&sampling))?;
        self.state.staging.reserve(transfers.bytes())?;
        Ok(Plan {
            graph: self.capture(&launches)?,
            used: 0,
            logits,
            taps,
            transfers,
            stamps,
        })
    }

    fn wait(&self) -> Result<()> {
        match &self.comm {
            Some(comm) => comm.wait(),
            None => self.gpu.synchronize(),
        }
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
                if self.plans.len() == self.most_plans {
                    let oldest = self.plans.values().map(|plan| plan.used).min();
                    self.plans.retain(|_, plan| Some(plan.used) != oldest);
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

    /// Puts a step's forward pass on the stream.
    fn start_forward(&mut self, plan: &mut Plan, step: &Step, shape: Shape) -> Result<()> {
        // Every rank sees the same shapes in the same order, so all meet at the same steps.
        if let Some(comm) = &self.comm
            && self.met.insert(shape)
        {
            comm.meet()?;
        }
        let (group, to) = (self.program.rank.group, self.state.addresses.step);
        let staging = &mut self.state.staging;
        let half = staging.started % 2;
        plan.transfers
            .start_uploads(step, shape, &mut staging.tensors[half])?;
        let follows_sampling = staging.started > staging.collected && step.sample.is_none();
        let begin = staging.describe(step, shape, group, to, self.sampler.sampled_ids.address);
        self.start_kernel(&begin, self.gpu.stream, follows_sampling)?;
        self.copy_states(step, SequenceChunk::restored)?;
        plan.graph.launch()?;
        self.copy_states(step, SequenceChunk::saved)?;
        plan.transfers
            .start_downloads(&mut self.state.staging.tensors[half])?;
        self.state.staging.started += 1;
        plan.used = self.state.staging.started;
        Ok(())
    }

    /// Puts the rest of the newest step on the stream.
    fn start_sampling(&mut self, plan: &Plan, step: &Step) -> Result<()> {
        let (chunks, half) = (
            step.chunks_of(self.program.rank.group),
            self.state.staging.submitted % 2,
        );
        if let Some(shard) = plan.logits {
            let mut launches = self.sampler.launches(chunks, shard, half)?;
            launches.extend(
                plan.stamps
                    .as_ref()
                    .map(|all| stamp(all.address, all.bytes / size_of::<u64>() - 1)),
            );
            for (index, launch) in launches.iter().enumerate() {
                self.start_kernel(launch, self.gpu.stream, index > 0)?;
            }
        }
        self.state.staging.submit()
    }

    /// Puts on the stream whatever of a step is not there yet, and waits for it.
    fn execute(&mut self, plan: &mut Plan, step: &Step, shape: Shape) -> Result<Reply> {
        if self.state.staging.started == self.state.staging.collected {
            self.start_forward(plan, step, shape)?;
        }
        if self.state.staging.submitted == self.state.staging.collected {
            self.start_sampling(plan, step)?;
        }
        self.comm.iter().try_for_each(Communicator::wait)?;
        let half = self.state.staging.collect()?;

        let group = self.program.rank.group;
        let mut reply = Reply {
            group,
            ..Reply::default()
        };
        if let Some(shard) = plan.logits {
            reply.outputs = self.sampler.outputs(step.chunks_of(group), shard, half)?;
        }
        for (place, run) in &plan.taps {
            reply.taps.push((place.clone(), download(&self.gpu, *run)?));
        }
        reply
            .results
            .extend(plan.transfers.results(&self.state.staging.tensors[half]));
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

    fn fills_in_tokens(&self) -> bool {
        true
    }

    fn start(&mut self, step: &Step) -> Result<()> {
        if !step.can_be_followed() {
            return Ok(());
        }
        self.gpu.bind()?;
        let shape = self.shapes.of(step);
        self.with_plan(shape, |cuda, plan| {
            cuda.start_forward(plan, step, shape)?;
            if step.awaits_edits {
                Ok(())
            } else {
                cuda.start_sampling(plan, step)
            }
        })
    }

    fn sample(&mut self, step: &Step) -> Result<()> {
        if !step.can_be_followed() {
            return Ok(());
        }
        self.gpu.bind()?;
        self.with_plan(self.shapes.of(step), |cuda, plan| {
            cuda.start_sampling(plan, step)
        })
    }

    fn run(&mut self, step: &Step) -> Result<Reply> {
        self.gpu.bind()?;
        let shape = self.shapes.of(step);
        match step.tuning {
            _ if step.warms_up => self.warm_up().map(|()| Reply::default()),
            Some(tuning) => self.tune(step, shape, tuning),
            None => {
                let number = self.state.staging.collected;
                let outcome = self.with_plan(shape, |cuda, plan| cuda.execute(plan, step, shape));
                // A step that fails must not leave its results to the next.
                outcome.inspect_err(|_| self.state.staging.give_up(number))
            }
        }
    }
}

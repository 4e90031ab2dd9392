//! Runs excerpts of a step for the tuner.

use std::cell::OnceCell;

use super::compare;
use super::excerpt::Excerpt;
use crate::core::{Error, Result, uniform};
use crate::cuda::Cuda;
use crate::cuda::compile::KernelLaunch;
use crate::cuda::lower::{
    ChosenTactics, Kind, Launch, Lowering, Schedule, Shape, Tactic, TuningCandidate,
};
use crate::cuda::ops::utility::sweep;
use crate::cuda::sys::{DeviceSlice, Graph, Memory, Pinned, Stopwatch};
use crate::exec::tune::{Choices, Key, Operation, Subject};
use crate::graph::Record;

pub(crate) struct Trials<'a> {
    cuda: &'a mut Cuda,
    record: &'a Record,
    schedule: &'a Schedule<'a>,
    shape: Shape,
    excerpts: Vec<Excerpt>,
    sweep: KernelLaunch,
    _swept: Memory,
    stopwatch: Stopwatch,
    /// The last results. Fresh memory for each would take longer than the copies.
    found: Vec<Vec<u8>>,
}

pub(crate) struct Trial {
    graph: Graph,
    layers: usize,
    is_collective: bool,
    /// Noise for a [lost input](Excerpt::lost_input).
    input: Option<(DeviceSlice, Pinned)>,
    results: Vec<DeviceSlice>,
    /// What the default gives.
    expected: OnceCell<Vec<Vec<u8>>>,
}

impl<'a> Trials<'a> {
    /// The step has just run, with the buffers of `excerpts` kept.
    pub fn new(
        cuda: &'a mut Cuda,
        record: &'a Record,
        schedule: &'a Schedule,
        shape: Shape,
        excerpts: Vec<Excerpt>,
    ) -> Result<Self> {
        let swept = Memory::zeroed(&cuda.gpu, 2 * cuda.gpu.card.l2_bytes)?;
        cuda.load_kernels(&[Launch::Kernel(sweep(swept.address, swept.bytes))])?;
        Ok(Self {
            sweep: sweep(swept.address, swept.bytes),
            _swept: swept,
            stopwatch: Stopwatch::new(&cuda.gpu)?,
            found: Vec::new(),
            cuda,
            record,
            schedule,
            shape,
            excerpts,
        })
    }

    /// It also compiles the tactics that are likely to be timed, side by side.
    pub fn operations(&mut self) -> Result<Vec<Operation>> {
        let (mut operations, mut likely) = (Vec::new(), Vec::new());
        for excerpt in &self.excerpts {
            let TuningCandidate { key, kind, .. } = excerpt.first();
            let (mut tactics, mut launches) = (Vec::new(), Vec::new());
            for &tactic in &excerpt.first().tactics {
                // One that cannot be lowered gets its warning when it is prepared.
                let own = excerpt.launches(self.lowering(), ChosenTactics::default(), tactic);
                let own = own.unwrap_or_default();
                if self.exists(tactic, &own) {
                    tactics.push(tactic.to_string());
                    launches.extend(own);
                }
            }
            let is_collective = *kind == Kind::Collective;
            if self
                .cuda
                .choices
                .get(key, &tactics, is_collective)
                .is_none()
            {
                likely.extend(launches);
            }
            operations.push(Operation {
                key: key.clone(),
                tactics,
                hint: excerpt.hint,
                lockstep: is_collective.then(|| self.cuda.program.rank.group_ranks()),
                depth: usize::from(*kind == Kind::Fork),
            });
        }
        if let Err(error) = self.cuda.load_kernels(&likely) {
            tracing::debug!(%error, "a tactic will be dropped");
        }
        Ok(operations)
    }

    /// cuBLASLt suggests fewer algorithms for some shapes.
    fn exists(&self, tactic: Tactic, launches: &[Launch]) -> bool {
        match (tactic, launches.first()) {
            (Tactic::Library(algorithm), Some(Launch::Gemm(gemm))) => {
                (self.cuda.blas.algorithms(gemm)).is_ok_and(|count| algorithm < count)
            }
            _ => true,
        }
    }

    fn lowering(&self) -> Lowering<'_> {
        self.cuda.lowering(self.record, self.schedule, self.shape)
    }

    /// Puts on the stream what must come before a run.
    fn set_up(&self, trial: &Trial) -> Result<()> {
        if let Some(comm) = self.cuda.comm.as_ref().filter(|_| trial.is_collective) {
            // Until then, a peer may be reading the slot.
            comm.meet_group()?;
        }
        (trial.input.iter())
            .try_for_each(|(run, noise)| noise.start_upload(0..run.bytes(), run.address))
    }

    /// Results are cleared first, or a tactic that wrote nothing would pass.
    fn run(&self, trial: &Trial) -> Result<()> {
        self.set_up(trial)?;
        let mut results = trial.results.iter();
        results.try_for_each(|run| self.cuda.gpu.clear(run.address, run.bytes()))?;
        trial.graph.launch()?;
        self.cuda.wait()
    }

    fn download(&self, trial: &Trial, mut results: Vec<Vec<u8>>) -> Result<Vec<Vec<u8>>> {
        results.resize(trial.results.len(), Vec::new());
        for (run, bytes) in trial.results.iter().zip(&mut results) {
            bytes.resize(run.bytes(), 0);
            self.cuda.gpu.download(run.address, bytes)?;
        }
        Ok(results)
    }

    fn noise(&self, run: DeviceSlice) -> Result<(DeviceSlice, Pinned)> {
        let seed = self.cuda.program.rank.index() as u64;
        let values = Vec::from_iter((0..run.len).map(|n| uniform(seed, n as u64) - 0.5));
        let mut memory = Pinned::zeroed(&self.cuda.gpu, run.bytes())?;
        run.dtype.encode_all(&values, memory.as_mut());
        Ok((run, memory))
    }
}

impl Subject for Trials<'_> {
    type Trial = Trial;

    fn prepare(&mut self, key: &Key, tactic: &str, choices: &Choices) -> Result<Trial> {
        let found = self.excerpts.iter().find(|it| it.first().key == *key);
        let (excerpt, tactic) = found
            .and_then(|excerpt| Some((excerpt, excerpt.first().named(tactic)?)))
            .ok_or_else(|| Error::Device(format!("{} has no such tactic", key.operation)))?;
        let lowering = self.lowering();
        let launches =
            excerpt.launches(lowering, ChosenTactics::new(&lowering, choices), tactic)?;
        let input = excerpt.lost_input(&lowering).map(|run| self.noise(run));
        Ok(Trial {
            layers: excerpt.candidates.len(),
            is_collective: excerpt.first().kind == Kind::Collective,
            input: input.transpose()?,
            results: excerpt.results(&lowering),
            expected: OnceCell::new(),
            graph: self.cuda.capture(&launches)?,
        })
    }

    /// The default runs last, so that nothing wrong is left for other excerpts to read.
    fn fault(&mut self, trial: &Trial, default: &Trial) -> Result<Option<String>> {
        self.run(trial)?;
        let spare = std::mem::take(&mut self.found);
        self.found = self.download(trial, spare)?;
        self.run(default)?;
        let expected = match default.expected.get() {
            Some(expected) => expected,
            None => {
                let results = self.download(default, Vec::new())?;
                default.expected.get_or_init(|| results)
            }
        };
        let mut all = self.found.iter().zip(expected).zip(&trial.results);
        Ok(all.find_map(|((found, expected), run)| {
            compare::fault(found, expected, run.dtype, self.cuda.program.dtype)
        }))
    }

    /// The sweep also keeps the GPU busy until the host has launched the graph.
    fn time(&mut self, trial: &Trial) -> Result<f64> {
        self.set_up(trial)?;
        self.cuda
            .start_kernel(&self.sweep, self.cuda.gpu.stream, false)?;
        self.stopwatch.around(|| trial.graph.launch())?;
        self.cuda.wait()?;
        Ok(self.stopwatch.microseconds()? / trial.layers as f64)
    }
}
